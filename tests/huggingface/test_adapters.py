"""PEFT before or after `parallelize` trains, merges, saves and loads as it does in one process."""

import copy
import re
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import distfuse as df
import distfuse.huggingface as dh
from distfuse.pytorch.parallel.entries import ParallelCall
from distfuse.pytorch.parallel.integrations import saving
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank
from tests.pytorch import models
from tests.pytorch.models import assert_same_gradients, column_then_row, mlp, whole
from tests.pytorch.modules import check_step, rows
from tests.support import assert_matches, widened

pytestmark = pytest.mark.mpi


@pytest.fixture
def device(communicator):
    return communicator.device


@pytest.fixture
def mesh(communicator):
    return df.DeviceMesh(torch.arange(communicator.size()).view(-1, 2), ("dp", "tp"))


@pytest.fixture
def two_ranks(communicator):
    if communicator.size() != 2:
        pytest.skip("needs 2 ranks")


@pytest.fixture
def folder(tmp_path, mesh, communicator):
    """A path in the first rank's temporary folder."""
    name = torch.tensor([*bytes(tmp_path / "adapter").ljust(512)], dtype=torch.uint8)
    yield Path(bytes(from_first_rank(name, mesh, "the folder").tolist()).decode().rstrip())
    communicator.barrier()


def lora(**options):
    defaults = {"r": 2, "target_modules": ["0", "2"], "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def adapted(model, config, seed=None):
    """The ranks are seeded apart, so a reference needs the first one's seed."""
    torch.manual_seed(df.Communicator.instance().rank() if seed is None else seed)
    return peft.get_peft_model(model, config)


def reference_for(base, config):
    return adapted(copy.deepcopy(base), config, seed=0).cpu().double()


def assert_same_weights(model, reference):
    theirs = dict(reference.named_parameters())
    for name, x in model.named_parameters():
        assert_matches([whole(x.detach())], theirs.pop(name).detach())
    assert not theirs


def collectives(model):
    """The sizes in bytes of the latest call's collectives, by their kind and mesh axis."""
    totals = model.explain().partition("forward:")[0]
    found = re.findall(r"  (\S+ over \w+): \d+ on ([\d,]+) bytes", totals)
    return {kind: int(size.replace(",", "")) for kind, size in found}


def test_a_language_model_from_training_to_merging(mesh, folder, device, communicator):
    """Two ranks add the adapters after `parallelize`, and four before it."""
    base = models.llama(num_hidden_layers=1).to(device)
    batch, clean = models.batch_for(base, device), copy.deepcopy(base)
    targets = ["embed_tokens", "q_proj", "o_proj", "gate_proj", "up_proj"]
    config = lora(target_modules=targets, modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    reference = reference_for(base, config)
    if communicator.size() == 2:
        model = adapted(df.parallelize(base, **dh.shardings(base, mesh)), config)
    else:
        model = adapted(base, config)
        df.parallelize(model, **dh.shardings(model, mesh), fully_shard="dp")
    assert model.get_nb_trainable_parameters() == reference.get_nb_trainable_parameters()

    pair = (model, batch), (reference, {k: widened(x) for k, x in batch.items()})
    optimizers = [torch.optim.AdamW(m.parameters(), eps=1e-3, fused=True) for m, _ in pair]
    for _ in range(2):
        ours, theirs = (m(**arguments).loss for m, arguments in pair)
        ours.backward(), theirs.backward()
        assert_matches([ours.detach()], theirs.detach())
        assert_same_gradients(model, reference)
        ours, theirs = (nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m, _ in pair)
        assert_matches([whole(ours)], theirs)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    assert_same_weights(model, reference)

    model.save_pretrained(folder, save_embedding_layers=False)
    loaded, weights = peft.PeftModel.from_pretrained(clean, folder), df.full_state_dict(model)
    torch.testing.assert_close(loaded.cpu().state_dict(), weights, rtol=0, atol=0)

    merged, reference = model.merge_and_unload(), reference.merge_and_unload()
    merged.save_pretrained(folder / "merged")
    assert_same_weights(type(merged).from_pretrained(folder / "merged"), reference)


def test_the_model_that_was_inside_keeps_its_shardings(mesh, device):
    base, x = mlp().to(device), torch.randn(4, 8, device=device)
    reference, model = reference_for(base, lora()), adapted(base, lora())
    shardings = column_then_row(mesh, "*.0.base_layer", "*.2.base_layer")
    df.parallelize(model, shardings, inputs=rows(mesh), fully_shard="dp")
    merged = model.merge_and_unload().requires_grad_()
    check_step(merged, reference.merge_and_unload().requires_grad_(), x)
    assert "all-reduce over tp" in collectives(merged)
    assert ("reduce-scatter over dp" in collectives(merged)) == (mesh.shape[0] > 1)


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize(
    "options", [{"use_dora": True, "bias": "all"}, {"init_lora_weights": "olora"}], ids=str
)
def test_adapters_that_start_from_the_sharded_weights(options, mesh, folder, device):
    base, x = mlp().to(device), torch.randn(4, 8, device=device)
    reference, other = reference_for(base, lora(**options)), copy.deepcopy(base)
    model = adapted(df.parallelize(base, column_then_row(mesh)), lora(**options))
    check_step(model, reference, x)
    assert "graph break" not in model.explain()
    model.save_pretrained(folder)
    loaded = peft.PeftModel.from_pretrained(df.parallelize(other, column_then_row(mesh)), folder)
    assert_same_weights(loaded, reference)
    for action in ("merge_adapter", "unmerge_adapter"):
        getattr(model, action)(), getattr(reference, action)()
        assert_same_weights(model, reference)


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
def test_several_adapters_under_fsdp(folder, device, communicator):
    mesh = df.DeviceMesh([0, 1], ("data",))
    base, x = mlp().to(device), torch.randn(4, 8, device=device)
    reference = reference_for(base, lora())
    by_row = mesh.sharding("data", None)
    df.parallelize(base, {"0.weight": by_row}, inputs={"input": by_row}, fully_shard="data")
    model = adapted(base, lora())
    check_step(model, reference, x)
    weights = ParallelCall.runner_of(base).stand_ins(base, [base[0].weight, base[2].weight])
    assert [x.alias.storage.in_use for x in weights] == [None, mesh.sharding(None, None)]
    torch.manual_seed(communicator.rank())
    model.add_adapter("second", lora(r=3))
    model.set_adapter("second")
    y = model(x).detach()

    dcp.save(model.state_dict(), checkpoint_id=folder / "checkpoint")
    reference.add_adapter("second", lora(r=3))
    reference.set_adapter("second")
    dcp.load(reference.state_dict(), checkpoint_id=folder / "checkpoint", no_dist=True)
    assert_matches([y], reference(widened(x)).detach())
    with model.disable_adapter(), reference.disable_adapter():
        assert_matches([model(x)], reference(widened(x)))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
        self.before = nn.Tanh()

    def forward(self, x):
        x = self.before(x)
        return (self.gate(x) * self.up(x)).sum(-1)


@pytest.mark.usefixtures("two_ranks")
def test_adapters_add_no_collective_of_a_whole_activation(mesh, device):
    base, x = Gated().to(device), torch.randn(128, 64, device=device, requires_grad=True)
    config, wide = lora(target_modules=["gate", "up"]), widened(x.detach()).requires_grad_()
    reference = reference_for(base, config)
    by_row = mesh.sharding("tp", None)
    df.parallelize(base, {"*.weight": by_row}, activations={"before": by_row})
    model = adapted(base, config)
    model(x).sum().backward(), reference(wide).sum().backward()
    assert_matches([x.grad], wide.grad)
    assert_same_gradients(model, reference)
    sizes = collectives(model)
    assert "all-to-all over tp" not in sizes
    assert x.nbytes <= sizes["reduce-scatter over tp"] < x.nbytes + base.up.weight.nbytes


@pytest.mark.usefixtures("two_ranks")
def test_only_the_adapter_is_gathered_and_one_rank_writes_it(mesh, folder, device, monkeypatch):
    model = models.llama(num_hidden_layers=1).to(device)
    df.parallelize(model, **dh.shardings(model, mesh))
    model.add_adapter(lora(target_modules=["q_proj"]))  # the method of transformers' models
    gathered, gather = [], saving.gathered
    monkeypatch.setattr(saving, "gathered", lambda x, keep: gathered.extend(x) or gather(x, keep))
    # PEFT 0.19 leaves the gathering to its caller.
    monkeypatch.setattr("peft.utils.save_and_load._gather_state_dict_for_save", dict, raising=False)
    model.save_pretrained(folder)
    saved = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    assert sorted(x.shape for x in saved.values()) == [(2, 32), (32, 2)]
    assert len(gathered) == 2

    wrapper = adapted(mlp().to(device), lora())
    df.parallelize(wrapper, column_then_row(mesh, "*.0.base_layer", "*.2.base_layer"))
    wrapper.save_pretrained(folder / "wrapper")
    saved = safetensors.torch.load_file(folder / "wrapper" / "adapter_model.safetensors")
    assert len(saved) == sum(x.requires_grad for x in wrapper.parameters())
    with pytest.raises(OSError, match="failed on rank 0"):
        wrapper.save_pretrained(folder / "adapter_config.json" / "inside")


@pytest.mark.usefixtures("two_ranks")
def test_an_adapter_loads_into_a_pipeline(device):
    base = mlp().to(device)
    reference = adapted(copy.deepcopy(base), lora(), seed=7)
    stages = {"*.0.*": df.DeviceMesh([0]), "*": df.DeviceMesh([1])}
    model = df.parallelize(adapted(base, lora()), stages=stages)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(reference))
    assert_same_weights(model, reference.cpu().double())


@pytest.mark.usefixtures("two_ranks")
def test_transformers_loads_an_adapter_into_a_pipeline(device, tmp_path):
    model = models.llama(num_hidden_layers=2).to(device)
    config = lora(target_modules=["q_proj"], modules_to_save=["norm"])
    saved = adapted(copy.deepcopy(model), config, seed=0)
    nn.init.constant_(saved.model.model.norm.modules_to_save.default.weight, 3)
    saved.save_pretrained(tmp_path)
    df.parallelize(model, **dh.shardings(model, df.DeviceMesh([0, 1], ["pp"])))
    model.load_adapter(str(tmp_path))
    assert whole(model.model.norm.modules_to_save.default.weight).eq(3).all()
