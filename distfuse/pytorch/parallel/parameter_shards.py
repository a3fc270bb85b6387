"""Holds this rank's shards of a model's tensors while the model is being converted.

parameters.py and meta/ put whole values in, and take the finished parameters and
buffers out. The model itself changes only in `install`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distfuse import _torch
from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor import torch_mesh
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, distribute


class ParameterShards:
    """The shards so far, by original tensor, and the places in the model that refer to each."""

    def __init__(
        self,
        model: nn.Module,
        names: Mapping[Tensor, str],
        shardings: Mapping[Tensor, Sharding],
        mesh: DeviceMesh,
        device: torch.device | None = None,
    ) -> None:
        self.mesh, self._communicator = mesh, Communicator.instance()
        self.names, self._shardings = names, shardings
        real = (x.device for x in self.names if not x.is_meta)
        self.device = device or next(real, self._communicator.device)
        self._slots = slots_of(model)
        self.by_tensor: dict[Tensor, DistributedTensor] = {}
        call = Fingerprint.of(
            (self.names[x], f"{x.dtype}{list(x.shape)} in {s}") for x, s in self._shardings.items()
        )
        self._communicator.check_desync(mesh.sorted_ranks, call, is_new=True)

    def pending(self) -> list[Tensor]:
        """Returns the tensors that have no shard yet."""
        return [x for x in self.names if x not in self.by_tensor]

    def keep(self, tensor: Tensor, whole: Tensor) -> Tensor:
        """Returns the first rank's `whole`, and keeps this rank's shard of it for `tensor`."""
        what = f"parallelize, for {self.names[tensor]}"
        whole = from_first_rank(whole.to(self.device), self.mesh, what)
        self.by_tensor[tensor] = distribute(whole, self._shardings[tensor])
        return whole

    def finished(self, tensor: Tensor) -> Tensor:
        """Returns what replaces `tensor`: a DTensor parameter with its hooks, or a plain buffer."""
        if not isinstance(tensor, nn.Parameter):
            return self.by_tensor[tensor].local
        shard = self.by_tensor[tensor]
        named = torch_mesh.to_torch(shard.mesh, None, shard.local.device.type)
        parameter = nn.Parameter(shard.to_dtensor(named), tensor.requires_grad)
        vars(parameter).update(vars(tensor))  # such as a mark that it takes no weight decay
        hooks, post_accumulate_hooks = _torch.gradient_hooks(tensor)
        for hook in hooks:
            parameter.register_hook(hook)
        for hook in post_accumulate_hooks:
            parameter.register_post_accumulate_grad_hook(hook)
        return parameter

    def install(self, replacements: Mapping[Tensor, Tensor]) -> None:
        """Puts the replacements into the model, and the original tensors everywhere else."""
        for table, key, old in self._slots:
            table[key] = replacements.get(old, old)

    def installed(self) -> dict[Tensor, Tensor]:
        return {old: new for table, key, old in self._slots if (new := table[key]) is not None}


def slots_of(model: nn.Module) -> list[tuple[Any, str, Tensor]]:
    """Lists each place that holds a parameter or a buffer: a live table, a key, the tensor."""
    return [
        (table, key, x)
        for module in model.modules()
        for table in (_torch.parameter_table(module), _torch.buffer_table(module))
        for key, x in table.items()
        if x is not None
    ]
