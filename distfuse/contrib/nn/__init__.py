"""Modules that stand in for those of `torch.nn`."""

from distfuse.contrib.nn.normalization import (
    InstanceNorm1dNVFuser,
    InstanceNorm2dNVFuser,
    InstanceNorm3dNVFuser,
)

__all__ = ["InstanceNorm1dNVFuser", "InstanceNorm2dNVFuser", "InstanceNorm3dNVFuser"]
