"""The body of `parallelize`, which converts a module in place.

It resolves the user's patterns to shardings (layout.py), replaces the parameters by DTensors
(parameters.py), and installs the `Runner` that takes over `forward` (runner.py).
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn

from distfuse.ir.errors import DistfuseError, ShardingError
from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel import parameters, recomputation
from distfuse.pytorch.parallel.activations import ReshardingHook
from distfuse.pytorch.parallel.eager import dispatch
from distfuse.pytorch.parallel.entries import ParallelForward
from distfuse.pytorch.parallel.layout import Layout, check_dtypes, check_microbatches, resolve
from distfuse.pytorch.parallel.pipeline.place import Place
from distfuse.pytorch.parallel.pipeline.runner import MESH_INDEX, PipelineRunner
from distfuse.pytorch.parallel.pipeline.stages import moved
from distfuse.pytorch.parallel.replicas import set_order
from distfuse.pytorch.parallel.runner import Annotations
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint, name_ranks
from distfuse.runtime.tensor.device_mesh import DeviceMesh, own_coordinates

_CONVERTING: set[int] = set()  # the models' ids


def convert(
    model: nn.Module,
    shardings: Mapping[str, Sharding],
    inputs: Mapping[str, Sharding],
    activations: Mapping[str, Sharding],
    fully_shard: str | None,
    param_dtype: torch.dtype | None,
    reduce_dtype: torch.dtype | None,
    cuda_graphs: bool,
    read: parameters.Reader | None = None,
    recompute: Collection[str] = (),
    stages: Mapping[str, DeviceMesh] | None = None,
    microbatches: int = 1,
) -> None:
    if not isinstance(model, nn.Module) or isinstance(model.forward, ParallelForward):
        raise TypeError("parallelize takes an nn.Module that has not been parallelised yet.")
    check_dtypes(param_dtype=param_dtype, reduce_dtype=reduce_dtype)
    check_microbatches(microbatches)
    layout = resolve(model, shardings, inputs, activations, fully_shard, stages)
    mesh, in_use, stored = layout.mesh, layout.in_use, layout.stored
    meshes = _stage_meshes(layout)
    own = Place.of(mesh, meshes).own if meshes else mesh
    own_coordinates(mesh)
    call = Fingerprint.of([("the call", "parallelize"), ("microbatches", str(microbatches))])
    with _alone_with(model):
        Communicator.instance().check_desync(mesh.sorted_ranks, call, is_new=False)
        recomputed = recomputation.matched(model, recompute)
        parameters.shard(model, stored, mesh, read)
        set_order.follow_first_rank(model, mesh)
    for name, sharding in layout.activations.items():
        model.get_submodule(name).register_forward_hook(ReshardingHook(name, moved(sharding, own)))
    for name in recomputed:
        recomputation.install(model.get_submodule(name))
    kept = frozenset(name for name, s in in_use.items() if s == stored[name])
    for name, index in layout.stages.of_modules.items() if layout.stages else ():
        vars(model.get_submodule(name))[MESH_INDEX] = index
    options = param_dtype, cuda_graphs, meshes, microbatches
    annotations = Annotations(mesh, layout.inputs, fully_shard, kept, *options)
    PipelineRunner(model, annotations, reduce_dtype).install()


@contextlib.contextmanager
def _alone_with(model: nn.Module) -> Iterator[None]:
    """Simulated ranks share a process, and another one runs whenever this one waits."""
    if id(model) in _CONVERTING:
        raise DistfuseError(
            "parallelize: two ranks were given the same model. Under `simulate`, each rank must "
            "make its own, as with copy.deepcopy."
        )
    _CONVERTING.add(id(model))
    try:
        yield
    finally:
        _CONVERTING.remove(id(model))


def _stage_meshes(layout: Layout) -> tuple[DeviceMesh, ...]:
    if layout.stages is None:
        return ()
    # An operator that reads several stages' parameters knows of them only that they fill the job.
    if layout.mesh.sorted_ranks != (*range(ranks := Communicator.instance().size()),):
        raise ShardingError(
            f"parallelize: the stages' meshes must have the job's {ranks} ranks between them, but "
            f"they have {name_ranks(layout.mesh.ranks)}."
        )
    dispatch.expect_stages()
    return layout.stages.meshes
