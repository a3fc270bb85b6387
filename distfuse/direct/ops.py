"""`fd.ops`. Each function records into the innermost open `with` block.

Most are made from the registry that the older frontend fills. Those below take other arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from distfuse.direct.enums import DataType, needs_blackwell
from distfuse.direct.fusion import innermost
from distfuse.direct.script import public_name
from distfuse.direct.values import TensorView, Val, checked
from distfuse.frontend.trace.registry import OVERLOADS
from distfuse.ir.errors import DefinitionError

Scaled = tuple[TensorView, None, None]  # a product, and the scales that only Blackwell gives it

_HIDDEN = ("ops.at", "ops.batch_norm", "ops.reshard", "ops.in_chunks", "direct.in_chunks")
_BLACKWELL = (
    *("nv_block_quantize", "nv_grouped_block_quantize"),
    *("preprocess_grouped_matmul_input_sf", "cutlass_nvfp4_grouped_mm"),
)


def _record(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return innermost(f"fd.{public_name(name)}").recording._record(name, args, kwargs)


def shape(arg: TensorView) -> Any:
    """A list of scalars."""
    return _record("ops.tensor_sizes", arg)


def var(arg: TensorView, dims: Sequence[int], correction: int = 1, keepdim: bool = False) -> Any:
    return _record("ops.var", arg, dims, correction, keepdim)


def broadcast_in_dim(
    arg: TensorView, shape: Sequence[Val | int], broadcast_dims: Sequence[int]
) -> Any:
    """The axes of `arg` become those among `broadcast_dims` of `shape`, and keep their order."""
    if not (isinstance(shape, Sequence) and isinstance(broadcast_dims, Sequence)):
        raise TypeError("fd.ops.broadcast_in_dim: shape and broadcast_dims must be lists.")
    rank = len(shape)
    dims = sorted(d + rank if -rank <= d < 0 else d for d in broadcast_dims)
    if dims == [*range(rank)] and checked(arg, TensorView).ndim == rank:
        return _record("ops.expand", arg, shape)
    return _record("ops.broadcast_in_dim", arg, shape, dims)


def grouped_mm(
    mat1: TensorView, mat2: TensorView, offsets: TensorView, *args: Any, **kwargs: Any
) -> Any:
    """As `torch._grouped_mm`. Given scales, it takes and returns what `scaled_mm` does."""
    if not args and not kwargs:
        return _record("ops.grouped_mm", mat1, mat2, offsets)
    return _scaled("grouped_mm", (mat1, mat2, offsets), *args, **kwargs)


def scaled_mm(mat1: TensorView, mat2: TensorView, *args: Any, **kwargs: Any) -> Scaled:
    """Multiplies float8 matrices, with a float32 scale for each, or for each row and column.

    The result is alpha * product + beta * bias.
    """
    return _scaled("scaled_mm", (mat1, mat2), *args, **kwargs)


def _scaled(
    op: str,
    operands: Sequence[TensorView],
    /,
    scale1: TensorView,
    scale2: TensorView,
    alpha: TensorView | None = None,
    bias: TensorView | None = None,
    beta: TensorView | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> Scaled:
    if output_block_scale_size or output_gamma:
        raise DefinitionError(f"fd.ops.{op}: {needs_blackwell('a result with scales')}.")
    options = {"alpha": alpha, "bias": bias, "beta": beta, "dtype": dtype}
    return _record(f"direct.{op}", *operands, scale1, scale2, **options), None, None


def _recording(name: str) -> Callable[..., Any]:
    def op(*args: Any, **kwargs: Any) -> Any:
        return _record(name, *args, **kwargs)

    op.__name__ = op.__qualname__ = name.partition(".")[2]
    op.__doc__ = OVERLOADS[name][0].function.__doc__
    return op


def _refusing(name: str) -> Callable[..., Any]:
    def op(*args: Any, **kwargs: Any) -> Any:
        raise DefinitionError(f"{needs_blackwell(f'fd.ops.{name}')}.")

    return op


if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...


# Some take the names of builtins, such as `sum` and `set`, so this comes last.
_names = sorted(name for name in OVERLOADS if "." in name and name not in _HIDDEN)
for _name in _names:  # "direct.x" sorts before "ops.x", and so wins.
    globals().setdefault(_name.partition(".")[2], _recording(_name))
globals().update({name: _refusing(name) for name in _BLACKWELL})
