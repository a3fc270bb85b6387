"""Lowering rules for the functional collectives that DTensor leaves in a compiled graph.

Each becomes the IR's collective on a one-axis mesh of its process group, so that the planner
schedules it with the kernels. `parallelize` does not come through here: mesh/ derives its
collectives from shardings.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from distfuse import _torch
from distfuse.ir import compose
from distfuse.ir.graph import Value
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.collectives import AllGather, AllReduce, AllToAll, ReduceScatter
from distfuse.ir.ops.reduce import MAX, MIN, PROD, SUM
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.placement import Mesh
from distfuse.pytorch.lower.lowering import Lowering, lowers
from distfuse.runtime.tensor.torch_mesh import check_ranks

functional: Any = torch.ops._c10d_functional

_COMBINERS = {"sum": SUM, "avg": SUM, "product": PROD, "max": MAX, "min": MIN}


def _mesh(group: Any) -> Mesh:
    check_ranks()
    group = _torch.resolve_process_group(group) if isinstance(group, str) else group
    ranks = tuple(dist.get_process_group_ranks(group))
    return Mesh(ranks, (len(ranks),), (f"group {group.group_name}",))


def _in_parts(b: Lowering, x: Value, mesh: Mesh) -> Value:
    return b.add(Reshape((*mesh.shape, x.shape[0] // mesh.shape[0], *x.shape[1:])), x)


def _finished(b: Lowering, total: Value, reduction: str, mesh: Mesh) -> Value:
    return compose.apply(b, fn.DIV, total, len(mesh.ranks)) if reduction == "avg" else total


@lowers(functional.all_reduce.default)
def all_reduce(b: Lowering, x: Value, reduction: str, group: Any) -> Any:
    if reduction not in _COMBINERS:
        return NotImplemented
    mesh = _mesh(group)
    return _finished(b, b.add(AllReduce(mesh, 0, _COMBINERS[reduction]), x), reduction, mesh)


@lowers(functional.reduce_scatter_tensor.default)
def reduce_scatter(b: Lowering, x: Value, reduction: str, size: int, group: Any) -> Any:
    if reduction not in _COMBINERS:
        return NotImplemented
    mesh = _mesh(group)
    total = b.add(ReduceScatter(mesh, 0, _COMBINERS[reduction]), _in_parts(b, x, mesh))
    return _finished(b, total, reduction, mesh)


@lowers(functional.all_gather_into_tensor.default)
def all_gather(b: Lowering, x: Value, size: int, group: Any) -> Value:
    return b.add(Reshape(b.shape), b.add(AllGather(_mesh(group), 0), x))


@lowers(torch.ops._dtensor.shard_dim_alltoall.default)
def move_shards(b: Lowering, x: Value, gathered: int, sharded: int, group: Any) -> Any:
    mesh = _mesh(group)
    (ranks,), shape = mesh.shape, x.shape
    split = b.add(
        Reshape((*shape[:sharded], ranks, shape[sharded] // ranks, *shape[sharded + 1 :])), x
    )
    parts = b.add(AllToAll(mesh, 0), _moved(b, split, sharded, 0))
    return b.add(Reshape(b.shape), _moved(b, parts, 0, gathered))


def _moved(b: Lowering, x: Value, source: int, target: int) -> Value:
    dims = [d for d in range(x.ndim) if d != source]
    return b.add(Permute((*dims[:target], source, *dims[target:])), x)


@lowers(functional.wait_tensor.default)
def wait(b: Lowering, x: Value) -> Any:
    """Drops the wait for a collective of this graph, since the host program places its own.

    The wait for an argument stays, since its collective was started elsewhere.
    """
    return NotImplemented if b.node.all_input_nodes[0].op == "placeholder" else x
