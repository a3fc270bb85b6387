"""Outputs that go into the buffers of inputs."""

import pytest
import torch

import distfuse as df
from tests.support import assert_matches, define, widened, work


def updating(function, inputs):
    """`function` takes `fd`, and calls `add_output` itself."""
    with df.FusionDefinition() as fd:
        function(fd, *map(fd.from_pytorch, inputs))
    return fd


def test_an_elementwise_update_is_one_kernel_and_no_buffer(device):
    def step(fd, weight, momentum, gradient):
        moved = momentum * 0.9 + gradient
        fd.add_output(weight - moved * 0.1, weight)
        fd.add_output(moved, alias_input=momentum)

    inputs = [torch.randn(9, 40, device=device)[:, 3:] for _ in range(3)]
    weight, momentum, gradient = map(widened, inputs)
    fd = updating(step, inputs)
    assert fd.execute(inputs) == []
    assert_matches(
        inputs[:2], [weight - (momentum * 0.9 + gradient) * 0.1, momentum * 0.9 + gradient]
    )
    assert work(fd, inputs) == ["Launch"]


def test_an_update_is_returned_as_the_input_itself(device):
    def double(fd, x):
        fd.add_output(fd.ops.permute(x, [1, 0]))
        fd.add_output(y := x + x)
        fd.add_output(y, x)
        fd.add_output(x)

    x = torch.ones(2, 3, device=device)
    version = x._version
    old, new, same = updating(double, [x]).execute([x])
    assert (old.sum().item(), x.sum().item(), new.data_ptr()) == (6, 12, x.data_ptr())
    assert same is new
    assert x._version > version


def test_one_value_is_written_to_two_inputs_that_are_returned(device):
    def fill(fd, x, y):
        value = x + 10
        for target in (x, y):
            fd.add_output(value, target)
            fd.add_output(target)

    inputs = [torch.full([3], n, device=device) for n in (1, 2)]
    results = updating(fill, inputs).execute(inputs)
    assert [x.tolist() for x in (*results, *inputs)] == [[11] * 3] * 4


def test_an_equal_value_is_not_the_handle_that_was_written(device):
    def shift(fd, x, y):
        fd.add_output(x**1, y)
        fd.add_output(x + x, x)
        fd.add_output(x)
        fd.add_output(x + x)

    x, y = (torch.full([3], n, device=device) for n in (1.0, 5.0))
    same, apart = updating(shift, [x, y]).execute([x, y])
    assert [z[0].item() for z in (x, y, same, apart)] == [2, 1, 2, 2]
    assert same.data_ptr() == x.data_ptr() != apart.data_ptr()


def test_an_op_that_changes_nothing_still_gives_the_old_values(device):
    def clear(fd, x):
        for same in (x**1, fd.ops.sum(x, [0], True), fd.ops.reshape(x, x.shape())):
            fd.add_output(same)
        fd.add_output(x * 0, x)

    x = torch.ones(1, 3, device=device)
    assert [y.sum().item() for y in (*updating(clear, [x]).execute([x]), x)] == [3, 3, 3, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda t, x, y: (y, x),
        lambda t, x, y: (t.permute(x, [1, 0]), x + y),
        lambda t, x, y: (t.permute(x, [1, 0]) + y, t.permute(y, [1, 0]) * x),
        lambda t, x, y: (x - t.sum(x, [1], True), y * t.sum(x, [0], True)),
        lambda t, x, y: (t.matmul(x, y), t.matmul(y, x)),
    ],
)
def test_every_read_sees_the_old_values(function, device):
    def both(fd, x, y):
        for value, target in zip(function(fd.ops, x, y), (x, y)):
            fd.add_output(value, target)

    inputs = [torch.randn(70, 70, device=device) for _ in range(2)]
    expected = function(torch, *map(widened, inputs))
    updating(both, inputs).execute(inputs)
    assert_matches(inputs, expected)


def test_a_counter_that_is_also_broadcast(device):
    def count(fd, counter, zeros):
        fd.add_output(counter + 1.0, counter)
        fd.add_output(zeros + counter)

    size = 4_000_000 if device.type == "cuda" else 5000
    inputs = [torch.full([1], 7.0, device=device), torch.zeros(size, device=device)]
    (spread,) = updating(count, inputs).execute(inputs)
    assert (spread.unique().tolist(), inputs[0].item()) == ([7], 8)


@pytest.mark.parametrize("write_first", [True, False])
def test_arguments_that_overlap_behave_as_in_pytorch(write_first, device):
    def triple(fd, x, y):
        tripled = x * 3.0
        if write_first:
            fd.add_output(tripled, x)
        fd.add_output(tripled + y)
        fd.add_output(tripled, x)

    fd = updating(triple, [torch.ones(3)] * 2)
    for start in (3, 1, 0, 3):
        ours, eager = torch.ones(6, device=device), torch.ones(6)
        (result,) = fd.execute([ours[:3], ours[start : start + 3]])
        before = eager[start : start + 3].clone()
        expected = eager[:3].mul_(3) + (eager[start : start + 3] if write_first else before)
        assert (result.tolist(), ours.tolist()) == (expected.tolist(), eager.tolist())


def test_what_cannot_be_written_to_is_refused():
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="Argument 0 .* an address each.* strides \\[0\\]"):
        updating(lambda fd, x: fd.add_output(-x, x), [x]).execute([x[:1].expand(3)])
    with pytest.raises(RuntimeError, match="only a tensor that is an input"):
        updating(lambda fd, x: fd.add_output(x, -x), [x])
    with pytest.raises(RuntimeError, match="cannot write"):
        updating(lambda fd, x: fd.add_output(fd.ops.sum(x), x), [x])


def test_a_tensor_on_the_cpu_scales_one_on_any_device(device):
    inputs = [torch.ones(4, device=device), torch.tensor(2.5, dtype=torch.float16)]
    fd = define(lambda ops, x, scale: [x * scale, scale], inputs)
    for scale in (2.5, 4):
        product, same = fd.execute([inputs[0], inputs[1].fill_(scale)])
        assert (product.tolist(), same.item(), same.dtype) == ([scale] * 4, scale, torch.float16)


@pytest.mark.mpi
def test_an_update_takes_the_sharding_of_its_input(device, communicator):
    mesh = df.DeviceMesh(range(communicator.size()))
    whole = [torch.randn(5, 5).to(device) for _ in range(2)]
    inputs = [
        df.distribute(whole[0], mesh.sharding(None, None)),
        df.distribute(whole[1], mesh.sharding("x", None)),
    ]

    def swap(fd, x, y):
        fd.add_output(y * 2.0, x)
        fd.add_output(x, y)

    updating(swap, inputs).execute(inputs)
    assert_matches(inputs, [whole[1] * 2, whole[0]])
