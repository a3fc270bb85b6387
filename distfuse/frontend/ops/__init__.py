"""Everything that a definition can record, as small functions over the primitives."""

from distfuse.frontend.ops import boundary, factories, library, pointwise, reductions, shapes

__all__ = ["boundary", "factories", "library", "pointwise", "reductions", "shapes"]
