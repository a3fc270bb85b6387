"""Turns a host program into a Python function that allocates, launches and communicates."""
