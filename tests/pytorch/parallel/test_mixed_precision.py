"""The types in which weights are gathered and gradients are summed, and `param_dtype`."""

import contextlib
import copy
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import distfuse as df
from tests.pytorch.models import column_then_row, mlp
from tests.pytorch.modules import Function, check_step, rows, with_reference
from tests.support import assert_matches

pytestmark = pytest.mark.mpi
BF16 = torch.bfloat16


@pytest.fixture
def device(communicator):
    return communicator.device


class Tied(nn.Module):
    """An embedding that is also the output layer, a norm, a frozen layer and a masked one."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(10, 8), nn.LayerNorm(8)
        self.frozen, self.masked = (
            nn.Linear(8, 6, bias=False).requires_grad_(False),
            nn.Linear(6, 8),
        )

    def forward(self, input):
        x = self.frozen(self.norm(self.table(input)))
        x = F.linear(x, self.masked.weight.tanh(), self.masked.bias)
        return F.linear(x, self.table.weight).float().square().mean()


def sent(model, direction, collective):
    """Returns the type of each tensor that these collectives of a pass give, by its size."""
    plan = model.explain().partition("backward:")[0 if direction == "forward" else 2]
    results = re.findall(rf"^(.*) = \S*(?:\d+ x )?{collective}\[dp", plan, re.MULTILINE)
    tensors = re.findall(r"(\w+)\[([\d, ]+)\]", " ".join(results))
    return sorted((torch.Size(map(int, x.split(","))).numel(), dtype) for dtype, x in tensors)


def assert_close_in_bfloat16(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            assert ours.dtype is ours.grad.dtype is torch.float32
            error = ours.grad.full_tensor() - theirs.grad
            assert error.norm() < 0.02 * theirs.grad.norm()


@pytest.mark.parametrize("by_autocast", [True, False])
def test_gathers_are_narrow_and_sums_are_wide(by_autocast, mesh_of, device):
    torch.manual_seed(0)
    mesh, model = mesh_of(dp=2), Tied().to(device)
    reference = copy.deepcopy(model).to(torch.float32 if by_autocast else BF16)
    dtype, tokens = None if by_autocast else BF16, torch.randint(10, (4, 16), device=device)
    df.parallelize(model, inputs=rows(mesh), fully_shard="dp", param_dtype=dtype)
    for m in (model, reference):
        with torch.autocast(device.type, BF16, enabled=by_autocast):
            loss = m(tokens)
        loss.backward()
    assert_close_in_bfloat16(model, reference)

    # Under autocast the lookup, the norm and the tanh read float32.
    wide = "f32" if by_autocast else "bf16"
    norm, bias, frozen, masked, table = (8, wide), (8, "bf16"), (48, "bf16"), (48, wide), (80, wide)
    assert sent(model, "forward", "AllGather") == sorted([norm, norm, bias, frozen, masked, table])
    again = sent(model, "backward", "AllGather")
    assert frozen in again and not {80} & dict(again).keys()  # The last weight is kept.
    assert {dtype for _, dtype in sent(model, "backward", "(?:ReduceScatter|AllReduce)")} == {"f32"}


@pytest.mark.parametrize(
    ("fully_shard", "reduce_dtype", "accumulates"),
    [(None, None, False), (None, None, True), ("dp", None, True), ("dp", BF16, False)],
)
def test_the_ranks_sum_in_the_parameters_type(
    fully_shard, reduce_dtype, accumulates, mesh_of, device
):
    """256 + 1 is exact in float32, and is 256 in bfloat16."""
    mesh = mesh_of(dp=2)
    model = Function(lambda x, w: F.linear(x, w).float().sum(), w=torch.ones(2, 2)).to(device)
    batch = {"x": mesh.sharding("dp", None)}
    df.parallelize(model, inputs=batch, fully_shard=fully_shard, reduce_dtype=reduce_dtype)
    for context in [model.no_sync] * accumulates + [contextlib.nullcontext]:
        with context():
            with torch.autocast(device.type, BF16):
                loss = model(torch.tensor([[256.0, 256], [1, 1]], device=device))
            loss.backward()
    total = (256 if reduce_dtype else 257) * (1 + accumulates)
    assert model.w.grad.full_tensor().tolist() == [[total] * 2] * 2


def test_the_parts_of_a_complex_gradient_stay_apart(mesh_of, device):
    def function(x, real, imaginary):
        return (torch.complex(real, imaginary) * torch.complex(x, x * x)).real

    mesh, parts = mesh_of(dp=2), {"real": torch.ones(2, 3), "imaginary": torch.full((2, 3), 2.0)}
    model, reference = with_reference(Function(function, **parts), device)
    df.parallelize(model, inputs={"x": mesh.sharding("dp", None)})
    check_step(model, reference, torch.randn(2, 3, device=device))


class Broken(nn.Module):
    """A checkpoint, a graph break, and an operator that Python calls on a parameter."""

    def __init__(self):
        super().__init__()
        self.layers, self.scale = mlp(), nn.Parameter(torch.full((8,), 1.5))

    def forward(self, input):
        x = checkpoint(self.layers, input, use_reentrant=False)
        assert x.dtype is self.scale.dtype is BF16
        return torch.compiler.disable(lambda: x * self.scale)()


@pytest.mark.parametrize(("dp", "tp"), [(2, 1), (2, 2)])
def test_param_dtype_is_a_model_in_that_type_with_master_weights(dp, tp, mesh_of, device):
    torch.manual_seed(0)
    mesh, model = mesh_of(dp, tp), Broken().to(device)
    reference, shardings = (
        copy.deepcopy(model).bfloat16(),
        column_then_row(mesh, "layers.0", "layers.2"),
    )
    df.parallelize(model, shardings, inputs=rows(mesh), fully_shard="dp", param_dtype=BF16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in torch.randn(2, 6, 8, device=device):
        reference.load_state_dict(df.full_state_dict(model))
        ours, theirs = model(x), reference(x.bfloat16())
        assert ours.dtype is BF16
        assert_matches([ours.detach()], [theirs.detach()], scale=2)
        for m, y in ((model, ours), (reference, theirs)):
            m.zero_grad()
            y.float().square().sum().backward()
        assert_close_in_bfloat16(model, reference)
        optimizer.step()


def test_a_write_to_a_cast_parameter_is_refused(mesh_of, device):
    def function(x, w):
        with torch.no_grad():
            w.mul_(2)
        return x * w

    mesh, model = mesh_of(dp=2), Function(function, w=torch.full((4,), 1.001)).to(device)
    with pytest.raises(TypeError, match="param_dtype is a floating-point type"):
        df.parallelize(model, {"w": mesh.sharding("dp")}, param_dtype="bf16")
    df.parallelize(model, {"w": mesh.sharding("dp")}, param_dtype=BF16)
    with pytest.raises(df.DistfuseError, match="writes to w, of which it sees only a copy"):
        model(torch.ones(4, device=device))
    assert torch.is_grad_enabled()
    assert torch.equal(model.w.full_tensor().cpu(), torch.full((4,), 1.001))
