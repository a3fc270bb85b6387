import pytest
import torch
from torch import nn

import distfuse as df
from distfuse.hardware import H100
from distfuse.pytorch.fx.fx_meta import example
from distfuse.pytorch.planning.capture import capture


def test_a_real_model_is_left_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = nn.BatchNorm1d(8), 0

        def forward(self, x):
            self.calls += 1
            return self.norm(x).sum()

    model = Counting()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    mesh = df.DeviceMesh([0, 1], names=["dp"])
    captured = capture(model, torch.randn(4, 8), H100, activations={"norm": mesh.sharding("dp")})

    assert {x.name for x in captured.inputs} == {"x", *before}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.calls == 0
    assert not model.norm._forward_hooks


def test_autocast_gives_the_types_of_a_gpu():
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)), torch.empty(4, 8)
    graph = capture(model, x, H100, autocast=torch.bfloat16).module.graph

    assert example(graph.output_node().args[0][0]).dtype is torch.float32
    with torch.autocast("cpu"):  # The CPU has its own rules back.
        assert torch.ones(2, dtype=torch.bfloat16).softmax(0).dtype is torch.bfloat16


def test_a_branch_on_data_is_an_error_that_names_its_line():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    with pytest.raises(df.DistfuseError, match=r"at test_planning_capture.py:\d+: Data-dependent"):
        capture(Branching(8, 8), torch.empty(4, 8, device="meta"), H100)
