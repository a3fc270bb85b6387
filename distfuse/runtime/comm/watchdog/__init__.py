"""Errors instead of hangs: ranks check that they agree, and watch each other."""
