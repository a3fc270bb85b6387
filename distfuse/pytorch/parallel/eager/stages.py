"""Runs operators on the parameters and gradients of a pipelined model, which one mesh holds each.

On the other ranks such a DTensor is *absent*: it has its global shape and an empty shard. All ranks
still run the same script, so dispatch.py sends every operator on one here first:

- Within one stage, its ranks run the operator as ever, and the others only work out its shapes.
- A scalar that is reduced from one, such as a norm, is a plain tensor on every rank. So clipping
  sees the norm of all stages' gradients.
- An operator that reads several stages, or is random, runs on whole tensors on every rank.
- `full_tensor` gives every rank the whole.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx.fx_meta import aten
from distfuse.pytorch.fx.writes import tensors_among, written_by
from distfuse.pytorch.parallel.eager import assignment, wholes
from distfuse.pytorch.parallel.eager.fallback import store
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint

Handler = Callable[[Any, Any, Any], Any]

_REDUCING_LISTS = (aten._foreach_norm, aten._foreach_max)
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
_WHAT = "an operator that reduces the tensors of all stages, as gradient clipping does"


class _State(threading.local):
    is_inside = False  # The operators that a stage's ranks call on their way concern them alone.


_STATE = _State()


def handle(usual: Handler, is_local: bool, op: Any, args: Any, kwargs: Any) -> Any:
    """`is_local` says that each element of the result follows from one of each operand."""
    operands = [] if _STATE.is_inside else tensors_among([*args, *kwargs.values()])
    if not any(map(wholes.is_staged, operands)):
        return usual(op, args, kwargs)
    if not op.is_view and any(map(_torch.fake_tensor.is_fake, operands)):
        # Under `torch.compile` this is a graph break. A graph would not reach the other stages.
        raise _torch.fake_tensor.UnsupportedOperatorException(op)
    _STATE.is_inside = True
    try:
        if isinstance(args[0], list) and op.__name__.startswith("_"):
            return _on_lists(usual, op, args, kwargs)
        return _on_tensors(usual, is_local, op, args, kwargs, operands)
    finally:
        _STATE.is_inside = False


def redistribute(
    x: DTensor, device_mesh: Any = None, placements: Any = None, **options: Any
) -> Any:
    """Replaces DTensor's method, so that `full_tensor` does not give most ranks an empty tensor."""
    is_gathered = placements is not None and all(p.is_replicate() for p in placements)
    if is_gathered and wholes.is_staged(x) and not _STATE.is_inside:
        return _OnEveryRank.apply(x)  # type: ignore[no-untyped-call]
    return wholes.REDISTRIBUTE(x, device_mesh, placements, **options)


class _OnEveryRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor) -> DTensor:
        ctx.like = x.detach()
        return wholes.replicated(wholes.on_every_rank(x), x.device_mesh)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> DTensor:
        if wholes.is_absent(ctx.like):
            return wholes.absent(ctx.like, ctx.like)
        return wholes.sharded_like(wholes.whole_of(gradient, gradient.device_mesh), ctx.like)


def _on_tensors(
    usual: Handler, is_local: bool, op: Any, args: Any, kwargs: Any, operands: list[Tensor]
) -> Any:
    first, *others = (x for x in operands if isinstance(x, DTensor))
    written = written_by(op, args, kwargs)
    if (
        any(x.device_mesh != first.device_mesh for x in others)
        or not all(isinstance(x, DTensor) for x in written)
        or torch.Tag.nondeterministic_seeded in op.tags
    ):
        return _on_wholes(op, args, kwargs, operands, written)
    if written or is_local:
        if not wholes.is_absent(first):
            return usual(op, args, kwargs)
        if written and torch.Tag.inplace_view not in op.tags:
            return _returned(op, written)
    try:
        shapes = op(*pytree.tree_map(_on_meta, args), **pytree.tree_map(_on_meta, kwargs))
    except (NotImplementedError, RuntimeError):  # The result depends on the values.
        return _on_wholes(op, args, kwargs, operands, written)
    if written:  # It is an absent tensor that becomes another view, as by `squeeze_`.
        if (shapes.shape, shapes.stride()) != (first.shape, first.stride()):
            assignment.rebind(first, wholes.absent(shapes, first))
        return _returned(op, written)
    if not tensors_among([shapes]):
        return _on_wholes(op, args, kwargs, operands, written) if shapes is not None else None
    if wholes.is_absent(first):
        result = pytree.tree_map_only(Tensor, lambda x: _absent(x, first, op), shapes)
    else:
        result = usual(op, args, kwargs)
    if is_local or any(x.ndim for x in tensors_among([shapes])):
        return pytree.tree_map_only(DTensor, _summed, result)
    return pytree.tree_map_only(DTensor, wholes.on_every_rank, result)


def _summed(x: DTensor) -> DTensor:
    """Finishes a partial sum, since the other stages' ranks cannot tell that it is one."""
    if not any(placement.is_partial() for placement in x.placements):
        return x
    return wholes.sharded_like(wholes.whole_of(x, x.device_mesh), x)


def _on_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.device("meta") if isinstance(x, torch.device) else x


def _absent(layout: Tensor, like: DTensor, op: Any) -> DTensor:
    """A view keeps the same empty shard, so tied weights can be told by it on any rank."""
    local = _torch.local_tensor(like)
    is_view = op.is_view and layout.dtype == like.dtype
    return wholes.absent(layout, like, local.detach() if is_view else None)


def _returned(op: Any, written: Sequence[Tensor]) -> Any:
    count = len(_torch.schema_of(op).returns)
    return tuple(written[:count]) if count > 1 else written[0] if count else None


def _on_wholes(
    op: Any, args: Any, kwargs: Any, operands: list[Tensor], written: Sequence[Tensor]
) -> Any:
    distinct = {id(x): x for x in operands if isinstance(x, DTensor)}
    values = {key: wholes.on_every_rank(x) for key, x in distinct.items()}
    args, kwargs = pytree.tree_map_only(DTensor, lambda x: values[id(x)], (args, kwargs))
    result = op(*args, **kwargs)
    for x in written:
        if isinstance(x, DTensor) and not wholes.is_absent(x):
            store(wholes.whole_of(values[id(x)], x.device_mesh), x)
    return _returned(op, written) if written else result


def _on_lists(usual: Handler, op: Any, args: Any, kwargs: Any) -> Any:
    """Runs a foreach or fused operator on the tensors that this rank has."""
    xs = args[0]
    places = defaultdict[Any, list[int]](list)
    for k, x in enumerate(xs):
        if not wholes.is_absent(x):
            places[getattr(x, "device_mesh", None)].append(k)
    found: dict[int, Any] = {}
    for mesh, ks in places.items():

        def own(y: Any, ks: list[int] = ks) -> Any:
            is_list = isinstance(y, list | tuple) and len(y) == len(xs)
            return [y[k] for k in ks] if is_list else y

        given = (*map(own, args),)
        made = op(*given, **kwargs) if mesh is None else usual(op, given, kwargs)
        found.update(zip(ks, made or ()))
    if op is UNSCALE:
        _over_all_ranks(args[1], "max")
    if not _torch.schema_of(op).returns:
        return None
    if op.overloadpacket in _REDUCING_LISTS:
        return _scalars_on_every_rank(op, args, kwargs, found)
    return [found[k] if k in found else wholes.absent(x, x) for k, x in enumerate(xs)]


def _scalars_on_every_rank(op: Any, args: Any, kwargs: Any, found: dict[int, Any]) -> list[Tensor]:
    """One all-reduce within each stage completes its scalars, and one more shares them."""
    xs, rank = args[0], Communicator.instance().rank()
    dtypes = [kwargs.get("dtype") or (args[2:] and args[2]) or x.dtype.to_real() for x in xs]
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    shared = torch.zeros(len(xs), dtype=wide, device=xs[0].device)
    if staged := {k: x for k, x in found.items() if wholes.is_staged(xs[k])}:
        stacked: Any = torch.stack([*staged.values()])
        values = wholes.whole_of(stacked, stacked.device_mesh)
        if rank == wholes.first_rank(stacked):
            places = torch.tensor([*staged], device="cpu").to(shared.device, non_blocking=True)
            shared.index_copy_(0, places, values.to(wide))
    _over_all_ranks(shared, "sum")
    results = {dtype: shared.to(dtype).unbind() for dtype in {*dtypes}}
    return [
        results[dtype][k] if wholes.is_staged(x) else found[k]
        for k, (x, dtype) in enumerate(zip(xs, dtypes))
    ]


def _over_all_ranks(x: Tensor, combiner: str) -> None:
    communicator = Communicator.instance()
    ranks = (*range(communicator.size()),)
    call = Fingerprint.named(f"{_WHAT}, on {x.numel()} of them")
    communicator.check_desync(ranks, call, is_new=False)
    communicator.groups([ranks], x.device)[0].all_reduce(x, combiner, _WHAT).wait()
