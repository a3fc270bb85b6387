"""The totals with which `explain` opens, and the warning on arithmetic that ranks repeat."""

import inspect
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import distfuse as df


def number(pattern, text):
    return int(re.search(pattern, text)[1].replace(",", ""))


def two_layers(mesh, first, second):
    with df.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], sharding=mesh.sharding("dp", None))
        up, down = (fd.define_tensor([-1, -1], sharding=s) for s in (first, second))
        line = inspect.currentframe().f_lineno + 1
        hidden = fd.ops.linear(x, up)
        fd.add_output(fd.ops.sum(fd.ops.tanh(fd.ops.linear(hidden, down)), [0]))
    return fd, line


def test_bytes_are_given_by_collective_and_mesh_axis():
    mesh = df.DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))
    fd, _ = two_layers(mesh, mesh.sharding("tp", None), mesh.sharding(None, "tp"))
    plan = fd.explain([torch.empty(x, device="meta") for x in [(8, 32), (512, 32), (32, 512)]])
    assert plan.splitlines()[:3] == [
        f"kernels: 1, library calls: 2, collectives: 2 on {4 * 32 * 4 + 32 * 4} bytes",
        f"  all-reduce over dp: 1 on {32 * 4} bytes",
        f"  all-reduce over tp: 1 on {4 * 32 * 4} bytes",
    ]
    assert "repeated" not in plan


@pytest.mark.parametrize(("width", "warns"), [(16, True), (512, False)])
def test_a_plan_that_repeats_over_a_tenth_warns_once(width, warns, monkeypatch):
    """The first layer is replicated over tp, and the second has `width` sharded outputs."""
    monkeypatch.setattr("distfuse.runtime.jit.repeated_work._NAMED", set())

    def script():
        mesh = df.DeviceMesh([[0, 1]], names=("dp", "tp"))
        shardings = [mesh.sharding(*x) for x in [("dp", None), (None, None), ("tp", None)]]
        fd, line = two_layers(mesh, *shardings[1:])
        for rows in (4, 6, 8):
            tensors = [torch.randn(x) for x in [(rows, 16), (32, 16), (width, 32)]]
            fd.execute(inputs := [*map(df.distribute, tensors, shardings)])
        return fd.explain(inputs), line

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan, line = df.simulate(script, 2)[0]
    first, second = 2 * 8 * 16 * 32, 2 * 8 * 32 * width
    share, total = first / (2 * first + second), 2 * first + second
    cause = f"linear at test_summary.py:{line} runs alike on the 2 ranks along tp"
    assert f"repeated arithmetic: {share:.1%} of {total:,} FLOPs\n  {share:.1%}: {cause}" in plan
    assert [cause in str(x.message) for x in caught] == [True] * warns


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(4, 8, 3)
        self.second = nn.ConvTranspose1d(8, 16, 2, groups=2)
        self.third = nn.Linear(16, 16)

    def forward(self, x):
        x = self.third(self.second(self.first(x)).mT).unflatten(2, (2, 8)).transpose(1, 2)
        return F.scaled_dot_product_attention(x, x, x).square().mean()


@pytest.mark.mpi
def test_a_model_has_one_summary_for_both_passes():
    communicator = df.Communicator.instance()
    ranks, device = communicator.size(), communicator.device
    mesh = df.DeviceMesh([range(ranks)], names=("dp", "tp"))
    model, x = Mixed().to(device), torch.randn(3, 4, 1025, device=device)
    parameter_bytes = sum(p.nbytes for p in model.parameters())
    with FlopCounterMode(display=False) as counter:
        model.third(model.second(model.first(x)).mT).sum().backward()
    # PyTorch counts a transposed convolution's weight gradient as if it had no groups.
    expected = counter.get_total_flops() - 2 * 3 * 1023 * 8 * 8 * 2
    expected += (2 + 5) * 2 * 3 * 2 * 1024 * 1024 * 8
    model.zero_grad()

    df.parallelize(model, inputs={"x": mesh.sharding("dp", None, None)})
    model(x).backward()
    total, forward, backward = re.split("\n\n(?:forward|backward):\n", model.explain())
    assert number(r"of ([\d,]+) FLOPs", total) == ranks * expected
    assert f"repeated arithmetic: {1 - 1 / ranks:.1%}" in total
    assert f"beyond the parameters' {parameter_bytes:,}" in total
    kernels, peaks = (
        [number(pattern, x) for x in (total, forward, backward)]
        for pattern in (r"kernels: (\d+)", r"peak memory ([\d,]+)")
    )
    assert kernels[0] == kernels[1] + kernels[2]
    assert max(peaks[1:]) <= peaks[0] <= peaks[1] + peaks[2]


@pytest.mark.mpi
def test_saved_activations_give_way_to_gradients_in_the_peak():
    """Each layer saves as many bytes as its gradient has, so the two never add up."""
    communicator = df.Communicator.instance()
    mesh, device = df.DeviceMesh([communicator.rank()], names=["dp"]), communicator.device
    layers = (x for _ in range(8) for x in (nn.Linear(64, 64, bias=False), nn.Tanh()))
    model = nn.Sequential(*layers).to(device)
    df.parallelize(model, inputs={"input": mesh.sharding("dp", None)})
    model(torch.randn(64, 64, device=device)).sum().backward()
    assert 8 <= number(r"peak memory ([\d,]+)", model.explain()) / (64 * 64 * 4) <= 12
