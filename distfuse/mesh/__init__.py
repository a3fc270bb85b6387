"""Meshes, and the passes that turn a graph of global tensors into each rank's graph."""
