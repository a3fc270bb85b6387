"""Lowering rules for the 16-bit convolutions that are matmuls: those whose windows tile the image.

They are a vision transformer's patch embedding, and the 1 x 1 convolutions of a channels-last
network. As matmuls they need no change of layout, and can have epilogues. All others are left to
PyTorch, as are those in float32, for which cuDNN uses the tensor cores and cuBLAS does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from distfuse.ir import compose
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Value
from distfuse.ir.ops.library import Linear, Matmul
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.shapes import Dims, Shape, inverse, pick
from distfuse.pytorch.fx.fx_meta import aten, example, hint
from distfuse.pytorch.lower.lowering import Lowering, lowers


class _Matrix(NamedTuple):
    """A tensor as a matrix: of its `split` axes, put in `order`, the first are its `rows`."""

    split: Shape
    order: Dims
    rows: int

    def of(self, b: Lowering, x: Value) -> Value:
        x = b.add(Permute(self.order), b.add(Reshape(self.split), x))
        return b.add(Reshape((product(x.shape[: self.rows]), product(x.shape[self.rows :]))), x)

    def restored(self, b: Lowering, matrix: Value, shape: Shape) -> Value:
        x = b.add(Reshape(pick(self.split, self.order)), matrix)
        return b.add(Reshape(shape), b.add(Permute(inverse(self.order)), x))


@lowers(aten.convolution.default)
def convolution(b: Lowering, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Any:
    if not (found := _matrices(x, weight, b.shape, example(b.node.all_input_nodes[0]), *geometry)):
        return NotImplemented
    patches, filters, pixels = found
    y = b.add(Linear(), patches.of(b, x), filters.of(b, weight), *filter(None, [bias]))
    return pixels.restored(b, y, b.shape)


@lowers(aten.convolution_backward.default)
def convolution_backward(b: Lowering, grad: Value, x: Value, weight: Value, *rest: Any) -> Any:
    _, *geometry, _ = rest  # The gradients that nothing reads are dropped later.
    traced: Any = b.node.args[1]
    if not (found := _matrices(x, weight, grad.shape, example(traced), *geometry)):
        return NotImplemented
    patches, filters, pixels = found
    rows = pixels.of(b, grad)
    of_patches = b.add(Matmul(), rows, filters.of(b, weight))
    of_filters = b.add(Matmul(), b.add(Permute((1, 0)), rows), patches.of(b, x))
    return (
        patches.restored(b, of_patches, x.shape),
        filters.restored(b, of_filters, weight.shape),
        compose.reduce(b, SUM, compose.cast(b, rows, DType.f32), (0,)),
    )


def _matrices(
    x: Value,
    weight: Value,
    result: Shape,
    traced: Any,
    stride: Sequence[Int],
    padding: Sequence[Int],
    dilation: Sequence[Int],
    transposed: bool,
    output_padding: Sequence[Int],
    groups: Int,
) -> tuple[_Matrix, _Matrix, _Matrix] | None:
    """Returns the forms of the input, the weight and the result, or None if there are none."""
    window, counts, n = weight.shape[2:], result[2:], x.ndim - 2
    is_plain = groups == 1 and not transposed and {*padding} == {0} and {*dilation} == {1}
    if (
        not is_plain
        or x.dtype not in (DType.f16, DType.bf16)
        or (*stride,) * (n // len(stride)) != window
    ):
        return None
    if x.shape[2:] != tuple(count * size for count, size in zip(counts, window, strict=True)):
        return None
    is_channels_last = hint(traced.stride(1)) == 1
    if product(window) == 1 and not is_channels_last:
        return None  # Both the input and the result would have to be transposed.

    def depth(within: Sequence[int]) -> Dims:  # A patch's elements go in their order in memory.
        return (*within, 1) if is_channels_last else (1, *within)

    split = (*x.shape[:2], *(size for pair in zip(counts, window, strict=True) for size in pair))
    order = (0, *range(2, len(split), 2), *depth(range(3, len(split), 2)))
    pixels = _Matrix(result, (0, *range(2, x.ndim), 1), n + 1)
    patches = (
        pixels._replace(split=x.shape) if product(window) == 1 else _Matrix(split, order, n + 1)
    )
    return patches, _Matrix(weight.shape, (0, *depth(range(2, x.ndim))), 1), pixels
