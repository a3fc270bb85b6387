"""Runs an operator on whole tensors, as one process would, and returns its writes to the shards.

dispatch.py sends here what DTensor would refuse or get wrong. Every rank runs the operator, and
takes the first rank's values wherever they could differ. So a random initialiser gives what eager
gives for the first rank's seed, and ranks that were seeded alike stay in step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.parallel.eager import assignment, wholes
from distfuse.pytorch.parallel.writes import tensors_among, written_by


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
            _store(wholes.sharded_like(wholes.whole_of(values[key], mesh), x), x)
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


def _store(value: DTensor, x: DTensor) -> None:
    if value.shape == x.shape and value.placements == x.placements:
        _torch.local_tensor(x).copy_(_torch.local_tensor(value))
    else:  # `x` was a partial sum, or an `out=` argument that has been resized.
        assignment.rebind(x, value)
