"""The ways to run a kernel: on a GPU, in the emulator, or by its PyTorch reference."""
