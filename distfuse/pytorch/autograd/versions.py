"""Notices a write to a user's tensor whose old values a backward pass still needs.

Autograd checks the saved tensors itself, but a write to a DTensor does not raise its shard's
version, nor does a write to a tensor raise that of a view which a program has made.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from distfuse import _torch
from distfuse.pytorch.stand_ins.tensor import modified_error
from distfuse.runtime.tensor.distributed_tensor import local_of

Versions = list[tuple[str, Tensor, int]]


def of_saved(watched: Sequence[tuple[str, Tensor, Any]], saved: Sequence[Any]) -> Versions:
    """Records the version of each watched tensor whose memory is among the saved values.

    Each is given with its name, and with the value that the program took for it.
    """
    tensors = [x for x in map(local_of, saved) if isinstance(x, Tensor)]
    kept = {x.untyped_storage() for x in tensors}
    checked = {*map(id, tensors)}
    return [
        (name, x, _torch.version_of(x))
        for name, x, value in watched
        if id(value) not in checked and local_of(value).untyped_storage() in kept
    ]


def check(versions: Versions) -> None:
    """Raises if one has changed. It lets go of the tensors unless the pass may run again."""
    for name, x, version in versions:
        if _torch.version_of(x) != version:
            raise modified_error(name)
    if not _torch.retains_graph():
        versions.clear()
