"""Repeats recorded calls on real memory, while holding only the storages of one call whole.

initialisation.py feeds it the calls in their order. Between its uses, a storage is cut evenly over
all ranks, and holds the first rank's bytes. So the values are those that eager would give for the
first rank's seed.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from distfuse._torch import pytree
from distfuse.pytorch.parallel.meta.history import Call, History, View
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, distribute


def blank(dtype: torch.dtype) -> float:
    """Returns a sentinel that marks an element as unset, since no initialiser would leave it."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return 0 if dtype is torch.bool else torch.iinfo(dtype).max


def is_unset(whole: Tensor) -> bool:
    if whole.is_floating_point() or whole.is_complex():
        return bool(whole.isnan().any())
    return bool(whole.numel() and (whole == blank(whole.dtype)).all())


class Replay:
    def __init__(self, mesh: DeviceMesh, device: torch.device) -> None:
        self._mesh, self._device = mesh, device
        self._whole: dict[History, Tensor] = {}
        self._sharded: dict[History, DistributedTensor] = {}
        self._generators: dict[torch.Generator, torch.Generator] = {}

    def run(self, call: Call) -> None:
        self.hold_only(call.histories())
        args, kwargs = pytree.tree_map(self._real, (call.args, call.kwargs))
        default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(call.default_dtype)
        try:
            with torch.no_grad(), torch.device(self._device):
                results = pytree.tree_leaves(call.function(*args, **kwargs))
        finally:
            torch.set_default_dtype(default_dtype)
        for view, x in zip(call.results, results):
            if view:  # An expanded result has only one element along an axis of stride 0.
                once = tuple(slice(None if stride else 1) for stride in view.strides)
                self.tensor(view)[once] = x.detach()[once].to(self._device)

    def hold_only(self, histories: Collection[History]) -> None:
        """Shards the other storages. Every rank must call this."""
        everywhere = self._mesh.sharding(self._mesh.names)
        for history in [x for x in self._whole if x not in histories]:
            data = from_first_rank(self._whole.pop(history), self._mesh, "parallelize, on meta")
            self._sharded[history] = distribute(data, everywhere)

    def tensor(self, view: View) -> Tensor:
        """Returns the view's values so far. Writes to them last until the next `hold_only`."""
        history = view.history
        if history in self._sharded:
            self._whole[history] = self._sharded.pop(history).full_tensor().clone()
        elif history not in self._whole:
            dtype, shape = history.dtype, [history.nbytes // history.dtype.itemsize]
            data = torch.full(shape, blank(dtype), dtype=dtype, device=self._device)
            self._whole[history] = data.view(torch.uint8)
        x = torch.empty(0, dtype=view.dtype, device=self._device)
        return x.set_(self._whole[history].untyped_storage(), view.offset, view.shape, view.strides)

    def free(self, history: History) -> None:
        self._whole.pop(history, None)
        self._sharded.pop(history, None)

    def _real(self, x: Any) -> Any:
        if isinstance(x, View):
            return self.tensor(x)
        if isinstance(x, torch.Generator) and x.device.type != self._device.type:
            seeded = torch.Generator(self._device).manual_seed(x.initial_seed())
            return self._generators.setdefault(x, seeded)
        return self._device if isinstance(x, str | torch.device) and str(x) == "meta" else x
