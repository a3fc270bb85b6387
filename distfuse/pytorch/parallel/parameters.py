"""Replaces a module's parameters by DTensors, and converts its state to and from whole tensors.

convert.py calls `shardings_in_use` and then `shard`. `distfuse.full_state_dict` and a hook on
`load_state_dict` do the conversions afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Sharding
from distfuse.pytorch.autograd import optimizers
from distfuse.pytorch.parallel.eager import dispatch, wholes
from distfuse.pytorch.parallel.meta.history import Notes
from distfuse.pytorch.parallel.meta.initialisation import initialise
from distfuse.pytorch.parallel.parameter_shards import ParameterShards
from distfuse.pytorch.parallel.patterns import check_axes
from distfuse.pytorch.parallel.references import References
from distfuse.pytorch.parallel.replicas.broadcast import full_tensor
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, distribute, from_dtensor

# Takes each tensor's sharding, and returns this rank's shards of those that a checkpoint holds.
Reader = Callable[[Mapping[Tensor, Sharding]], Mapping[Tensor, DistributedTensor]]


def replicated(mesh: DeviceMesh, ndim: int) -> Sharding:
    return mesh.sharding(*[None] * ndim)


def shardings_in_use(
    model: nn.Module, given: Mapping[str, Sharding], mesh: DeviceMesh
) -> dict[str, Sharding]:
    """Returns the sharding that the model computes with, by each parameter's first name.

    A tied parameter needs a pattern for only one of its names. One without any is replicated.
    """
    aliases: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    chosen = {}
    for parameter, names in aliases.items():
        if isinstance(parameter, DTensor):
            raise ShardingError(f"parallelize: {names[0]} is a DTensor already.")
        options = dict.fromkeys(given[name] for name in names if name in given)
        if len(options) > 1:
            raise ShardingError(
                f"parallelize: {' and '.join(names)} are one parameter, but have different "
                f"shardings: {' and '.join(map(str, options))}."
            )
        chosen[names[0]] = _in_mesh_order(
            next(iter(options), replicated(mesh, parameter.ndim)), mesh
        )
        check_axes(names[0], parameter.shape, chosen[names[0]])
    return chosen


def _in_mesh_order(sharding: Sharding, mesh: DeviceMesh) -> Sharding:
    """A DTensor can split an axis over several mesh axes only in their own order."""
    axes = (sorted(sharding.axes_on(d)) for d in range(sharding.ndim))
    return mesh.sharding(*([mesh.names[a] for a in cuts] for cuts in axes))


def shard(
    model: nn.Module, shardings: Mapping[str, Sharding], mesh: DeviceMesh, read: Reader | None
) -> None:
    """Gives every rank its shards of the stored values, or else of the first rank's.

    A failure changes nothing.
    """
    buffers = sorted(model.named_buffers())  # A loop over a set may have registered them.
    named = {x: name for name, x in (*model.named_parameters(), *buffers)}
    placed = {x: shardings.get(name) or replicated(mesh, x.ndim) for x, name in named.items()}
    shards = ParameterShards(
        model, named, placed, mesh, Communicator.instance().device if read else None
    )
    if read:
        shards.by_tensor.update(read(placed))
    for tensor in shards.pending():
        if not tensor.is_meta:
            shards.keep(tensor, tensor.detach())
    if shards.pending():
        initialise(model, shards)
    for module in model.modules():
        Notes.discard(module)
    finished = {old: shards.finished(old) for old in shards.names}
    shards.install(finished)
    References(model.modules(), finished).replace(finished.items())
    dispatch.serve(model.parameters())
    optimizers.note_replaced(named)
    model.register_load_state_dict_pre_hook(_shard_whole_values)


def _shard_whole_values(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Shards whole tensors, so that `load_state_dict` takes what `full_state_dict` gives."""
    for name, x in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        value: Any = state.get(name)
        is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
        if is_whole and isinstance(x, DTensor) and value.shape == x.shape:
            shard = distribute(value.to(x.device), from_dtensor(x).sharding)
            state[name] = shard.to_dtensor(x.device_mesh)


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    sharded = (x for x in state.values() if isinstance(x, DTensor) and not wholes.is_staged(x))
    for mesh in dict.fromkeys(from_dtensor(x).mesh for x in sharded):
        call = Fingerprint.named("full_state_dict, which every rank must call")
        Communicator.instance().check_desync(mesh.sorted_ranks, call, is_new=True)
    return gathered(state, keep=True)


def gathered(state: Mapping[str, Any], keep: bool) -> dict[str, Any]:
    """Gathers one tensor at a time, and returns copies on the CPU if this rank is to `keep` them.

    Tied weights, which are the same memory, stay one tensor.
    """
    found: dict[Any, Tensor | None] = {}

    def whole(x: Tensor) -> Tensor | None:
        local = _torch.local_tensor(x) if isinstance(x, DTensor) else x
        key = local.untyped_storage(), local.storage_offset(), local.stride(), x.shape, x.dtype
        if key not in found:
            full = full_tensor(from_dtensor(x)) if isinstance(x, DTensor) else x
            found[key] = full.detach().to("cpu", copy=True) if keep else None
        return found[key]

    result = {name: whole(x) if isinstance(x, Tensor) else x for name, x in state.items()}
    return result if keep else {}
