"""Rewrites of a rank's graph that run before it is segmented."""
