"""Fused replacements for modules of `torch.nn`, under the names that nvFuser gives them.

- normalization.py: instance normalisation.
"""

from distfuse.contrib.nn.normalization import (
    InstanceNorm1dNVFuser,
    InstanceNorm2dNVFuser,
    InstanceNorm3dNVFuser,
)

__all__ = ["InstanceNorm1dNVFuser", "InstanceNorm2dNVFuser", "InstanceNorm3dNVFuser"]
