"""The test that a group's peer memory must pass on the user's machine, before any plan uses it.

One program with every kind of collective is planned twice, for NCCL and for peer memory. The second
runs several rounds without a pause, on new data each time, and its results must equal the first's.
"""

from __future__ import annotations

import time

import torch

from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Graph
from distfuse.ir.ops.collectives import AllGather, AllReduce, AllToAll, ReduceScatter
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.placement import Mesh
from distfuse.ir.shapes import Layout
from distfuse.ir.tensor_type import TensorType
from distfuse.planner.passes.peer_collectives import NO_PEER_MEMORY, PeerMemory
from distfuse.planner.planner import plan
from distfuse.runtime.backends.choice import backend_for, gpu_for
from distfuse.runtime.comm.groups import Group
from distfuse.runtime.executor.host_function import compile_host_function

_ROUNDS = 6
_BYTES = 2 << 20  # that a rank receives at most: many stores are in flight when a flag is set
_LIMIT_SECONDS = 10.0


def passes_self_test(mesh: Mesh, axis: int, group: Group, device: torch.device) -> bool:
    """All members must call it, and all get the same answer."""
    arena, ranks = group.arena, mesh.shape[axis]
    assert arena
    vectors = min(_BYTES, arena.half_bytes) // (16 * ranks**2) - 1  # The last block is not full.
    kind = TensorType(DType.i32, (ranks, columns := 4 * vectors))
    graph = _collectives(mesh, axis, kind)
    memory = PeerMemory(frozenset([(mesh, axis)]), arena.half_bytes)
    by_library, by_kernels = (
        compile_host_function(
            plan(graph, gpu_for(device), peer_memory=x), (), backend_for(device), device
        )
        for x in (NO_PEER_MEMORY, memory)
    )
    generator = torch.Generator().manual_seed(group.position)
    shape = (_ROUNDS, ranks, columns)
    data = torch.randint(1 << 20, shape, generator=generator, dtype=torch.int32, device="cpu")
    inputs = data.to(device).unbind()
    expected = [by_library(x, group) for x in inputs]
    _all_agree(group, device, True)  # so that no kernel waits for a rank that is still compiling
    results = [by_kernels(x, group) for x in inputs]
    if not (is_in_time := _ends_in_time(device)):
        arena.abort()
    pairs = (pair for both in zip(results, expected) for pair in zip(*both))
    return _all_agree(group, device, is_in_time and all(torch.equal(*pair) for pair in pairs))


def _collectives(mesh: Mesh, axis: int, kind: TensorType) -> Graph:
    """Has an odd number of exchanges, so that each takes the arena's halves in turn."""
    b = Builder()
    x = b.input(Input(0, kind, Layout.dense(kind.shape)))
    total = b.add(AllReduce(mesh, axis, SUM), x)
    swapped = b.add(AllToAll(mesh, axis), x)
    part = b.add(ReduceScatter(mesh, axis, SUM), swapped)
    gathered = b.add(AllGather(mesh, axis), part)
    pulled = b.add(AllGather(mesh, axis, with_matmul=True), total)  # by loads, and not by stores
    return b.finish([total, swapped, gathered, pulled])


def _ends_in_time(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    stream, deadline = torch.cuda.current_stream(device), time.monotonic() + _LIMIT_SECONDS
    while not stream.query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def _all_agree(group: Group, device: torch.device, is_true: bool) -> bool:
    vote = torch.tensor([int(is_true)], device=device)
    group.all_reduce(vote, "min", "the self-test of peer memory").wait()
    return bool(vote.item())
