"""Lowers an FX graph of ATen operators to our IR, and runs it."""
