"""Meshes and streams on the handles of `distfuse.direct`, on simulated ranks."""

import pytest
import torch
from torch.testing import assert_close

import distfuse as df
from distfuse.direct import (
    CommunicatorBackend,
    FusionDefinition,
    ParallelType,
    execute_with_dtensors,
)
from distfuse.direct.multidevice import (
    Communicator,
    DeviceMesh,
    MultiDeviceExecutor,
    MultiDeviceExecutorParams,
    shard_tensor,
)
from distfuse.ir.errors import ScheduleError
from distfuse.planner.host_ir import LibraryCall, Symmetric

X, Y, STREAM = ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.stream


def place(tensor, mesh, **axes):
    """Keywords such as `mesh_x=1` name the axis that each cuts."""
    tensor.set_device_mesh(mesh)
    for name, axis in sorted(axes.items(), key=lambda entry: -entry[1]):
        kind = ParallelType[name]
        tensor.outer_split(axis, mesh.shape[-1 if kind is X else -2]).axis(axis).parallelize(kind)
    return tensor


def on_ranks(count, fd, *wholes, method="execute"):
    def run():
        return getattr(fd, method)([*map(shard_tensor, wholes, fd.fusion.inputs())])

    return df.simulate(run, ranks=count)


def test_a_sequence_parallel_mlp_on_a_grid():
    mesh = DeviceMesh([[0, 1], [2, 3]])
    with FusionDefinition() as fd:
        x = place(fd.define_tensor([-1, -1, 4]), mesh, mesh_y=0, mesh_x=1)
        up = place(fd.define_tensor([8, 4]), mesh, mesh_x=0)
        down = place(fd.define_tensor([4, 8]), mesh, mesh_x=1)
        fd.add_output(hidden := fd.ops.linear(x, up))
        fd.add_output(branch := fd.ops.linear(fd.ops.tanh(hidden), down))
        fd.add_output(fd.ops.add(branch, x))
    x, up, down = torch.randn(2, 6, 4), torch.randn(8, 4), torch.randn(4, 8)
    hidden = x @ up.T
    branch = hidden.tanh() @ down.T
    for rank, outputs in enumerate(on_ranks(4, fd, x, up, down, method="validate")):
        wholes = zip((hidden, branch, branch + x), (2, 1, 1))
        assert_close(outputs, [y.chunk(2)[rank // 2].chunk(2, d)[rank % 2] for y, d in wholes])
    found = [[s.axis_sharded_on(k) for k in (Y, X)] for s in fd.fec.get_output_shardings()]
    assert found == [[0, 2], [0, 1], [0, 1]]


def test_a_sharding_passes_through_reshapes_and_into_strides():
    with FusionDefinition() as fd:
        x = place(fd.define_tensor([-1, -1, 8]), mesh := DeviceMesh(range(2)), mesh_x=2)
        fd.add_output(fd.ops.reshape(fd.ops.reshape(x, [-1, 8]), [-1, 4, 2]))
        fd.add_output(moved := place(fd.ops.set(x), mesh, mesh_x=0))
        moved.set_allocation_domain([moved.axis(k) for k in (0, 3, 1, 2)], True)
    x = torch.randn(4, 3, 8)
    for rank, (heads, moved) in enumerate(on_ranks(2, fd, x)):
        assert_close([heads, moved], [x.view(12, 4, 2).chunk(2, 1)[rank], x.chunk(2)[rank]])
        assert moved.stride() == (3, 1, 6)


def test_inferred_cuts_of_one_axis_nest_in_the_meshs_order():
    mesh = DeviceMesh([[0, 1], [2, 3]])
    with FusionDefinition() as fd:
        x, y = (place(fd.define_tensor([8]), mesh, **{name: 0}) for name in ("mesh_x", "mesh_y"))
        fd.add_output(fd.ops.add(x, y))
        fd.add_output(fd.ops.add(y, x))
    x, y = torch.randn(2, 8)
    for rank, outputs in enumerate(on_ranks(4, fd, x, y)):
        assert_close(outputs, [(x + y).chunk(2)[rank % 2], (x + y).chunk(4)[rank]])
    found = [[s.axis_sharded_on(k) for k in (Y, X)] for s in fd.fec.get_output_shardings()]
    assert found == [[-1, 0], [0, 0]]


def test_streams_make_a_chunk_loop():
    mesh = DeviceMesh(range(2))
    with FusionDefinition() as fd:
        x, w = (place(fd.define_tensor([-1, 8]), mesh, mesh_x=1) for _ in range(2))
        fd.add_output(y := fd.ops.linear(x, w))
        y.outer_split(0, 3).axis(0).parallelize(STREAM)
    x, w = torch.randn(6, 8), torch.randn(5, 8)
    assert_close(on_ranks(2, fd, x, w), [[x @ w.T]] * 2)
    program = fd.fec.entry.fusion.last_program
    assert len([*program.executed()]) > len([*program.written()])


def test_streams_need_no_mesh():
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.matmul(fd.ops.tanh(fd.ops.matmul(x, w)), w))
        x.outer_split(0, 3).axis(0).parallelize(STREAM)
    for rows, chunks in [(6, 3), (5, 1)]:
        x, w = (torch.randn(n, 4) for n in (rows, 4))
        assert_close(fd.execute([x, w])[0], (x @ w).tanh() @ w)
        steps = fd.fec.entry.fusion.last_program.executed()
        assert sum(isinstance(step, LibraryCall) for step, _ in steps) == 2 * chunks


@pytest.mark.parametrize(
    ("backend", "setting", "has_peers"),
    [("cuda", "", True), ("cuda", "0", False), ("nccl", "1", False)],
)
def test_the_backend_chooses_peer_memory(backend, setting, has_peers, monkeypatch):
    monkeypatch.setenv("DISTFUSE_PEER", setting)
    with FusionDefinition() as fd:
        x = place(fd.define_tensor([4, 8]), DeviceMesh(range(2)), mesh_x=1)
        fd.add_output(y := fd.ops.sum(x, [1]))
        y.outer_split(0, 2).axis(0).parallelize(STREAM)
    params = MultiDeviceExecutorParams(CommunicatorBackend[backend])
    executor, whole = MultiDeviceExecutor(fd.fusion, params), torch.randn(4, 8)
    outputs = df.simulate(lambda: executor.run([shard_tensor(whole, x)]), ranks=2)
    assert_close(outputs, [[whole.sum(1)]] * 2)
    steps = executor._executor.entry.fusion.last_program.written()
    assert any(isinstance(step, Symmetric) for step in steps) == has_peers


def test_only_an_inputs_own_calls_shard_it():
    with FusionDefinition() as fd:
        x, row = fd.define_tensor([4, 3]), fd.define_tensor([1, 3])
        fd.add_output(y := fd.ops.add(x, row))
        for tensor in (x, row, y):
            tensor.set_device_mesh(DeviceMesh(range(2)))
        row.axis(0).parallelize(X)  # A broadcast stays replicated.
        y.axis(0).parallelize(X)
        fd.sched.parallelize_like(y)
    x, row = torch.randn(4, 3), torch.randn(1, 3)
    outputs = df.simulate(lambda: fd.execute([x, row]), ranks=2)
    assert_close(outputs, [[part] for part in (x + row).chunk(2)])


def test_cyclic_shards_are_cut_but_not_run():
    with FusionDefinition() as fd:
        fd.add_output(x := fd.define_tensor([-1]))
        x.set_device_mesh(DeviceMesh(range(2)))
        x.inner_split(0, 2).axis(1).parallelize(X)
    shards = df.simulate(lambda: shard_tensor(torch.arange(6), x).tolist(), ranks=2)
    assert shards == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(ScheduleError, match="contiguous blocks"):
        fd.execute([torch.ones(3)])


@pytest.mark.parametrize(
    ("size", "parts", "kind", "message"),
    [(6, 3, X, "split in 3"), (5, 2, X, "evenly"), (6, 2, Y, "too few axes")],
)
def test_a_sharding_that_does_not_fit_is_refused(size, parts, kind, message):
    with FusionDefinition() as fd:
        fd.add_output(x := fd.define_tensor([size]))
        x.set_device_mesh(DeviceMesh(range(2)))
        x.outer_split(0, parts).axis(0).parallelize(kind)
    with pytest.raises(ScheduleError, match=message):
        fd.execute([torch.ones(3)])


@pytest.mark.mpi
def test_dtensors_keep_their_mesh():
    from torch.distributed.tensor import DTensor, Replicate, Shard

    ranks, rank = Communicator.instance().size(), Communicator.instance().rank()
    device = Communicator.instance().device
    torch_mesh = df.DeviceMesh(range(ranks), names=["tp"]).to_torch()
    with FusionDefinition() as fd:
        x = place(fd.define_tensor([-1, -1]), DeviceMesh(torch_mesh.mesh), mesh_x=0)
        for axis in range(2):
            fd.add_output(fd.ops.sum(x, [axis]))
    x = torch.randn(2 * ranks, 3).to(device)
    shard = DTensor.from_local(x.chunk(ranks)[rank], torch_mesh, [Shard(0)])
    outputs = execute_with_dtensors(fd, [shard])
    assert [y.placements for y in outputs] == [(Replicate(),), (Shard(0),)]
    assert all(y.device_mesh is torch_mesh for y in outputs)
    assert_close([y.to_local() for y in outputs], [x.sum(0), x.sum(1).chunk(ranks)[rank]])
