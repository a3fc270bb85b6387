"""The SPMD program as text, and how the hardware's links decide its collectives."""

from dataclasses import replace
from fractions import Fraction
from textwrap import dedent

import pytest
import torch

import distfuse as df
from distfuse.cost_model import Time
from distfuse.hardware import H100_CLUSTER
from distfuse.ir.dtypes import DType
from distfuse.ir.guards import Guards
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.placement import Partial, Replicate, Shard
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.mesh_assignment import meshes_of
from distfuse.mesh.partition import partition, spmd_program
from distfuse.mesh.partition_types import MeshCoordinates
from distfuse.mesh.reshard import reshard_cost, reshard_plan
from tests.mesh.support import check_shards, on_meta, shard
from tests.support import work

TP = df.DeviceMesh(range(2), ["tp"])
ROWS, COLUMNS = TP.sharding("tp", None), TP.sharding(None, "tp")


def graph_of(function, *tensors):
    """Each tensor is a shape and a sharding."""
    with df.FusionDefinition() as fd:
        handles = [fd.define_tensor(shape, sharding=sharding) for shape, sharding in tensors]
        for output in function(fd.ops, *handles):
            fd.add_output(output)
    return fd._built().fusion.definition.abstract_graph


def assert_prints_as(graph, text):
    assert str(spmd_program(graph, meshes_of(graph), H100_CLUSTER)) == dedent(text).strip()


def test_a_partial_sum_that_is_wanted_in_shards_is_reduce_scattered():
    """This is the worked example of `propagate.py`."""
    graph = graph_of(
        lambda ops, x, w: [ops.reshard(ops.tanh(ops.linear(x, w)), ROWS)],
        ([4, 16], COLUMNS),
        ([8, 16], COLUMNS),
    )
    assert_prints_as(
        graph,
        """
        %0: f32[4, 16] {tp: Shard(1)} = argument 0
        %1: f32[8, 16] {tp: Shard(1)} = argument 1
        %2: f32[4, 8] {tp: Partial(sum)} = Linear(%0, %1)
        %3: f32[4, 8] {tp: Shard(0)} = ReduceScatter[tp, sum](%2)
        %4: f32[4, 8] {tp: Shard(0)} = tanh(%3)
        %5: f32[4, 8] {tp: Shard(0)} = Reshard(%4)
        return %5
        """,
    )
    local = partition(graph, MeshCoordinates((TP,), {TP: (0,)}), H100_CLUSTER).graph
    assert [x.shape for x in (*local.inputs, *local.outputs)] == [(4, 8), (8, 8), (2, 8)]


def test_buckets_and_loops_print_their_steps_indented():
    def function(ops, x, y):
        gathered = ops.reshard(ops.in_chunks(x, 0, 2), TP.sharding(None, None))
        return [gathered, ops.sum(x, [0]), ops.sum(y, [0])]

    assert_prints_as(
        graph_of(function, *[([8, 4], ROWS)] * 2),
        """
        %0: f32[8, 4] {tp: Shard(0)} = argument 0
        %1: f32[8, 4] {tp: Shard(0)} = argument 1
        %2: f32[8, 4] {tp: Shard(0)} = InChunks[0, 2](%0)
        for chunk in range(2):
          %3: f32[8, 4] {tp: Replicate} = AllGather[tp](%2)
          %4: f32[8, 4] {tp: Replicate} = Reshard(%3)
        %5: f32[4] {tp: Partial(sum)} = Reduce[sum, (0,)](%0)
        %6: f32[4] {tp: Partial(sum)} = Reduce[sum, (0,)](%1)
        bucket:
          %7: f32[4] {tp: Replicate} = AllReduce[tp, sum](%5)
          %8: f32[4] {tp: Replicate} = AllReduce[tp, sum](%6)
        return %4, %7, %8
        """,
    )


def test_values_name_their_mesh_if_there_are_several():
    first, second = (df.DeviceMesh([k], ["pp"]).sharding(None) for k in range(2))
    graph = graph_of(lambda ops, x, y: [ops.reshard(x, second) + y], ([4], first), ([4], None))
    assert_prints_as(
        graph,
        """
        %0: f32[4] {pp: Replicate} on mesh(pp=1 on ranks [0]) = argument 0
        %1: f32[4] {pp: Replicate} on mesh(pp=1 on ranks [1]) = SendRecv(%0)
        %2: f32[4] {pp: Replicate} on mesh(pp=1 on ranks [1]) = argument 1
        %3: f32[4] {pp: Replicate} on mesh(pp=1 on ranks [1]) = add(%1, %2)
        return %3
        """,
    )


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [([[0, 1], [2, 3]], ["AllGather", "AllToAll"]), ([[0, 1], [8, 9]], ["AllGather", "AllReduce"])],
)
def test_a_slow_link_changes_the_choice(ranks, expected):
    """Gathering x moves the fewest bytes in all, but gathering w moves the fewest along dp."""
    mesh = df.DeviceMesh(ranks, ["dp", "tp"])
    tensors = ((128, 64), ("dp", "tp")), ((64, 64), (None, "dp"))
    fd, inputs = on_meta(lambda ops, x, w: [ops.matmul(x, w)], mesh, *tensors)
    assert [kind for kind in work(fd, inputs) if kind.startswith("All")] == expected

    x, w = torch.randn(128, 64), torch.randn(64, 64)

    def script():
        inputs = shard(x, mesh, "dp", "tp"), shard(w, mesh, None, "dp")
        if df.Communicator.instance().rank() in mesh.ranks:
            check_shards(lambda ops, x, w: ops.matmul(x, w), torch.matmul, *inputs)

    df.simulate(script, ranks=max(mesh.ranks) + 1)


def test_a_reshard_shrinks_the_tensor_first_and_pays_for_each_link():
    """This is the worked example of `reshard.py`, with dp between two nodes."""
    mesh = df.DeviceMesh(torch.arange(8).view(2, 4), ["dp", "tp"])
    tensor = TensorType(DType.f32, (1000, 2000))
    source, target = (Shard(0), Partial(SUM)), (Replicate(), Shard(1))
    plan = reshard_plan(mesh, tensor.shape, source, target)
    assert [x.collective(mesh).__name__ for x in plan] == ["ReduceScatter", "AllGather"]
    cost = reshard_cost(replace(H100_CLUSTER, ranks_per_node=4), mesh, tensor, source, target)
    assert cost.transfer.microseconds(int) == pytest.approx(3e6 / 360e3 + 1e6 / 45e3)
    assert cost.latency == 10 + 25


def test_latency_decides_between_equal_transfers_without_a_guard():
    guards, mesh = Guards(), df.DeviceMesh(range(7))
    tensor = TensorType(DType.f32, (7, guards.size(100, low=2).expr))
    partial, sharded, whole = (Partial(SUM),), (Shard(0),), (Replicate(),)
    all_reduce, reduce_scatter, all_gather = (
        reshard_cost(H100_CLUSTER, mesh, tensor, *ends)
        for ends in [(partial, whole), (partial, sharded), (sharded, whole)]
    )
    assert reduce_scatter < all_reduce < reduce_scatter + all_gather
    assert not reduce_scatter + all_gather < all_reduce
    assert not guards.conditions


def test_a_comparison_of_times_that_depends_on_a_size_leaves_a_guard():
    guards = Guards()
    assert Time(guards.size(31).expr) * Fraction(1, 3) > Time(10)
    assert [*map(str, guards.conditions)] == ["s0 - 31 >= 0"]
