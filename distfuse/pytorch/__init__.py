"""PyTorch programs in: gradients, the `torch.compile` backend and `parallelize`."""
