"""`choose_shardings`, judged by `plan` on whole models and by eager PyTorch on small meshes."""

import copy
import re

import pytest
import torch
from torch import nn

import distfuse as df
from distfuse.pytorch.parallel.wildcards import as_patterns
from tests.pytorch.models import assert_same_gradients
from tests.support import assert_matches


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.wider, self.back = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.back(self.wider(x).tanh())


class Stack(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.stack = nn.ModuleList(Residual(width) for _ in range(depth))

    def forward(self, x):
        for layer in self.stack:
            x = layer(x)
        return x.square().mean()


def on_meta(width, depth, rows, kind=Stack):
    with torch.device("meta"):
        return kind(width, depth).bfloat16(), torch.empty(rows, width, dtype=torch.bfloat16)


def line(ranks):
    return df.DeviceMesh(range(ranks), ["axis"])


def test_many_rows_are_sharded_and_just_enough_layers_are_recomputed():
    (model, x), mesh = on_meta(1024, 8, 1 << 20), line(8)
    before = [*model.named_modules()]
    layout = df.choose_shardings(model, x, mesh, memory=12e9)

    assert [*model.named_modules()] == before
    assert layout["inputs"] == {"x": mesh.sharding("axis")}
    assert not layout["shardings"]
    assert eval(repr(layout), {"mesh": mesh}) == layout
    assert df.plan(model, x, **layout).peak_bytes <= 12e9
    (last,) = re.fullmatch(r"stack\.\[0-(\d)\]", *layout["recompute"]).groups()
    fewer = layout | {"recompute": [f"stack.[0-{int(last) - 1}]"]}
    assert df.plan(model, x, **fewer).peak_bytes > 12e9


@pytest.mark.slow
def test_wide_layers_on_few_rows_get_tensor_parallelism():
    (model, x), mesh = on_meta(16384, 2, 512), line(4)
    layout = df.choose_shardings(model, x, mesh)

    assert layout["shardings"]["stack.*.wider.weight"] == mesh.sharding("axis", None)
    assert layout["shardings"]["stack.*.back.weight"] == mesh.sharding(None, "axis")
    by_rows = df.plan(model, x, inputs={"x": mesh.sharding("axis")}, fully_shard="axis")
    assert df.plan(model, x, **layout).step_seconds < by_rows.step_seconds


def test_if_nothing_fits_it_says_what_would():
    (model, x), mesh = on_meta(1024, 1, 1 << 20), line(2)
    with pytest.raises(df.DistfuseError, match=r"No layout fits in 2.* is over by") as error:
        df.choose_shardings(model, x, mesh, memory=2e9)
    rows = int(re.search(r"a batch of ([\d,]+)", str(error.value))[1].replace(",", ""))
    assert rows > 1 << 16
    by_rows = {"inputs": {"x": mesh.sharding("axis")}, "fully_shard": "axis"}
    assert df.plan(model, x[:rows], **by_rows).peak_bytes <= 2e9

    model, x = on_meta(16384, 1, 2)  # It has 2**31 parameters, and four tensors for each.
    with pytest.raises(df.DistfuseError, match="over 8 GPUs"):
        df.choose_shardings(model, x, mesh, memory=2e9)


def test_a_model_may_count_on_its_depth_and_its_batch():
    class Rigid(Stack):
        def forward(self, x):
            return self.stack[2](self.stack[0](x.view(4, 8))).sum()

    (model, x), mesh = on_meta(8, 3, 4, Rigid), line(2)
    assert df.plan(model, x, **df.choose_shardings(model, x, mesh)).fits


@pytest.mark.slow
def test_a_deep_model_fits_with_little_to_spare():
    from benchmarks.planning import LLAMA_70B, hf

    with torch.device("meta"):
        model, tokens = hf.LlamaForCausalLM(LLAMA_70B), torch.empty(256, 8192, dtype=torch.long)
    mesh, example = (
        df.DeviceMesh(torch.arange(256).view(32, 8)),
        {"input_ids": tokens, "labels": tokens},
    )
    layout = df.choose_shardings(model, example, mesh, param_dtype=torch.bfloat16)
    assert 0.9 * 80e9 < df.plan(model, example, **layout).peak_bytes <= 80e9


def test_layers_that_only_look_equal_do_not_hide_the_peak():
    class Upsampling(nn.ModuleList):
        def forward(self, x):
            for k, layer in enumerate(self):
                x = layer(x.repeat(8, 1) if k == 4 else x).tanh()
            return x.sum()

    def layers(width, depth):
        return Upsampling(nn.Linear(width, width, bias=False) for _ in range(depth))

    with pytest.raises(df.DistfuseError, match="No layout fits"):  # The last layers get 1 GB each.
        df.choose_shardings(*on_meta(1024, 7, 1 << 16, layers), line(1), memory=2e9)


def test_bad_arguments():
    (model, x), mesh = on_meta(8, 1, 4), line(2)
    with pytest.raises(ValueError, match="memory is in bytes, such as 80e9, not 80"):
        df.choose_shardings(model, x, mesh, memory=80)
    with pytest.raises(TypeError, match="takes a distfuse.DeviceMesh, not 8"):
        df.choose_shardings(model, x, 8)
    with pytest.raises(TypeError, match="does not fit the model's forward"):
        df.choose_shardings(model, {"y": x}, mesh)
    with pytest.raises(ValueError, match="batch is empty"):
        df.choose_shardings(model, x[:0], mesh)


def test_runs_of_layers_become_ranges():
    names = [f"h.{k}" for k in range(30)]
    assert [*as_patterns(dict.fromkeys(names[:21], 1), names)] == ["h.[0-9]", "h.1[0-9]", "h.20"]


@pytest.mark.mpi
@pytest.mark.slow(ranks=4)
def test_all_ranks_choose_alike_and_match_eager(communicator):
    """The layout is that of a model which is too wide for data parallelism alone."""
    ranks, device = communicator.size(), communicator.device
    mesh = df.DeviceMesh(torch.arange(ranks).view(-1, 2).squeeze())
    layout = df.choose_shardings(*on_meta(16384, 2, 512), mesh, memory=30e9)
    assert layout["shardings"]

    model, x = Stack(8, 2).to(device), torch.randn(6, 8, device=device)
    reference = copy.deepcopy(model).cpu().double()
    loss, expected = df.parallelize(model, **layout)(x), reference(x.cpu().double())
    loss.backward()
    expected.backward()
    assert_matches([loss.detach()], expected.detach())
    assert_same_gradients(model, reference)
