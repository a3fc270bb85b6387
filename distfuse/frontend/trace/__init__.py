"""Runs the ops of a definition to build a graph."""
