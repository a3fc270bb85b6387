"""`Weights`: the sharded arguments that a model passes to a fusion again in every call.

Wrapping and keying hundreds of them would delay each call's first launch by a millisecond. So they
are passed as local tensors, and one comparison in C++ stands for their part of the `call_key`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from distfuse import _torch
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir.placement import Sharding
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor


class Weights:
    """The sharding and global shape of each, by its position. The fusion writes to none of them."""

    def __init__(self, layouts: dict[int, tuple[Sharding, tuple[int, ...]]]) -> None:
        self.layouts = layouts
        self._known: tuple[Any, list[int], object] | None = None  # guards, addresses and key

    def wrapped(self, arguments: Sequence[Any]) -> list[Any]:
        """Returns the arguments with each weight as a `DistributedTensor`."""
        wrapped = [*arguments]
        for k, layout in self.layouts.items():
            wrapped[k] = DistributedTensor(arguments[k], *layout)
        return wrapped

    def key(self, arguments: Sequence[Any]) -> object:
        """Returns the same object for as long as the weights lie alike in memory."""
        tensors = [*map(arguments.__getitem__, self.layouts)]
        addresses, known = [*map(Tensor.data_ptr, tensors)], self._known
        if known and not known[0].check(*tensors):
            known = None
        if known is None or known[1] != addresses:
            if known and _alignments(known[1]) == _alignments(addresses):
                known = known[0], addresses, known[2]
            else:
                known = _torch.tensor_guards(tensors), addresses, object()
            self._known = known
        return known[2]


def _alignments(addresses: Sequence[int]) -> list[int]:
    return [x % MAX_ACCESS_BYTES for x in addresses]
