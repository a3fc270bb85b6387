"""Runs a traced forward and backward pass as one node of autograd's graph."""
