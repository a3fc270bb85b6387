"""Gives every rank the first one's values of what a script adds to a model after `parallelize`.

An added parameter, such as a LoRA matrix or a new head, stays the plain tensor that the script
made, since an optimiser may hold it already and a tensor cannot become a DTensor in place. Programs
take it as replicated. So it is broadcast before the next call, and again after a write by anything
but an optimiser, such as `nn.init`. The buffers of an added module are broadcast once.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfuse import _torch
from distfuse.ir.placement import Mesh
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank
from distfuse.pytorch.parallel.replicas.round_robin import is_readable
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint

_WHAT = "the broadcast of the tensors that were added after parallelize"


class AddedTensors:
    """Those of one model. model_index.py calls `note` whenever it has walked the model."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._modules = weakref.WeakSet[nn.Module]()
        self._names: dict[Tensor, str] = {}  # of the plain parameters
        self._versions: dict[Tensor, int] = {}  # at which the ranks' values were equal
        self._buffers: dict[str, Tensor] = {}  # that await their broadcast
        self._known: set[tuple[str, ...]] = set()  # the broadcasts that the ranks have agreed on

    def know(self, model: nn.Module) -> None:
        """Records the modules that `parallelize` has made equal on the ranks."""
        self._modules.update(model.modules())

    def note(self, modules: Mapping[nn.Module, str], parameters: Mapping[Tensor, str]) -> None:
        self._names = {
            x: name for x, name in parameters.items() if type(x) is nn.Parameter and is_readable(x)
        }
        self._versions = {x: self._versions[x] for x in self._names if x in self._versions}
        for module, prefix in modules.items():
            if module not in self._modules:
                self._modules.add(module)
                for key, x in _torch.buffer_table(module).items():
                    if type(x) is Tensor and is_readable(x):
                        self._buffers[prefix + key] = x
        if self._names:
            _following_steps().add(self)

    def equalise(self) -> None:
        versions = {x: _torch.version_of(x) for x in self._names}
        due = {self._names[x]: x for x, n in versions.items() if self._versions.get(x) != n}
        if (due := due | self._buffers) and len(self._mesh.ranks) > 1:
            self._broadcast(dict(sorted(due.items())))
        self._versions, self._buffers = versions, {}

    def _broadcast(self, tensors: Mapping[str, Tensor]) -> None:
        kinds = tuple(f"{name}: {x.dtype}{list(x.shape)}" for name, x in tensors.items())
        call = Fingerprint.of([("the call", _WHAT), *(("the added tensors", x) for x in kinds)])
        Communicator.instance().check_desync(
            self._mesh.sorted_ranks, call, kinds not in self._known
        )
        self._known.add(kinds)
        buckets = defaultdict[Any, list[Tensor]](list)
        for x in tensors.values():
            buckets[x.dtype, x.device].append(x.data)  # A backward pass may have saved `x`.
        with torch.inference_mode():  # which allows a write to any tensor
            for bucket in buckets.values():
                flat = torch.cat([x.reshape(-1) for x in bucket])
                parts = from_first_rank(flat, self._mesh, _WHAT).split([*map(Tensor.numel, bucket)])
                for x, part in zip(bucket, parts):
                    _without_repeats(x).copy_(_without_repeats(part.view(x.shape), like=x))

    def after_step(self, optimizer: Optimizer) -> None:
        """A step from equal gradients leaves equal values."""
        for group in optimizer.param_groups:
            for x in group["params"]:
                if x in self._versions and x.grad is not None:
                    self._versions[x] = _torch.version_of(x)


def _without_repeats(x: Tensor, like: Tensor | None = None) -> Tensor:
    """Undoes an `expand` of `like`, since PyTorch refuses to write to one element twice."""
    strides = (x if like is None else like).stride()
    return x[tuple(slice(None if stride else 1) for stride in strides)]


@functools.cache
def _following_steps() -> weakref.WeakSet[AddedTensors]:
    followers = weakref.WeakSet[AddedTensors]()

    def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for follower in followers:
            follower.after_step(optimizer)

    register_optimizer_step_post_hook(after_step)
    return followers
