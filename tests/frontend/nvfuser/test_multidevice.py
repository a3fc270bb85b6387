"""`multidevice_schedule`, on simulated ranks."""

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from distfuse import DeviceMesh, FusionDefinition
from tests.support import as_list, assert_matches, work

MESH_X = df.ParallelType.mesh_x
PAIR = DeviceMesh([0, 1])


class Annotated(FusionDefinition):
    """`function` takes `ops` and the inputs. `hook` takes `sched`, the inputs and the results."""

    def __init__(self, function, shapes, hook):
        super().__init__()
        self.function, self.shapes, self.hook = function, shapes, hook

    def definition(self):
        inputs = [self.define_tensor(shape) for shape in self.shapes]
        results = as_list(self.function(self.ops, *inputs))
        for result in results:
            self.add_output(result)
        self.tensors = [*inputs, *results]

    def multidevice_schedule(self):
        self.hook(self.sched, *self.tensors)


def place(sched, tensor, mesh, axis=None, split=False):
    sched._set_device_mesh(tensor, mesh)
    if split and axis is not None:
        sched.split(tensor, axis, mesh.size, False)
        sched.set_allocation_as_loop(tensor)
    if axis is not None:
        sched.parallelize(tensor, axis, MESH_X)


def shard(whole, mesh, axis):
    rank = df.Communicator.instance().rank()
    return whole if axis is None else mesh.shard_tensor(whole, axis, rank)


def assert_holds(output, whole, mesh, axis):
    """Checks this rank's shard against `torch.chunk`, so that no code of ours is the reference."""
    rank = df.Communicator.instance().rank()
    assert (output.mesh, output.shape) == (mesh, whole.shape)
    assert output.axis_sharded_on(MESH_X) == (-1 if axis is None else axis)
    if rank not in mesh.ranks:
        assert output.local.numel() == 0
    elif axis is None:
        assert_matches([output.local], whole)
    else:
        assert_matches([output.local], whole.chunk(mesh.size, axis)[mesh.ranks.index(rank)])


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("reduces", [False, True], ids=["set", "sum"])
@pytest.mark.parametrize(
    ("source", "before", "target", "after"),
    [
        ([0, 1], None, [0, 1], 1),
        ([1, 0], 0, [1, 0], None),
        ([0, 1], 0, [0, 1], 1),
        ([2], None, [0, 1], 1),
        ([0, 1], 0, [2, 3], None),
        ([0, 1], 0, [1], None),
        ([3], None, [2, 0, 3], None),
        ([0, 1], 1, [3, 2], 1),
        ([0, 1], 1, [1, 0], 1),
    ],
)
def test_every_kind_of_communication(source, before, target, after, reduces, split):
    source, target = DeviceMesh(source), DeviceMesh(target)
    x = torch.randn(6, 6) if split else torch.randn(2, 2)
    expected = x.double().sum(0) if reduces else x.double()

    def hook(sched, given, result):
        place(sched, given, source, before, split)
        place(sched, result, target, after, split)  # a sum's loops still have the reduced axis

    def script():
        fd = Annotated(lambda ops, x: ops.sum(x, [0]) if reduces else ops.set(x), [[-1, -1]], hook)
        (output,) = fd.execute([shard(x, source, before)])
        assert_holds(output, expected, target, after and after - reduces)

    df.simulate(script, 4)


def attend(ops, x):
    heads = ops.reshape(x, [2, 1, 1, 4, 6])
    return ops.sdpfa_fwd(heads, heads, heads)[0]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("function", "reference", "axis"),
    [
        (lambda ops, x: ops.permute(x, [1, 2, 0]), lambda x: x.permute(1, 2, 0), 2),
        (lambda ops, x: ops.sum(x, [1]), lambda x: x.sum(1), 0),
        (lambda ops, x: ops.max(x, [0, 2], True), lambda x: x.amax((0, 2), keepdim=True), None),
        (lambda ops, x: ops.broadcast(x, [True, False, False, False]), lambda x: x[None], 1),
        (lambda ops, x: ops.sum(x, [0]) + x, lambda x: x.sum(0) + x, 0),
        (lambda ops, x: ops.reshape(x, [2, 24]), lambda x: x.view(2, 24), 0),
        (lambda ops, x: ops.slice(x, [0, 1, 0], [2, 3, 6]), lambda x: x[:, 1:3], 0),
        (lambda ops, x: ops.var(x, [2], 1), lambda x: x.var(2), 0),
        (lambda ops, x: ops.cumsum(x, 0), lambda x: x.cumsum(0), None),
        (
            lambda ops, x: ops.linear(ops.sum(x, [0]), x),
            lambda x: x.sum(0) @ x.mT,
            0,
        ),
        (
            attend,
            lambda x: F.scaled_dot_product_attention(x, x, x).view(2, 1, 1, 4, 6),
            0,
        ),
    ],
)
def test_an_output_follows_its_most_sharded_operand(function, reference, axis, static):
    x = torch.randn(2, 4, 6)

    def script():
        shape = x.shape if static else [-1] * 3
        fd = Annotated(function, [list(shape)], lambda sched, x, _: place(sched, x, PAIR, 0))
        assert_holds(*fd.execute([shard(x, PAIR, 0)]), reference(x.double()), PAIR, axis)

    df.simulate(script, 2)


def test_the_first_of_equally_sharded_operands_leads_and_others_get_its_mesh():
    x, y, z = torch.randn(3, 2, 2)

    def hook(sched, x, y, *_):
        place(sched, x, PAIR, 0)
        place(sched, y, PAIR, 1)

    def script():
        fd = Annotated(lambda ops, x, y, z: [x - y, y - x, z * y, z], [[2, 2]] * 3, hook)
        outputs = fd.execute([shard(x, PAIR, 0), shard(y, PAIR, 1), z])
        for output, whole, axis in zip(outputs, [x - y, y - x, z * y, z], [0, 1, 1, None]):
            assert_holds(output, whole.double(), PAIR, axis)

    df.simulate(script, 2)


def test_operands_are_brought_to_the_mesh_of_their_result():
    x, y = torch.randn(2, 2, 3)
    other = DeviceMesh([3, 2])

    def hook(sched, x, y, *_):
        place(sched, x, PAIR)
        place(sched, y, other, 0)

    def script():
        fd = Annotated(lambda ops, x, y: [-x, -x * y], [[2, 3]] * 2, hook)
        first, second = fd.execute([x, shard(y, other, 0)])
        assert_holds(first, -x.double(), PAIR, None)
        assert_holds(second, -x.double() * y, other, 0)

    df.simulate(script, 4)


def test_a_split_shards_neither_consumers_nor_storage_of_itself():
    x, y = torch.randn(2, 6)

    def hook(sched, x, y, _, result):
        place(sched, x, PAIR, 0, split=True)
        for tensor in (y, result):
            sched._set_device_mesh(tensor, PAIR)
            sched.split(tensor, 0, 2, False)
            sched.parallelize(tensor, 0, MESH_X)

    def script():
        fd = Annotated(lambda ops, x, y: [-x, x * y], [[6]] * 2, hook)
        for output, whole in zip(fd.execute([shard(x, PAIR, 0), y]), [-x, x * y]):
            assert_holds(output, whole.double(), PAIR, None)

    df.simulate(script, 2)


def test_rfactor_of_a_linear_counts_the_bias_once():
    x, w, bias = torch.randn(3, 64), torch.randn(5, 64), torch.randn(5)

    def hook(sched, x, w, _, result):
        for tensor in (x, w):
            place(sched, tensor, PAIR, 1, split=True)
        sched.split(result, -1, 2, False)
        partial = sched.rfactor(result, dims=[-1])
        assert [t.ndim for t in sched.tensors()] == [3, 3, 1, 3, 4]
        assert sched.is_reduction(partial)
        place(sched, partial, PAIR, -2)

    def script():
        fd = Annotated(lambda ops, *args: ops.linear(*args), [[3, 64], [5, 64], [5]], hook)
        inputs = [shard(x, PAIR, 1), shard(w, PAIR, 1), bias]
        assert_holds(
            *fd.execute(inputs), F.linear(x.double(), w.double(), bias.double()), PAIR, None
        )
        assert [kind for kind in work(fd, inputs) if "All" in kind] == ["AllReduce"]

    df.simulate(script, 2)


def test_an_outputs_layout_follows_its_loop_order():
    x = torch.randn(3, 4, 5)

    def hook(sched, x, result):
        place(sched, x, PAIR)
        place(sched, result, PAIR, 1, split=True)
        sched.reorder(result, {0: -1})
        sched.set_allocation_as_loop(result)

    def script():
        (output,) = Annotated(lambda ops, x: -x, [[3, 4, 5]], hook).execute([x])
        assert_holds(output, -x.double(), PAIR, 1)
        assert output.local.permute(1, 2, 0).is_contiguous()

    df.simulate(script, 2)


def test_a_shard_of_extent_one_is_no_broadcast():
    x = torch.randn(2, 3)

    def script():
        with FusionDefinition() as fd:
            given = fd.from_pytorch(local := shard(x, PAIR, 0))
            fd.add_output(fd.ops.sum(given, [0]))
        fd.multidevice_schedule = lambda: place(fd.sched, given, PAIR, 0)
        assert_holds(*fd.execute([local]), x.double().sum(0), PAIR, None)

    df.simulate(script, 2)


def test_an_input_is_updated_through_an_annotated_tensor():
    x = torch.randn(2, 3)

    def script():
        with FusionDefinition() as fd:
            given = fd.define_tensor([2, 3])
            fd.add_output(doubled := given * 2, given)
        fd.multidevice_schedule = lambda: (
            place(fd.sched, given, PAIR, 0),
            place(fd.sched, doubled, PAIR),
        )
        assert fd.execute([local := shard(x, PAIR, 0).clone()]) == []
        assert torch.equal(local, 2 * shard(x, PAIR, 0))

    df.simulate(script, 2)


def test_equal_definitions_keep_their_own_shardings(empty_cache, tmp_path):
    x = torch.randn(2, 2)

    def negation(axis):
        return Annotated(lambda ops, x: -x, [[-1, -1]], lambda s, x, _: place(s, x, PAIR, axis))

    def script():
        for axis in (0, 1, None, 0):
            fd, local = negation(axis), shard(x, PAIR, axis)
            assert_holds(*fd.execute([local], save_repro_inputs=True), -x.double(), PAIR, axis)
            assert "sharding" not in repr(fd)
            assert "neg" in fd.last_cuda_code()
            assert fd.last_repro_script() == fd.repro_script_for([local])
            exec(fd.last_repro_script(), scope := {})
            assert scope["outputs"][0].axis_sharded_on(MESH_X) == (-1 if axis is None else axis)
            fd.validate([local], [-x])
        assert torch.equal(*FusionDefinition(fd.id()).execute([x]), -x)

    df.simulate(script, 2)
    cache = df.FusionCache.get()
    assert cache.num_fusions() == 4
    cache.serialize(tmp_path / "saved")
    cache.reset()
    cache.deserialize(tmp_path / "saved")
    df.simulate(script, 2)
    assert cache.num_fusions() == 4


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([("parallelize", 0, MESH_X), ("parallelize", 1, MESH_X)], "only one axis"),
        ([("split", 0, 2), ("parallelize", 1, MESH_X)], "inner part"),
        ([("merge", 0), ("parallelize", 0, MESH_X)], "merged axis"),
        (
            [("split", 0, 4, False), ("parallelize", 0, MESH_X)],
            "split in 4, but its mesh has size 2",
        ),
        ([("parallelize", 1, MESH_X)], "cannot share 3 elements"),
        ([("parallelize", 0, MESH_X), ("split", 0, 2)], "cannot change"),
        (
            [("parallelize", 3, MESH_X)],
            r"sum at test_multidevice.py:\d+\) \[4, 3, r6\] has no loop",
        ),
        ([("parallelize", 0, df.ParallelType.block_x)], "mesh_x or serial"),
        ([("split", 0, 0)], "positive"),
        ([("merge", 1)], "only one is reduced"),
        ([("reorder", {0: 1, 2: 1})], "twice"),
        ([("rfactor", [2])], "some, not all"),
        ([("split", 0, 2), ("reorder", {1: 2}), ("set_allocation_as_loop",)], "no strides"),
        ([("_set_device_mesh", DeviceMesh([[0, 1]]))], "a mesh of one axis"),
        ([("inline_at",)], "not available"),
    ],
)
def test_illegal_annotations_are_refused(calls, message):
    def hook(sched, x, result):
        place(sched, x, PAIR)
        for name, *arguments in calls:
            getattr(sched, name)(result, *arguments)

    fd = Annotated(lambda ops, x: ops.sum(x, [2]), [[4, 3, 6]], hook)
    with pytest.raises(df.DistfuseError, match=message):
        fd.explain([torch.empty(4, 3, 6, device="meta")])


@pytest.mark.parametrize(
    ("function", "hook", "message"),
    [
        (lambda ops, x, y: [x, -y], lambda s, x, *_: place(s, x, PAIR), "T2 .* has no mesh"),
        (lambda ops, x, y: x, lambda s, x, *_: s.parallelize(x, 0, MESH_X), "but has no mesh"),
        (
            lambda ops, x, y: ops.reshard(x, PAIR.sharding("x")),
            lambda s, x, *_: place(s, x, PAIR),
            "names a sharding",
        ),
    ],
)
def test_meshes_are_for_all_tensors_or_none(function, hook, message):
    with pytest.raises(df.DistfuseError, match=message):
        Annotated(function, [[2]] * 2, hook).execute([torch.ones(2)] * 2)


def test_shard_tensor_goes_by_position_in_the_mesh():
    mesh, x = DeviceMesh([2, 0]), torch.arange(8).view(2, 4)
    blocks = [mesh.shard_tensor(x, -1, rank) for rank in range(3)]
    assert [block[0].tolist() for block in blocks] == [[2, 3], [0, 1], [0, 1]]
    assert all(block.is_contiguous() for block in blocks)
    with pytest.raises(df.DistfuseError, match="cuts evenly"):
        mesh.shard_tensor(torch.ones(3), 0, 0)
