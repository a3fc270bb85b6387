"""`df.plan` on the meta device. test_against_runs.py compares it with steps that really run."""

import functools
import gc
import weakref
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import distfuse as df

WIDTH, HIDDEN, ROWS = 1024, 4096, 8192
WEIGHTS = 2 * WIDTH * HIDDEN


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)

    def forward(self, x):
        return self.down(self.up(x).relu()).square().mean()


def planned(rows=ROWS, **options):
    with torch.device("meta"):
        return df.plan(Mlp(), {"x": torch.empty(rows, WIDTH)}, **options)


def most(report, kind):
    return max(held[kind] for _, held in report.memory_curve)


def test_one_gpu_holds_and_computes_what_arithmetic_says():
    report = planned(autocast=torch.bfloat16)

    assert most(report, "weights") == most(report, "gradients") == 4 * WEIGHTS
    assert report.memory["optimiser state"] == 8 * WEIGHTS
    assert most(report, "saved activations") >= 2 * ROWS * (HIDDEN + 2 * WIDTH)
    assert report.flops == 5 * ROWS * WEIGHTS  # The input has no gradient.
    assert report.bytes_sent == {}
    assert sum(report.memory.values()) == report.peak_bytes
    assert sum(report.seconds.values()) == pytest.approx(report.step_seconds)


def test_fsdp_on_thousands_of_ranks_shards_the_state_and_sends_the_weights():
    mesh, ranks = df.DeviceMesh(range(4096), names=["dp"]), 4096
    hardware = df.Hardware.preset("a100", memory_bytes=1e8)
    layout = {"inputs": {"x": mesh.sharding("dp")}, "fully_shard": "dp"}
    report = planned(ranks, **layout, param_dtype=torch.bfloat16, hardware=hardware)

    # `up` is cut along its 4,096 rows, and `down` along as many columns.
    assert report.memory["weights"] == 4 * WEIGHTS // ranks
    # Each weight is gathered once in bfloat16, and its gradient is summed in float32.
    sent = (2 + 4) * WEIGHTS * (ranks - 1) / ranks
    assert report.bytes_sent == {"dp": pytest.approx(sent, abs=16)}
    assert not report.fits
    assert "dominated by waiting for dp" in str(report)
    assert "It does not fit, by" in str(report)


@pytest.mark.parametrize(
    ("optimizer", "nbytes"),
    [
        (None, 0),
        (functools.partial(torch.optim.SGD, momentum=0.9), 4 * WEIGHTS),
        (functools.partial(torch.optim.AdamW, capturable=True), 8 * WEIGHTS),
        (torch.optim.Adafactor, 4 * 2 * (WIDTH + HIDDEN)),
    ],
)
def test_the_state_is_the_optimisers_own(optimizer, nbytes):
    assert planned(optimizer=optimizer).memory["optimiser state"] == nbytes


def test_without_gradients_only_the_forward_pass_is_planned():
    with torch.no_grad():
        report = planned()
    assert report.flops == 2 * ROWS * WEIGHTS
    assert most(report, "gradients") == most(report, "optimiser state") == 0


def test_a_report_does_not_keep_a_real_models_weights_alive():
    model = nn.Linear(8, 8)
    weight, report = weakref.ref(model.weight), df.plan(model, torch.ones(4, 8))
    del model
    gc.collect()
    assert weight() is None and report.fits


def test_the_picture_is_xml_whatever_the_names(tmp_path):
    name = '<a href="x">&\x00'
    mesh = df.DeviceMesh([0, 1], names=[name])
    report = planned(inputs={"x": mesh.sharding(name)})
    report.svg(tmp_path / "step.svg", title="</svg> & ü")

    root = ElementTree.parse(tmp_path / "step.svg").getroot()
    texts = [x.text for x in root.iter() if x.tag.endswith("text")]
    assert {"</svg> & ü", name[:12], "forward", "backward", "saved activations"} <= {*texts}
    assert {x.tag.partition("}")[2] for x in root.iter()} == {
        "svg",
        "rect",
        "path",
        "text",
        "title",
    }


def test_presets_say_what_is_nominal():
    text = str(df.Hardware.preset("B200", ranks_per_node=72, inter_node_bandwidth=100e9))
    assert "nodes of 72 B200 GPUs" in text
    assert "nominal: InfiniBand at 100 GB/s" in text
    assert "assumed" in text
    assert "measured" in str(df.Hardware.preset("H200"))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="A100, H100, H200, B200, not 'V100'"):
        planned(hardware="V100")
    with pytest.raises(ValueError, match="memory_bytes is counted in bytes"):
        df.Hardware.preset("H100", memory_bytes=80)
    with pytest.raises(TypeError, match="does not fit the model's forward"):
        df.plan(nn.Linear(2, 2), {"y": torch.ones(2)})
    with pytest.raises(TypeError, match="a SGD does not"):
        df.plan(
            model := nn.Linear(2, 2), torch.ones(2), optimizer=torch.optim.SGD(model.parameters())
        )
    with pytest.raises(df.DistfuseError, match="optimiser's state .* 'closure'"):
        df.plan(model, torch.ones(2), optimizer=torch.optim.LBFGS)
    with pytest.raises(ValueError, match="weight has no shape yet"):
        df.plan(nn.LazyLinear(2), torch.ones(2))
    with pytest.raises(df.DistfuseError, match="same reduction dim"):
        df.plan(nn.Linear(2, 2), torch.ones(4, 3))
