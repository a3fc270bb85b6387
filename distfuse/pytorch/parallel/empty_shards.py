"""Lets scripts take maxima, minima and infinity norms of DTensors that have an empty shard.

DTensor reduces each shard on its own, and these reductions have no value for an empty one. So that
rank would raise while the others wait for it. convert.py installs handlers in DTensor's dispatch,
through which all ranks gather such a tensor first.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx.fx_meta import aten

_NORMS = (aten.linalg_vector_norm.default, aten.norm.Scalar, aten._foreach_norm.Scalar)
_EXTREMES = (
    *(aten.max.default, aten.max.dim, aten.amax.default, aten.argmax.default),
    *(aten.min.default, aten.min.dim, aten.amin.default, aten.argmin.default),
    aten._foreach_max.default,
)
_SWAPPING = threading.RLock()


def allow_reductions(parameters: Iterable[Tensor]) -> None:
    """Installs the handlers only if some parameter needs them, since they slow DTensor down."""
    if any(isinstance(x, DTensor) and _has_empty_shard(x) for x in parameters):
        _install_handlers()


def _has_empty_shard(x: DTensor) -> bool:
    """Returns whether any rank's shard is empty, so that all ranks get the same answer."""
    extents = [{n} for n in x.shape]
    for ranks, placement in zip(x.device_mesh.shape, x.placements, strict=True):
        if isinstance(placement, Shard):
            blocks = ((n, math.ceil(n / ranks)) for n in extents[placement.dim])
            # The first rank has a whole block, and the last one what remains.
            extents[placement.dim] = {
                m for n, full in blocks for m in (full, n - full * (ranks - 1))
            }
    return x.numel() > 0 and any(min(lengths) <= 0 for lengths in extents)


@functools.cache
def _install_handlers() -> None:
    handlers = _torch.dtensor_op_handlers(DTensor)
    theirs = dict(handlers)

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        order = args[1] if op in _NORMS and args[1:] else 2
        if op not in _NORMS or not (order is None or 0 <= order < math.inf):
            args = pytree.tree_map_only(DTensor, _without_empty_shards, args)
        if op in theirs:
            return theirs[op](op, args, kwargs)
        with _SWAPPING:  # DTensor's own dispatch runs only for an operator without a handler
            del handlers[op]
            try:
                return op(*args, **kwargs)
            finally:
                handlers[op] = handle

    handlers.update(dict.fromkeys((*_NORMS, *_EXTREMES), handle))


def _without_empty_shards(x: DTensor) -> DTensor:
    if not _has_empty_shard(x):
        return x
    return cast(DTensor, x.detach()).redistribute(placements=[Replicate()] * x.device_mesh.ndim)
