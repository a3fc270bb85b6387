"""ATen's operators as functions over primitives, with PyTorch's semantics."""

from distfuse.pytorch.lower.aten import collectives, indexing, marked, pointwise, reductions, shapes

__all__ = ["collectives", "indexing", "marked", "pointwise", "reductions", "shapes"]
