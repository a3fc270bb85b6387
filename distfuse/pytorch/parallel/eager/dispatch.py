"""Decides how each operator runs on DTensors that are on a parallelised model's mesh.

parameters.py calls `serve`, which puts a handler into DTensor's dispatch for nearly every ATen
operator. Optimisers and clipping, with their foreach and fused operators, take a shortcut
(lists.py). Any other handler prefers DTensor's own dispatch, which keeps values sharded, and
otherwise:

- a view that crosses shards becomes a `ShardView`;
- a plain operand is broadcast from the first rank, and an uneven one is gathered if need be;
- a random operator, a write that depends on positions, and whatever DTensor refuses run on whole
  tensors (fallback.py).
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tag, Tensor
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from distfuse import _dynamo, _torch
from distfuse._torch import pytree
from distfuse.ir.errors import DistfuseError, ShardingError
from distfuse.pytorch.fx.fx_meta import aten
from distfuse.pytorch.fx.writes import tensors_among, written_by
from distfuse.pytorch.parallel.eager import assignment, lists, stages, wholes
from distfuse.pytorch.parallel.eager.fallback import run_on_wholes
from distfuse.pytorch.parallel.eager.shard_views import ShardView, is_strided_view, view_of
from distfuse.runtime.comm.communicator import around_simulated_waits

Handler = Callable[[Any, Any, Any], Any]

# These treat each element alone, although they lack the pointwise tag.
_ELEMENTWISE = {
    *(aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_, aten.abs_, aten._to_copy),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
}
_FILLS = {aten.fill_, aten.masked_fill_}  # DTensor would fill each term of a partial sum.
# DTensor gets these views right even where the shards are uneven.
_AXIS_VIEWS = {
    *(aten.alias, aten.detach, aten.t, aten.transpose, aten.permute, aten.unsqueeze),
    *(aten.slice, aten.select, aten.split, aten.split_with_sizes),
}
_NORMS = {aten.linalg_vector_norm, aten.norm, aten._foreach_norm}
_EXTREMES = {aten.max, aten.min, aten.amax, aten.amin, aten._foreach_max}
_IGNORING_UNEVEN_SHARDS = {
    *(aten.sum, aten.is_same_size, aten.is_pinned, aten.equal),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
_IN_PLACE_VIEWS = {aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.as_strided_}
_NO_REFUSALS = (DistfuseError, dist.DistError, torch.OutOfMemoryError)  # Some ranks alone may fail.

_NEEDING_CARE = frozenset((*wholes.PLAIN, ShardView))
_THEIR_HANDLERS: dict[Any, Handler | None] = {}
_SWAPPING = threading.RLock()


class _Swapped(threading.local):
    """The handlers that this thread has taken out of DTensor's table, each under the lock."""

    def __init__(self) -> None:
        self.handlers: dict[Any, Handler] = {}


_SWAPPED = _Swapped()


def serve(parameters: Iterable[Tensor]) -> None:
    """Applies this package to all DTensors on the parameters' meshes, from now on."""
    _install()
    for x in parameters:
        if isinstance(x, DTensor):
            wholes.SERVED_MESHES.add(x.device_mesh)
            if wholes.is_staged(x):
                expect_stages()
            if wholes.has_empty_shard(x):
                _intercept([aten._foreach_max.default])
        else:
            _expect_plain_parameters()


@functools.cache
def _install() -> None:
    around_simulated_waits.append(_unswapped)
    assignment.install(after_resize=lambda x: serve([x]))
    _intercept(op for op in _torch.aten_operators() if not _is_left_alone(op))
    _intercept([aten._foreach_norm.Scalar, stages.UNSCALE])
    _intercept(filter(_writes_lists, _torch.aten_operators()))


@functools.cache
def _expect_views() -> None:
    """Older PyTorch ignores a DTensor subclass's dispatch, so only a handler can call it."""
    if torch.__version__ < "2.13":
        operators = _torch.aten_operators()
        _intercept(op for op in operators if op.is_view or _torch.schema_of(op).is_mutable)


@functools.cache
def _expect_plain_parameters() -> None:
    """Lets optimisers and clipping take lists in which a layer added later has plain tensors."""
    _intercept(filter(_takes_lists, _torch.aten_operators()))


@functools.cache
def expect_stages() -> None:
    """Puts stages.py ahead of every operator, since DTensor's own dispatch knows only one mesh."""
    _install()
    _expect_views()
    _expect_plain_parameters()
    DTensor.redistribute = stages.redistribute  # type: ignore[method-assign, assignment]
    handlers = _torch.dtensor_op_handlers(DTensor)
    for op in _torch.aten_operators():
        if op.is_view or not _torch.is_composite(op):
            usual = handlers[op] if op in _THEIR_HANDLERS else _theirs
            _THEIR_HANDLERS.setdefault(op, handlers.get(op))
            is_local = op.is_view or _is_elementwise(op) or op.__name__.startswith("new_")
            handlers[op] = functools.partial(stages.handle, usual, is_local)


def _takes_lists(op: Any) -> bool:
    return bool(op.__name__.startswith(("_foreach_", "_fused_ada", "_fused_sgd", "_amp_")))


@functools.cache
def _writes_lists(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return bool(name.startswith(("_foreach_", "_fused_adam")) and name.endswith("_"))


def _handle_lists(op: Any, args: Any, kwargs: Any) -> Any:
    slowly, result = functools.partial(_handle_mixed_lists, op, args, kwargs), NotImplemented
    if _writes_lists(op):
        increment_version(args[0])  # for a pending backward pass; the kernel sees only the shards
        result = lists.write(op, args, kwargs)
    elif op is aten._foreach_norm.Scalar:
        result = lists.norms(op, args, kwargs, slowly)
    elif op is stages.UNSCALE:
        result = slowly()
        lists.share_overflow(args[0], args[1])
    return slowly() if result is NotImplemented else result


def _handle_mixed_lists(op: Any, args: Any, kwargs: Any) -> Any:
    """Wraps the plain tensors as replicas. Those share their memory, so writes reach them."""
    operands = tensors_among([*args, *kwargs.values()])
    if ShardView in map(type, operands):
        return _handle(op, args, kwargs)
    first = next(x for x in operands if isinstance(x, DTensor))

    def prepared(xs: Any) -> Any:
        if not isinstance(xs, list) or not any(type(x) in wholes.PLAIN for x in xs):
            return xs
        if all(type(x) in wholes.PLAIN and not x.ndim for x in xs) and xs is not args[0]:
            return xs  # an optimiser's step counts
        mesh = first.device_mesh
        return [x if isinstance(x, DTensor) else wholes.replicated(x.detach(), mesh) for x in xs]

    if not wholes.is_served(first):
        return _theirs(op, args, kwargs)
    is_reduction = op.overloadpacket in _NORMS | _EXTREMES
    return (_handle if is_reduction else _theirs)(op, (*map(prepared, args),), kwargs)


def _is_left_alone(op: Any) -> bool:
    """Returns whether the operator needs no handler, which would only slow optimisers down."""
    if op.__name__.startswith(("_foreach_", "_fused_", "_amp_", "detach")):
        return True
    if _torch.is_composite(op):  # Its parts have handlers, but DTensor's own `reshape` may copy.
        return not op.is_view
    if _torch.schema_of(op).is_mutable:
        return False
    operands = sum("Tensor" in str(x.type) for x in _torch.schema_of(op).arguments)
    return operands == 1 and Tag.pointwise in op.tags and not _is_random(op)


def _intercept(operators: Iterable[Any]) -> None:
    handlers = _torch.dtensor_op_handlers(DTensor)
    for op in operators:
        if op not in _THEIR_HANDLERS:
            _THEIR_HANDLERS[op] = handlers.get(op)
            has_out = any(x.is_out for x in _torch.schema_of(op).arguments)
            needs_care = has_out or _is_random(op) or op.overloadpacket in _FILLS
            is_simple = _is_elementwise(op) and not needs_care
            handler = _handle_elementwise if is_simple else _handle
            handlers[op] = _handle_lists if _takes_lists(op) else handler


def _theirs(op: Any, args: Any, kwargs: Any) -> Any:
    if handler := _THEIR_HANDLERS[op]:
        return handler(op, args, kwargs)
    handlers = _torch.dtensor_op_handlers(DTensor)
    with _SWAPPING:  # DTensor's own dispatch runs only for an operator without a handler.
        _SWAPPED.handlers[op] = handlers.pop(op)
        try:
            return op(*args, **kwargs)
        finally:
            handlers[op] = _SWAPPED.handlers.pop(op)


@contextlib.contextmanager
def _unswapped() -> Iterator[None]:
    """Gives back the handlers and the lock, while DTensor waits for other simulated ranks."""
    handlers, swapped = _torch.dtensor_op_handlers(DTensor), _SWAPPED.handlers
    handlers.update(swapped)
    for _ in swapped:
        _SWAPPING.release()
    try:
        yield
    finally:
        for op in swapped:
            _SWAPPING.acquire()
            del handlers[op]


def _handle_elementwise(op: Any, args: Any, kwargs: Any) -> Any:
    """A shorter way to the result of `_handle`, for optimisers that loop over the parameters."""
    if _NEEDING_CARE.isdisjoint(map(type, args)):
        try:
            return _theirs(op, args, kwargs)
        except _NO_REFUSALS:
            raise
        except Exception:
            pass
    return _handle(op, args, kwargs)


def _handle(op: Any, args: Any, kwargs: Any) -> Any:
    operands = tensors_among([*args, *kwargs.values()])
    kinds = {*map(type, operands)}
    if ShardView in kinds:
        return ShardView.__torch_dispatch__(op, kinds, args, kwargs)
    first = next((x for x in operands if type(x) is DTensor), None)
    if first is None or not kinds <= {DTensor, *wholes.PLAIN} or not wholes.is_served(first):
        return _theirs(op, args, kwargs)
    return _rule_for(op)(op, args, kwargs, operands)


# A model's Python may call an operator on a DTensor, and Dynamo must not capture how that runs.
_dynamo.never_capture(_handle, _handle_elementwise, _handle_lists, stages.handle)


@functools.cache
def _rule_for(op: Any) -> Callable[[Any, Any, Any, list[Tensor]], Any]:
    if _torch.is_composite(op):
        return lambda op, args, kwargs, _: op.decompose(*args, **kwargs)
    if is_strided_view(op):
        return _view
    if Tag.inplace_view in op.tags and op is not aten.detach_.default:
        return _change_layout
    if _is_random(op):
        return lambda op, args, kwargs, _: run_on_wholes(op, args, kwargs)
    if _torch.schema_of(op).is_mutable:
        return (lambda *call: _theirs(*call[:3])) if _is_left_alone(op) else _write
    return _compute


def _is_random(op: Any) -> bool:
    """Attention and fused dropout have the tag too, but DTensor has its own rules for them."""
    takes_generator = any(x.name == "generator" for x in _torch.schema_of(op).arguments)
    return Tag.nondeterministic_seeded in op.tags and (takes_generator or "_like" in op.__name__)


@functools.cache
def _is_elementwise(op: Any) -> bool:
    return Tag.pointwise in op.tags or op.overloadpacket in _ELEMENTWISE


def _view(op: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    """Takes DTensor's view only if that needs no communication, so that it aliases the shard."""
    x = args[0]
    if not isinstance(x, DTensor) or not wholes.is_in_blocks(x):
        return _theirs(op, args, kwargs)
    is_trusted = op.overloadpacket in _AXIS_VIEWS or not wholes.is_uneven(x)
    # DTensor cannot make a view of an ordinary tensor in inference mode.
    if is_trusted and x.is_inference() == torch.is_inference_mode_enabled():
        try:
            with _torch.no_redistribution(strict=True):
                views = _theirs(op, args, kwargs)
            if all(wholes.is_in_blocks(cast(DTensor, y)) for y in tensors_among([views])):
                return views
        except Exception:  # If the arguments are at fault, `view_of` raises eager's error.
            pass
    _expect_views()
    return view_of(x, op, args[1:], kwargs)


def _change_layout(op: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    """Handles `t_`, `set_` and the like, which make a tensor another view and write no values."""
    x, value = args[0], None
    if op is aten.set_.source_Tensor and isinstance(x, DTensor):
        value = assignment.conformed(args[1], x)
    elif op.overloadpacket in _IN_PLACE_VIEWS:
        name, overload = op.__name__.split(".")
        value = getattr(getattr(aten, name.removesuffix("_")), overload)(*args, **kwargs)
    elif op.overloadpacket in (aten.resize_, aten.resize_as_):
        value = x if x.shape == tuple(getattr(args[1], "shape", args[1])) else None
    if value is None:
        raise ShardingError(
            f"{op} cannot change the shape or the storage of a sharded tensor. Assign the new "
            "value to its .data instead."
        )
    assignment.rebind(x, value)
    return x


def _write(op: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    """Leaves only elementwise writes to DTensor, which may write others to a gathered copy."""
    written = written_by(op, args, kwargs)
    if _is_elementwise(op) and len(written) == 1 and isinstance(x := written[0], DTensor):
        if op.overloadpacket in _FILLS and not wholes.is_in_blocks(x):
            return run_on_wholes(op, args, kwargs)
        # DTensor would give an `out=` argument the sharding of the other operands.
        is_in_place = op.overloadpacket.__name__.endswith("_")
        if is_in_place or all(_is_sharded_alike(y, x) for y in operands):
            return _compute(op, args, kwargs, operands)
    return run_on_wholes(op, args, kwargs)


def _is_sharded_alike(x: Tensor, y: DTensor) -> bool:
    return isinstance(x, DTensor) and (x.shape, x.placements) == (y.shape, y.placements)


def _compute(op: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    if troubled := {id(x) for x in operands if _must_be_replicated(x, op, args)}:
        first = next(x for x in operands if isinstance(x, DTensor))

        def prepared(x: Tensor) -> Tensor:
            if id(x) not in troubled:
                return x
            mesh = first.device_mesh
            return wholes.replicated(wholes.whole_of(x, mesh).to(first.device), mesh)

        args, kwargs = pytree.tree_map_only(Tensor, prepared, (args, kwargs))
    try:
        return _theirs(op, args, kwargs)
    except _NO_REFUSALS:
        raise
    except Exception:  # If the arguments are at fault, the fallback raises eager's error.
        pass
    return run_on_wholes(op, args, kwargs)


def _must_be_replicated(x: Tensor, op: Any, args: Any) -> bool:
    """Returns whether DTensor could refuse the operand, or fail on only some of the ranks."""
    if not isinstance(x, DTensor):
        return x.ndim > 0
    if op is aten._local_scalar_dense.default:  # `item()` would return this rank's partial sum.
        return not wholes.is_replicated(x)
    if x.ndim == 0 or _is_elementwise(op) or op.overloadpacket in _IGNORING_UNEVEN_SHARDS:
        return False
    if op.overloadpacket in _NORMS:
        order = args[1] if args[1:] else None
        return not (order is None or 0 <= order < math.inf) and wholes.has_empty_shard(x)
    if op.overloadpacket in _EXTREMES and len(_torch.schema_of(op).returns) == 1:
        return wholes.has_empty_shard(x)
    return wholes.is_uneven(x)
