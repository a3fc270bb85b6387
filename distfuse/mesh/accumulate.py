"""Keeps partial sums of float16 values in float32, as a matmul on one GPU keeps its accumulators.

A rank's part of a sum may lie far outside float16's range though the whole does not. So the part is
computed and communicated in float32, and rounded once the sum is complete. bfloat16 has float32's
range, so its parts stay narrow. Reductions and scatters compute in float32 in any case.

The SPMD program takes its types from `local_dtype`, and the partitioner widens the calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import Annotation
from distfuse.ir.ops.fallback import Fallback, Port
from distfuse.ir.ops.grouped_matmul import GroupedMatmul
from distfuse.ir.ops.library import Gemm, Library, Linear, WideMatmul
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.scaled_matmul import ScaledMatmul
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.placement import Mesh, Partial, Placements
from distfuse.ir.tensor_type import TensorType


def local_dtype(value: Value, mesh: Mesh, placements: Placements) -> DType:
    """The type in which a rank holds its part of `value`."""
    if value.dtype is not DType.f16 or not any(
        p == Partial(SUM) and ranks > 1 for p, ranks in zip(placements, mesh.shape)
    ):
        return value.dtype
    # The parts of a sharded embedding are all zero but one, so their sum is exact in float16.
    return DType.f32 if _may_come_from_library(value) else DType.f16


def _may_come_from_library(value: Value) -> bool:
    """Whether a library call's partial result could reach `value` without having been summed."""
    seen, stack = {value}, [value]
    while stack:
        node = stack.pop().node
        if isinstance(node.op, Annotation) or (node.args and node.op.commutes_with(SUM)):
            stack += (x for x in node.args if x not in seen)
            seen.update(node.args)
        elif isinstance(node.op, Library):
            return True
    return False


def call_in_float32(b: Builder, op: Library, args: Sequence[Value]) -> Sequence[Value]:
    """Adds a float16 library call, with float32 results if the library can give them."""
    if isinstance(op, ScaledMatmul | GroupedMatmul):
        return [b.add(replace(op, to=DType.f32), *args)]
    if isinstance(op, Gemm):
        return [_wide_matmul(b, op, *args)]
    if not isinstance(op, Fallback):
        return b.add_all(op, *args)
    operands, results = (tuple(map(_widened, ports)) for ports in (op.operands, op.results))
    wide = (compose.cast(b, x, port.type.dtype) for x, port in zip(args, operands, strict=True))
    return b.add_all(replace(op, operands=operands, results=results), *wide)


def _wide_matmul(b: Builder, op: Gemm, x: Value, y: Value, bias: Value | None = None) -> Value:
    if isinstance(op, Linear):
        y = b.add(Permute((1, 0)), y)
    rows = b.add(Reshape((1, *x.shape)), x) if x.ndim == 1 else x
    result = b.add(Reshape((*x.shape[:-1], y.shape[-1])), b.add(WideMatmul(), rows, y))
    return compose.apply(b, fn.ADD, result, compose.cast(b, bias, DType.f32)) if bias else result


def _widened(port: Port) -> Port:
    if port.type.dtype is not DType.f16:
        return port
    return replace(port, type=TensorType(DType.f32, port.type.shape))
