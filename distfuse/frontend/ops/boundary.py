"""The calls that declare a definition's inputs, constants and outputs, and its shardings.

They become the graph's inputs and outputs, and the copies and annotations that guide the planner.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.frontend.trace.registry import operator, recorded
from distfuse.frontend.trace.tracer import Extents, ScalarValue, TensorOrScalar, Tracer, VectorValue
from distfuse.ir import compose
from distfuse.ir.dtypes import DType, Number
from distfuse.ir.errors import ShardingError
from distfuse.ir.graph import Value
from distfuse.ir.ops.annotations import InChunks, Reshard
from distfuse.ir.ops.copies import Boundary
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.placement import Sharding
from distfuse.ir.shapes import inverse

MAX_CHUNKS = 1024
MAX_VECTOR_SIZE = 100_000  # each entry is an input, and takes time to record


@recorded("define_tensor")
def define_tensor(
    b: Tracer,
    shape: Sequence[int],
    contiguity: bool | Sequence[bool | None] = False,
    dtype: DType = DType.f32,
    is_cpu: bool = False,
    stride_order: Sequence[int] = (),
    sharding: Sharding | None = None,
) -> Value:
    """Declares a tensor input. Its layout is only validated: plans follow each call's strides."""
    if any(size < -1 for size in shape):
        raise b.error(f"each size is -1 (free) or not negative, unlike those in {list(shape)}")
    if isinstance(contiguity, Sequence) and len(contiguity) != len(shape):
        raise b.error(f"contiguity has {len(contiguity)} entries for {len(shape)} axes")
    if stride_order:
        b.permutation(stride_order, len(shape))
    if is_cpu and shape:
        raise b.error(f"is_cpu is for tensors without axes, and this one has {len(shape)}")
    if sharding:
        _check_sharding(b, sharding, len(shape))
    return b.tensor_input(dtype, shape, sharding, bool(is_cpu))


@recorded("define_scalar")
def scalar_input(b: Tracer, dtype: DType = DType.f64) -> ScalarValue:
    return b.number_input(dtype)


@recorded("define_scalar")
def scalar_constant(b: Tracer, value: Number | None, dtype: DType | None = None) -> ScalarValue:
    if value is None:
        return b.number_input(dtype or DType.f64)
    constant = b.value(value)
    return ScalarValue(compose.cast(b, constant, dtype or constant.dtype))


@recorded("define_vector")
def vector_input(b: Tracer, size: int) -> VectorValue:
    if not 0 <= size <= MAX_VECTOR_SIZE:
        raise b.error(f"a vector has from 0 to {MAX_VECTOR_SIZE:,} entries, not {size}")
    return VectorValue(tuple(b.number_input(DType.i64) for _ in range(size)))


@recorded("define_vector")
def vector_constant(b: Tracer, values: Extents, dtype: DType = DType.i64) -> VectorValue:
    if any(isinstance(value, int) and value < -1 for value in values):
        raise b.error("a vector holds sizes, so none of its constants may be below -1")
    return VectorValue(tuple(values))


@recorded("add_output")
def add_output(b: Tracer, output: Value | ScalarValue, stride_order: Sequence[int] = ()) -> None:
    if not isinstance(output, Value):
        raise b.error("only tensors can be outputs; make one of a scalar with fd.ops.full")
    b.outputs.append(stride_order_(b, output, stride_order))


@recorded("add_output")
def update_input(b: Tracer, output: Value, alias_input: Value | None) -> None:
    """Writes the value into the buffer of an input, or of the input behind a cast."""
    if alias_input is None:
        add_output(b, output)
    elif isinstance(alias_input.node.op, Cast) and not b.is_input(alias_input):
        b.update(alias_input.node.args[0], output)
    else:
        b.update(alias_input, output)


@operator
def stride_order_(b: Tracer, arg: Value, stride_order: Sequence[int]) -> Value:
    """Copies the tensor to a layout that has each axis at this place: 0 is the fastest."""
    if not stride_order:
        return arg
    return b.add(Copy(inverse(b.permutation(stride_order, arg.ndim))[::-1]), arg)


@operator
def set_(b: Tracer, arg: TensorOrScalar, /) -> Value | ScalarValue:
    """A copy."""
    return b.add(Copy(), arg) if isinstance(arg, Value) else ScalarValue(b.value(arg))


@operator
def segment_set(b: Tracer, arg: TensorOrScalar, /) -> Value | ScalarValue:
    """Copies the tensor to memory, so that only later kernels read it."""
    return b.add(Boundary(), arg) if isinstance(arg, Value) else ScalarValue(b.value(arg))


@operator
def reshard(b: Tracer, arg: Value, sharding: Sharding) -> Value:
    """Gives the same global tensor this sharding, by whichever collectives that takes."""
    _check_sharding(b, sharding, arg.ndim)
    result = b.add(Reshard(sharding), arg)
    if arg in b.reduced:
        b.reduced.add(result)
    return result


@operator
def in_chunks(b: Tracer, arg: Value, dim: int, count: int) -> Value:
    """Returns the same tensor. The ops after it run in `count` overlapped chunks along `dim`."""
    if not 1 <= count <= MAX_CHUNKS:
        raise b.error(f"the count is {count}, but must be from 1 to {MAX_CHUNKS}")
    return b.add(InChunks(b.axis(dim, arg.ndim), count), arg)


def _check_sharding(b: Tracer, sharding: Sharding, ndim: int) -> None:
    if sharding.ndim != ndim:
        raise ShardingError(
            f"{b.origin}: the tensor has {ndim} axes, but {sharding} has {sharding.ndim}"
        )
