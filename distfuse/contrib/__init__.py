"""PyTorch code that is built on the public API, as a user's would be. The core never imports it.

- nn/: fused replacements for modules of `torch.nn`.
"""
