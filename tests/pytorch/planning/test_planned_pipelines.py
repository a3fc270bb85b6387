"""`df.plan` with stages and microbatches."""

import pytest
import torch
from torch import nn

import distfuse as df
from distfuse.ir.errors import DefinitionError

WIDTH, ROWS = 4096, 8192  # The rows are those of a microbatch on a rank.


class Layers(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layers, self.loss = (
            nn.ModuleList(nn.Linear(WIDTH, WIDTH, False) for _ in range(4)),
            loss,
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.loss(x)


def planned(microbatches, owners=(0, 1, 2, 3), loss=torch.mean):
    meshes = [df.DeviceMesh([2 * k, 2 * k + 1], ["dp"]) for k in owners]
    stages = {f"layers.{k}": mesh for k, mesh in enumerate(meshes)}
    with torch.device("meta"):
        model = Layers(loss).bfloat16()
        x = torch.empty(2 * ROWS * microbatches, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    inputs = {"x": meshes[0].sharding("dp")}
    return df.plan(model, {"x": x}, inputs=inputs, stages=stages, microbatches=microbatches)


def most(report, kind):
    return max(held[kind] for _, held in report.memory_curve)


def test_1f1b_has_its_bubble_and_holds_few_microbatches():
    few, many = planned(4), planned(12)
    weight, activation = 2 * WIDTH * WIDTH, 2 * ROWS * WIDTH
    assert most(many, "weights") == weight and most(many, "optimiser state") == 2 * weight
    assert most(few, "saved activations") == most(many, "saved activations") <= 8 * activation
    assert many.flops == 12 * 6 * ROWS * WIDTH * WIDTH
    # A middle stage sends both ways, and each sums its gradient once, beside a few scalars.
    assert many.bytes_sent == {"pp": 2 * 12 * activation, "dp": pytest.approx(weight, abs=100)}
    assert many.step_seconds / few.step_seconds == pytest.approx((12 + 3) / (4 + 3), rel=0.1)
    assert "waiting for pp" in str(many)


@pytest.mark.slow
def test_interleaving_shortens_the_bubble():
    plain, interleaved = (planned(2, owners) for owners in ((0, 0, 1, 1), (0, 1, 0, 1)))
    assert interleaved.step_seconds < plain.step_seconds
    assert interleaved.bytes_sent["pp"] == 3 * plain.bytes_sent["pp"]


def test_a_plan_refuses_what_a_run_would():
    with pytest.raises(DefinitionError, match="Microbatches would change the result"):
        planned(2, loss=torch.std)
