"""PyTorch code that is built on fusions."""
