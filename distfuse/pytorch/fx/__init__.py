"""Traces PyTorch programs into FX graphs, and passes on those graphs."""
