"""`parallelize` with its generated kernels run in the emulator, against one process in float64.

Without a GPU, the other tests of `parallelize` run each kernel's PyTorch reference instead.
"""

import pytest
import torch
from torch import nn

import distfuse as df
from distfuse.runtime.backends import emulator
from tests.pytorch.models import assert_same_gradients, column_then_row
from tests.pytorch.modules import with_reference
from tests.support import assert_matches, widened

pytestmark = pytest.mark.mpi


class Block(nn.Module):
    """A transformer's MLP block, and a loss."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return (x + self.down(nn.functional.gelu(self.up(self.norm(x))))).square().mean()


@pytest.fixture
def launched(communicator, monkeypatch):
    """Selects the emulator, and returns a list that gets the name of each kernel it runs."""
    if communicator.device.type != "cpu":
        pytest.skip("on a GPU, the other tests run these kernels")
    names, load = [], emulator.load

    def recording_load(source):
        launch = load(source)

        def recording_launch(*arguments):
            launch(*arguments)
            names.append(source.name)

        return recording_launch

    monkeypatch.setenv("DISTFUSE_BACKEND", "emulator")
    monkeypatch.setattr(emulator, "load", recording_load)
    return names


@pytest.mark.parametrize(
    ("dp", "tp", "by_sequence", "collectives"),
    [
        pytest.param(1, 2, False, {"AllReduce"}, id="tensor_parallel"),
        pytest.param(2, 1, False, {"AllGather"}, id="fsdp"),
        pytest.param(1, 2, True, {"AllGather", "ReduceScatter"}, id="sequence_parallel"),
        pytest.param(2, 2, True, {"AllGather", "ReduceScatter"}, id="all_three"),
    ],
)
def test_a_training_step(dp, tp, by_sequence, collectives, mesh_of, launched):
    mesh, (model, reference) = mesh_of(dp, tp), with_reference(Block(), "cpu")
    tokens = mesh.sharding("dp", "tp" if by_sequence else None, None)
    df.parallelize(
        model,
        column_then_row(mesh, "up", "down"),
        inputs={"x": tokens},
        activations={"norm": tokens, "down": tokens},
        fully_shard="dp" if dp > 1 else None,
    )
    x = torch.randn(4, 6, 8)
    loss, expected = model(x), reference(widened(x))
    in_forward = len(launched)
    loss.backward()
    assert 0 < in_forward < len(launched)
    forward_plan = model.explain().partition("backward:")[0]
    assert all(f"{kind}[" in forward_plan for kind in collectives), forward_plan

    expected.backward()
    assert_matches([loss.detach()], expected.detach())
    assert_same_gradients(model, reference)
