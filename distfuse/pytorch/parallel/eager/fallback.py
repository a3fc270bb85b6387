"""Runs an operator on whole tensors, as one process would, and returns its writes to the shards.

dispatch.py sends here what DTensor would refuse or get wrong. Every rank runs the operator, and
takes the first rank's values wherever they could differ. So a random initialiser gives what eager
gives for the first rank's seed, and ranks that were seeded alike stay in step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx.writes import tensors_among, written_by
from distfuse.pytorch.parallel.eager import assignment, wholes


def run_on_wholes(op: Any, args: Any, kwargs: Any) -> Any:
    operands = {id(x): x for x in tensors_among([*args, *kwargs.values()])}
    written = {id(x): x for x in written_by(op, args, kwargs)}
    first = next(x for x in operands.values() if isinstance(x, DTensor))
    mesh = first.device_mesh
    values = {
        key: x if key in written and not isinstance(x, DTensor) else wholes.whole_of(x, mesh)
        for key, x in operands.items()
    }
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: values[id(x)], (args, kwargs))
    result = op(*args, **kwargs)
    for key, x in written.items():
        if isinstance(x, DTensor):
            # The ranks' values differ if they are random, or if atomics have added them up.
            store(wholes.whole_of(values[key], mesh), x)
    originals = {id(values[key]): x for key, x in written.items()}

    def wrapped(y: Tensor) -> Tensor:
        if id(y) in originals:
            return originals[id(y)]
        if torch.Tag.nondeterministic_seeded in op.tags:
            y = wholes.whole_of(y, mesh)
        if y.shape == first.shape:  # such as `randn_like(p)`, which should take no more memory
            return wholes.sharded_like(y, first)
        return wholes.replicated(y, mesh)

    return pytree.tree_map_only(Tensor, wrapped, result)


def store(whole: Tensor, x: DTensor) -> None:
    """Writes in place where it can, so that the aliases of `x` see the new values too."""
    value, shard = wholes.sharded_like(whole, x), _torch.local_tensor(x)
    pending = {k: p for k, p in enumerate(x.placements) if type(p) not in (Shard, Replicate)}
    if whole.shape != x.shape or not all(map(_is_sum, pending.values())):
        assignment.rebind(x, value)  # `x` is a resized `out=` argument, or such as a partial norm.
    elif any(map(x.device_mesh.get_local_rank, pending)):
        shard.zero_()  # The first term of a partial sum gets the whole value.
    else:
        shard.copy_(_torch.local_tensor(value))


def _is_sum(placement: Placement) -> bool:
    return type(placement) is Partial and placement.reduce_op == "sum"
