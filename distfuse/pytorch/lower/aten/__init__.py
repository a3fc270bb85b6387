"""The lowering rules, which express ATen's operators in IR ops with PyTorch's semantics.

A rule takes the `Lowering` builder and the operator's arguments, with IR values for tensors, and
returns the result, or `NotImplemented` to ask for a fallback op. Importing this package fills
`RULES` (lowering.py), in which graphs.py looks up each node.

- pointwise.py: elementwise operators, casts and factories.
- foreach.py: the elementwise operators on lists of tensors.
- reductions.py: reductions and matmuls.
- scan_sort.py: scans, sorts, top-k and histograms.
- convolution.py: the convolutions that are matmuls.
- pooling.py: max pooling.
- shapes.py: views, slices, concatenation and padding.
- indexing.py: gathers, scatters and embeddings.
- writes.py: no rules, but how the two above write to a part of an input.
- attention.py: the operators of fx/attention/.
- collectives.py: the collectives that DTensor leaves in a graph.
- marked.py: the custom operators of fx/markers.py, gradient reductions, assertions and writes.
"""

from distfuse.pytorch.lower.aten import (
    attention,
    collectives,
    convolution,
    foreach,
    indexing,
    marked,
    pointwise,
    pooling,
    reductions,
    scan_sort,
    shapes,
)

__all__ = [
    "attention",
    "collectives",
    "convolution",
    "foreach",
    "indexing",
    "marked",
    "pointwise",
    "pooling",
    "reductions",
    "scan_sort",
    "shapes",
]
