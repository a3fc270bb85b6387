"""Checkpoints load into shards and are saved from them exactly as `transformers` alone would."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf
from torch import nn
from torch.distributed.tensor import DTensor

import distfuse as df
import distfuse.huggingface as dh
from distfuse.huggingface.loading import files
from distfuse.huggingface.loading.checkpoint import Checkpoint
from distfuse.ir.errors import DistfuseError
from distfuse.pytorch.parallel import parameter_shards
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank

pytestmark = pytest.mark.mpi

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"tie_word_embeddings": True} | options))


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_local_experts=4))


def gpt2():
    sizes = {"vocab_size": 37, "n_embd": 16, "n_layer": 1, "n_head": 4, "n_positions": 8}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES, max_position_embeddings=8))


def t5():
    sizes = {"vocab_size": 37, "d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, num_heads=4))


@pytest.fixture
def mesh(communicator):
    ranks = torch.arange(communicator.size())
    return df.DeviceMesh(ranks.view(min(2, len(ranks)), -1), ("dp", "tp"))


@pytest.fixture
def folder(tmp_path, mesh, communicator):
    """The first rank's temporary folder."""
    name = torch.tensor([*bytes(tmp_path / "model").ljust(512)], dtype=torch.uint8)
    yield Path(bytes(from_first_rank(name, mesh, "the folder").tolist()).decode().rstrip())
    communicator.barrier()


def once(action):
    communicator = df.Communicator.instance()
    communicator.barrier()
    if communicator.rank() == 0:
        action()
    communicator.barrier()


def store(model, folder, change=None, **options):
    """Saves random weights, with a `change` to the tensors in the file."""
    for x in model.parameters():
        nn.init.normal_(x, std=0.3)

    def write():
        model.save_pretrained(folder, **options)
        if change:
            rewrite(folder / WEIGHTS, change)

    once(write)


def rewrite(path, change):
    tensors = change(safetensors.torch.load(path.read_bytes()))
    safetensors.torch.save_file({name: x.clone() for name, x in tensors.items()}, path)


def renamed(*pairs):
    def rename(name):
        for old, new in pairs:
            name = name.replace(old, new)
        return name

    return lambda tensors: {rename(name): x for name, x in tensors.items()}


def with_head(offset):
    return lambda state: state | {"lm_head.weight": state["model.embed_tokens.weight"] + offset}


def values(model):
    buffers = {name: x.cpu() for name, x in model.named_buffers()}
    return df.full_state_dict(model) | buffers


def assert_same(model, expected):
    assert type(model) is type(expected) and not model.training
    torch.testing.assert_close(values(model), values(expected), rtol=0, atol=0)
    trained = [{n: x.requires_grad for n, x in m.named_parameters()} for m in (model, expected)]
    assert trained[0] == trained[1]  # and so the same weights are tied


def stored_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


CASES = {
    "several files": (llama, None, {"max_shard_size": "2KB"}, {"dtype": torch.bfloat16}),
    "tied under the head's name": (llama, renamed(("model.embed_tokens", "lm_head")), {}, {}),
    "tied and stored twice": (llama, with_head(0), {}, {}),
    "tied but different": (llama, with_head(1), {}, {}),
    "fused experts": (mixtral, None, {"max_shard_size": "4KB"}, {"dtype": "float16"}),
    "no prefix": (gpt2, renamed(("transformer.", "")), {}, {"attn_implementation": "eager"}),
    "gamma": (bert, renamed(("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta")), {}, {}),
    "modules kept in float32": (t5, None, {}, {"dtype": torch.float16, "dropout_rate": 0.25}),
}


@pytest.mark.filterwarnings("ignore:from_pretrained. the config ties")
@pytest.mark.parametrize("case", CASES)
def test_loading_and_saving_give_what_transformers_does(case, mesh, folder, monkeypatch):
    build, change, saving, loading = CASES[case]
    store(original := build(), folder, change, **saving)
    monkeypatch.setattr(files, "BYTES_PER_READ", 40)  # which some rows exceed
    sent, send = [], parameter_shards.from_first_rank
    monkeypatch.setattr(parameter_shards, "from_first_rank", lambda *x: sent.append(x) or send(*x))
    model = dh.from_pretrained(folder, mesh, fully_shard="dp", **loading)
    expected = type(original).from_pretrained(str(folder), **loading)

    assert_same(model, expected)
    assert all(isinstance(x, DTensor) for x in model.parameters())
    assert len(sent) == len([*model.buffers()])
    assert model.name_or_path == str(folder)
    assert model.config.to_dict() == expected.config.to_dict()
    assert model.config._attn_implementation == expected.config._attn_implementation

    once(lambda: expected.save_pretrained(folder / "theirs", **saving))
    model.save_pretrained(folder / "ours", **saving)
    assert stored_in(folder / "ours") == stored_in(folder / "theirs")


def test_a_loaded_model_computes_as_transformers_does(mesh, folder, communicator):
    if communicator.size() > 2:
        pytest.skip("capturing is slow, and more ranks show nothing new")
    original = llama()
    original.generation_config.max_new_tokens = 3
    store(original, folder / "inner")
    batch = {"input_ids": mesh.sharding("dp", None)}
    own = {"shardings": {"*up_proj.weight": mesh.sharding(None, "dp")}, "inputs": batch}
    model = dh.from_pretrained(folder, mesh, subfolder="inner", **own)
    assert model.generation_config.max_new_tokens == 3
    assert model.model.layers[0].mlp.up_proj.weight.placements[0].is_shard(1)
    tokens = torch.randint(37, (2, 4))
    with torch.no_grad():
        logits = model(input_ids=tokens.to(communicator.device)).logits.cpu()
        torch.testing.assert_close(logits, original(input_ids=tokens).logits)


def test_a_new_head_is_the_first_ranks_and_is_reported(mesh, folder, communicator):
    store(llama(), folder)
    auto, options = hf.AutoModelForSequenceClassification, {"num_labels": 3}
    torch.manual_seed(0)
    expected = auto.from_pretrained(folder, **options)
    torch.manual_seed(communicator.rank())
    model, info = dh.from_pretrained(
        folder, mesh, model_class=auto, fully_shard="dp", output_loading_info=True, **options
    )
    assert_same(model, expected)
    assert info["missing_keys"] == {"score.weight"}

    options = {"vocab_size": 40, "ignore_mismatched_sizes": True}
    torch.manual_seed(0)
    expected = hf.LlamaForCausalLM.from_pretrained(folder, **options)
    torch.manual_seed(communicator.rank())
    assert_same(dh.from_pretrained(folder, mesh, **options), expected)


def test_what_transformers_would_leave_uninitialised_gets_values_or_an_error(mesh, folder):
    class Scaled(hf.LlamaForCausalLM):
        def __init__(self, config, make):
            super().__init__(config)
            self.scale = nn.Parameter(make(3))
            self.register_buffer("steps", torch.arange(3), persistent=False)

    store(llama(), folder)
    model = dh.from_pretrained(folder, mesh, model_class=Scaled, make=torch.ones)
    expected = values(hf.LlamaForCausalLM.from_pretrained(folder))
    expected |= {"scale": torch.ones(3), "steps": torch.arange(3)}
    torch.testing.assert_close(values(model), expected, rtol=0, atol=0)
    with pytest.raises(DistfuseError, match="scale are on the meta device"):
        dh.from_pretrained(folder, mesh, model_class=Scaled, make=torch.empty)


def test_a_rank_reads_little_more_than_its_shards(folder, communicator):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    sizes = SIZES | {"hidden_size": 256, "intermediate_size": 512}
    store(hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_local_experts=4)), folder)
    mesh, before = df.DeviceMesh([*range(communicator.size())], ["dp"]), bytes_read()
    model = dh.from_pretrained(folder, mesh, fully_shard="dp")
    assert bytes_read() - before < 1.25 * sum(x.to_local().nbytes for x in model.parameters())


def test_an_error_in_reading_shards_is_raised_on_every_rank(mesh, folder, monkeypatch):
    store(llama(), folder)
    read = Checkpoint.read

    def read_from_a_shortened_file(*args):
        once(lambda: os.truncate(folder / WEIGHTS, 100))
        return read(*args)

    monkeypatch.setattr(Checkpoint, "read", read_from_a_shortened_file)
    with pytest.raises(OSError, match=f"{WEIGHTS}: it was truncated while"):
        dh.from_pretrained(folder, mesh, fully_shard="dp")


def test_a_bin_file_loads(mesh, folder):
    original = llama().eval()

    def write():
        original.save_pretrained(folder)
        (folder / WEIGHTS).unlink()
        torch.save(original.state_dict(), folder / "pytorch_model.bin")

    once(write)
    assert_same(dh.from_pretrained(folder, mesh, fully_shard="dp"), original)


def truncate(path):
    os.truncate(path, path.stat().st_size - 5)


def configured(**entries):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def without(part):
    return lambda path: rewrite(path, lambda all: {k: x for k, x in all.items() if part not in k})


def test_a_fault_in_one_ranks_files_is_named_on_every_rank(mesh, folder, communicator):
    store(mixtral(), folder / "several", max_shard_size="8KB")
    store(mixtral(), folder / "one")
    places = json.loads((folder / "several" / INDEX).read_text())["weight_map"]
    part, pointer = places["model.norm.weight"], "version https://git-lfs.github.com/spec/v1\n"
    faults = [
        (f"several/{part}", Path.unlink, OSError, part),
        (f"several/{part}", truncate, OSError, f"{part}: it is truncated"),
        (f"several/{part}", without("model.norm"), DistfuseError, f"{part} lacks model.norm"),
        (f"several/{INDEX}", truncate, OSError, f"{INDEX}: it is not a valid index"),
        (f"one/{WEIGHTS}", Path.unlink, OSError, WEIGHTS),
        (f"one/{WEIGHTS}", lambda x: x.write_text(pointer), OSError, f"{WEIGHTS}: it is a Git LFS"),
        (f"one/{WEIGHTS}", without("q_proj"), DistfuseError, f"{WEIGHTS} lacks .*q_proj"),
        (f"one/{WEIGHTS}", without("2.w1"), DistfuseError, f"{WEIGHTS} does not fit .*gate_up"),
        (f"one/{WEIGHTS}", without("weight"), DistfuseError, f"{WEIGHTS} holds no weight"),
        ("one/config.json", lambda x: shutil.rmtree(x.parent), OSError, "neither a folder"),
        ("one/config.json", Path.unlink, OSError, "has no config.json"),
        ("one/config.json", truncate, OSError, "config.json"),
        ("one/config.json", configured(vocab_size=9), DistfuseError, r"as \[37, 16\], not \[9, 16"),
        ("one/config.json", configured(architectures=None), DistfuseError, "model_class="),
        ("one/config.json", configured(quantization_config={"bits": 4}), DistfuseError, "quantis"),
        ("one/generation_config.json", truncate, OSError, "generation_config.json"),
        ("one/adapter_config.json", Path.touch, DistfuseError, "PEFT adapter"),
    ]
    last = communicator.size() - 1
    for k, (file, damage, kind, message) in enumerate(faults):
        path = folder / file
        if communicator.rank() == last:
            damage(path := shutil.copytree(path.parent, folder / str(k)) / path.name)
        with pytest.raises(kind, match=message) as caught:
            dh.from_pretrained(path.parent, mesh, fully_shard="dp")
        assert caught.value.__notes__ == [f"from_pretrained failed on rank {last}."]


def test_saving_over_an_earlier_save(mesh, folder, monkeypatch):
    store(llama(), folder)
    once(lambda: (folder / "README.md").write_text("mine"))
    model = dh.from_pretrained(folder, mesh, fully_shard="dp")
    for options in ({"max_shard_size": "2KB"}, {"max_shard_size": "4KB"}, {}):
        with torch.no_grad():
            model.lm_head.weight.add_(1)
        model.save_pretrained(folder, **options)
        assert_same(model, hf.LlamaForCausalLM.from_pretrained(folder))
    before = stored_in(folder)
    assert {*before} == {"README.md", "config.json", "generation_config.json", WEIGHTS}
    assert before["README.md"] == b"mine"

    def fill_the_disk(tensors, path, metadata):
        Path(path).write_bytes(b"part")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(hf.modeling_utils, "safe_save_file", fill_the_disk)
    model.config.rms_norm_eps = 0.5
    with pytest.raises(OSError, match="No space left"):
        model.save_pretrained(folder)
    with pytest.raises(OSError, match="README.md"):
        model.save_pretrained(folder / "README.md")
    assert stored_in(folder) == before


def test_ways_to_save_a_model_that_was_parallelised_by_hand(mesh, folder):
    original = llama()
    once(lambda: original.save_pretrained(folder / "theirs"))
    inputs = {"input_ids": mesh.sharding("dp", None)}
    model = df.parallelize(copy.deepcopy(original), inputs=inputs, fully_shard="dp")
    weights, is_first = df.full_state_dict(model), df.Communicator.instance().rank() == 0
    once(lambda: model.save_pretrained(folder / "whole", state_dict=weights))
    model.save_pretrained(folder / "shards", is_first, model.state_dict())
    copy.deepcopy(model).save_pretrained(save_directory=folder / "copy")
    for way in ("whole", "shards", "copy"):
        assert stored_in(folder / way) == stored_in(folder / "theirs")
    model.model.save_pretrained(folder / "part")
    assert_same(hf.AutoModel.from_pretrained(folder / "part"), original.model.eval())
