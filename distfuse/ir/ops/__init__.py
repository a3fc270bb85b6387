"""The primitives. Each declares its factor rule, its PyTorch reference and its CUDA form."""
