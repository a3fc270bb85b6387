"""Keeps definitions as records of their calls, so that equal ones share a fusion."""
