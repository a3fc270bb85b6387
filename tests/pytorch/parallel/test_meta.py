"""A model that is built on the meta device gets the values that `__init__` gives it in eager."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import init

import distfuse as df
from distfuse.pytorch.parallel.meta.replay import Replay
from tests.pytorch import models


@pytest.fixture
def device(communicator):
    return communicator.device


def sharded(model, mesh):
    first, x = next(model.named_parameters())
    return df.parallelize(model, {first: mesh.sharding(*[None] * x.ndim)}, fully_shard="x")


def on_meta(build):
    with torch.device("meta"):
        return build()


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 5) for _ in range(5))
        a, b, c, d, e, f = self.layers.append(nn.LayerNorm(5))
        init.zeros_(a.weight), init.constant_(a.bias, -4.6)
        b.weight.data.normal_(0, 0.02), b.bias.data[1:3].zero_()
        init.trunc_normal_(c.weight, std=0.1), init.orthogonal_(d.weight), init.eye_(e.weight)
        with torch.no_grad():
            c.bias[[0, 2]] = 1.5
            d.bias.copy_(torch.from_numpy(np.arange(5.0)))
            e.bias.copy_(b.weight.sum(1))
            b.weight *= 2
        f.weight.data = torch.tensor([[1.0, 2, 3, 4]]).repeat(5, 1).T.contiguous().T
        f.bias = nn.Parameter(torch.ones(5) * 0.1)
        self.token = nn.Parameter(torch.randn(1, 3))
        self.register_buffer("frequencies", 1 / 100 ** (torch.arange(0, 8, 2) / 8))
        self.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).triu(1))
        self.register_buffer("none", torch.zeros(2, dtype=torch.bool))


class ScaledAfterItsInitialiser(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(5, 4, padding_idx=1), nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.apply(self._init_weights)
        self[1].weight.data.div_(8)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            init.normal_(module.weight, std=0.02)


class SkippingMeta(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(3, 4))
        self.reset_parameters()
        self.weight.data[0] += 5

    def reset_parameters(self):
        if not self.weight.is_meta:
            self.weight.data.uniform_()


def llama(**options):
    return models.llama(num_hidden_layers=1, pad_token_id=1, **options)


def changed_llama():
    model = llama()
    model.lm_head.weight.data.mul_(0.1)
    model.model.layers[0].mlp.up_proj = nn.Linear(4, 4)
    return model


def transformer():
    return nn.Transformer(4, 2, 2, 1, 8, batch_first=True)


def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        return ByHand()
    finally:
        torch.set_default_dtype(torch.float32)


def in_two_contexts():
    with torch.get_default_device():
        return ByHand()


@pytest.mark.mpi
@pytest.mark.parametrize(
    "build",
    [
        *(ByHand, ScaledAfterItsInitialiser, SkippingMeta, llama, transformer),
        *(in_float64, in_two_contexts),
        lambda: nn.LSTM(3, 4),
        lambda: llama().bfloat16(),
        lambda: copy.deepcopy(ByHand()),
    ],
)
def test_the_values_are_eagers_for_the_first_ranks_seed(build, mesh, device):
    with torch.device(device):
        reference = build()
    torch.manual_seed(1000 * mesh.coordinate("x"))
    model = sharded(on_meta(build), mesh)
    torch.testing.assert_close(df.full_state_dict(model), reference.cpu().state_dict())
    torch.testing.assert_close([x.cpu() for x in model.buffers()], [*reference.buffers()])


@pytest.mark.mpi
@pytest.mark.parametrize("build", [ByHand, llama])
@pytest.mark.parametrize("change", [copy.deepcopy, nn.Module.bfloat16])
def test_a_model_may_be_cast_or_copied_outside_the_context(build, change, mesh, device):
    with torch.device(device):
        reference = change(build())
    torch.manual_seed(0)
    model = sharded(change(on_meta(build)), mesh)
    torch.testing.assert_close(df.full_state_dict(model), reference.cpu().state_dict())


@pytest.mark.mpi
def test_changes_to_a_transformers_model_come_after_its_initialiser(mesh):
    weights = df.full_state_dict(sharded(on_meta(changed_llama), mesh))
    assert 0.0018 < weights["lm_head.weight"].std() < 0.0022
    assert weights["model.layers.0.mlp.up_proj.weight"].std() > 0.15
    tied = df.full_state_dict(sharded(on_meta(lambda: llama(tie_word_embeddings=True)), mesh))
    assert not tied["lm_head.weight"][1].any() and 0.018 < tied["lm_head.weight"].std() < 0.022


@pytest.mark.mpi
def test_an_initialiser_that_was_never_called_leaves_what_init_chose(mesh):
    class Outer(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(4, 4))
            self.scale = nn.Parameter(torch.empty(4))
            init.zeros_(self[0].bias)

        def reset_parameters(self):
            for x in self.parameters():
                x.data.fill_(3)

    weights = df.full_state_dict(sharded(on_meta(Outer), mesh))
    found = {name: x.unique().item() for name, x in weights.items()}
    assert found == {"scale": 3, "0.weight": 3, "0.bias": 0}


@pytest.mark.mpi
def test_only_a_few_tensors_are_whole_at_a_time(mesh, monkeypatch):
    tensor, held = Replay.tensor, []

    def counting(self, view):
        held.append(len(self._whole))
        return tensor(self, view)

    monkeypatch.setattr(Replay, "tensor", counting)
    sharded(on_meta(lambda: llama().half()), mesh)
    assert 0 < max(held) <= 3


@pytest.mark.mpi
def test_tensors_that_nothing_initialises_are_named(mesh):
    with torch.device("meta"):
        model = models.mlp()
        model.register_buffer("counts", torch.empty(4, dtype=torch.int64), persistent=False)
        model.corner, model[0].tables = nn.Parameter(torch.empty(4)), [torch.ones(4)]
        model.reset_parameters = lambda: model.corner[:2].zero_()
    with pytest.raises(df.DistfuseError, match="corner, counts, 0.tables are on the meta"):
        sharded(model, mesh)
    assert model[0].weight.is_meta


@pytest.mark.mpi
def test_what_was_not_recorded_is_refused(mesh):
    class Direct(nn.Linear):
        def __init__(self):
            super().__init__(4, 4, device="meta")
            self.bias.data.zero_()

    with pytest.raises(df.DistfuseError, match="weight, bias may have been initialised unseen"):
        sharded(Direct(), mesh)
    for model in (on_meta(lambda: nn.Linear(4, 4)), nn.Linear(4, 4, device="meta")):
        init.zeros_(model.bias)
        with pytest.raises(df.DistfuseError, match=": bias .* unseen"):
            sharded(model, mesh)
    weight = df.full_state_dict(sharded(nn.Linear(4, 4, device="meta"), mesh))["weight"]
    assert 0.3 < weight.abs().max() <= 0.5


def test_other_uses_of_the_meta_device_are_undisturbed():
    with torch.device("meta"):
        model = nn.Sequential(nn.LazyLinear(3), nn.Tanh())
        model(x := torch.ones(2, 4)).sum().backward()
        assert torch.vmap(torch.func.grad(lambda x: model(x).sum()))(x).shape == x.shape
        with torch.inference_mode():
            assert torch.ones(3).add_(1).is_meta
        assert torch.compile(lambda x: x + torch.ones(4), backend="eager", fullgraph=True)(
            x
        ).is_meta


def test_recording_leaves_no_trace_in_a_pickle_and_keeps_no_model():
    model = on_meta(ByHand)
    assert b"distfuse" not in pickle.dumps(model)
    torch.save(model, io.BytesIO())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
