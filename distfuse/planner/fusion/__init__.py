"""Decides which nodes of a rank's graph share a kernel."""
