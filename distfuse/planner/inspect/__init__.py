"""Reads host programs, to estimate, print, draw and verify them."""
