"""Runs the foreach and fused operators of optimisers and clipping straight on the shards.

DTensor works out a sharding for each tensor of each list, which takes a step's host a sixth of its
time. Operands that are sharded alike need none of that. dispatch.py tries these functions first,
and leaves to DTensor the calls for which they return `NotImplemented`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from distfuse import _torch
from distfuse.pytorch.parallel.eager import wholes

_LAYOUT = operator.attrgetter("mesh", "placements", "tensor_meta.shape")
_KIND = operator.attrgetter("mesh", "placements", "tensor_meta.dtype")
_NORM_SPECS: dict[Hashable, Any] = {}  # what DTensor gave the norm of each kind of tensor


def write(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator that changes lists of tensors in place, element by element."""
    if not _are_served(args[0]) or not all(map(wholes.is_in_blocks, args[0])):
        return NotImplemented
    layouts = _layouts(args[0])

    def local(x: Any) -> Any:
        if isinstance(x, DTensor):  # a factor, such as clipping's
            is_scalar = not x.ndim and wholes.is_replicated(x) and wholes.is_served(x)
            return _torch.local_tensor(x) if is_scalar else NotImplemented
        if isinstance(x, list) and {*map(type, x)} == {DTensor}:
            return [*_torch.local_tensors(x)] if _layouts(x) == layouts else NotImplemented
        # Numbers and plain scalars, such as step counts, apply to every element.
        parts = (y for y in (x if isinstance(x, list) else [x]) if isinstance(y, Tensor))
        return NotImplemented if any(type(y) is not Tensor or y.ndim for y in parts) else x

    args, options = [*map(local, args)], {name: local(x) for name, x in kwargs.items()}
    if any(x is NotImplemented for x in (*args, *options.values())):
        return NotImplemented
    return op(*args, **options)


def norms(op: Any, args: Sequence[Any], kwargs: dict[str, Any], slowly: Callable[[], Any]) -> Any:
    """Returns the 2-norms of a list. `slowly` is DTensor's way, whose shardings it remembers."""
    xs = args[0]
    if kwargs or [*args[1:]] not in ([], [2]) or not _are_served(xs):
        return NotImplemented
    kinds = [*map(_KIND, _torch.dtensor_specs(xs))]
    specs = [*map(_NORM_SPECS.get, kinds)]
    if all(specs):
        return [*map(_torch.new_dtensor, op([*_torch.local_tensors(xs)]), specs)]
    results = slowly()
    for kind, x, norm in zip(kinds, xs, results):
        # Where each shard's norm is a partial result, DTensor has only run the operator on it.
        is_partial = [p.is_partial() for p in norm.placements]
        if wholes.is_in_blocks(x) and is_partial == [p.is_shard() for p in x.placements]:
            _NORM_SPECS[kind] = _torch.dtensor_spec(norm)
    return results


def share_overflow(gradients: Sequence[Tensor], found: Tensor) -> None:
    """Completes `GradScaler`'s flag, which DTensor reduces only as the first gradient is cut."""
    sharded = [x for x in gradients if isinstance(x, DTensor) and not wholes.is_staged(x)]
    for mesh in dict.fromkeys(x.device_mesh for x in sharded if wholes.is_served(x)):
        by_axis = zip(*(x.placements for x in sharded if x.device_mesh == mesh))
        is_first = getattr(gradients[0], "device_mesh", None) == mesh
        missed = [
            not all(p.is_replicate() for p in own) and (own[0].is_replicate() or not is_first)
            for own in by_axis
        ]
        if any(missed):
            placements = [Partial("max") if x else Replicate() for x in missed]
            found.copy_(wholes.whole_of(DTensor.from_local(found, mesh, placements), mesh))


def _are_served(xs: Sequence[Any]) -> bool:
    return {*map(type, xs)} == {DTensor} and wholes.is_served(xs[0])


def _layouts(xs: Sequence[DTensor]) -> list[Any]:
    return [*map(_LAYOUT, _torch.dtensor_specs(xs))]
