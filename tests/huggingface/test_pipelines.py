"""Hugging Face models along the mesh axis "pp"."""

import copy

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import distfuse as df
import distfuse.huggingface as dh
from distfuse.ir.errors import DefinitionError, ShardingError
from tests.pytorch.pipelines import (
    assert_same_gradients,
    assert_same_step,
    device,
    held,
    llama,
    tokens,
    with_reference,
)

slow = pytest.mark.slow


def mesh_of(**sizes):
    ranks = torch.arange(df.Communicator.instance().size())
    if len(ranks) != torch.tensor([*sizes.values()]).prod():
        pytest.skip(f"needs the ranks for {sizes}")
    return df.DeviceMesh(ranks.view(*sizes.values()), [*sizes])


def first_ranks(model, ranks, **options):
    stages = dh.shardings(model, df.DeviceMesh(range(ranks), ["pp"]), **options)["stages"]
    return {pattern: mesh.ranks[0] for pattern, mesh in stages.items()}


def test_the_stages_are_short_patterns_with_equal_work():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    with torch.device("meta"):
        large, small = llama(32, vocab_size=128256, num_key_value_heads=8, **sizes), llama(8)
    assert first_ranks(large, 4) == {  # The output layer weighs more than two blocks.
        "model.embed_tokens": 0,
        "model.layers.[0-8]": 0,
        "model.layers.9": 1,
        "model.layers.1[0-6]": 1,
        "model.layers.1[7-9]": 2,
        "model.layers.2[0-5]": 2,
        "*": 3,
    }
    assert first_ranks(small, 2, virtual_stages=2) == {
        "model.embed_tokens": 0,
        "model.layers.[0-1]": 0,
        "model.layers.[4-5]": 0,
        "*": 1,
    }
    with pytest.raises(ShardingError, match="8 blocks in LlamaForCausalLM, too few for 12 stages"):
        first_ranks(small, 4, virtual_stages=3)


@pytest.mark.mpi
@slow
@pytest.mark.parametrize(
    ("sizes", "virtual_stages"),
    [
        pytest.param({"pp": 2, "tp": 2}, 1, id="pp2-tp2"),
        pytest.param({"pp": 2}, 1, id="pp2"),
        pytest.param({"pp": 4}, 1, id="pp4"),
        pytest.param({"pp": 2}, 2, id="pp2-interleaved"),
        pytest.param({"dp": 2, "pp": 2}, 2, id="dp2-pp2-interleaved"),
        pytest.param({"pp": 2, "cp": 2}, 1, id="pp2-cp2"),
    ],
)
def test_a_llama_follows_eager_for_20_steps(sizes, virtual_stages):
    mesh = mesh_of(**sizes)
    model = llama(sizes["pp"] * virtual_stages, tie_word_embeddings=True)
    layout = dh.shardings(model, mesh, virtual_stages=virtual_stages)
    model, reference = with_reference(model, **layout, microbatches=4)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1, momentum=0.9) for x in (model, reference)]
    for _ in range(20):
        assert_same_step(model, reference, **tokens(8))
        for x, optimizer in zip((model, reference), optimizers):
            torch.nn.utils.clip_grad_norm_(x.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        state = df.full_state_dict(model)
        assert_close(state, reference.state_dict(), check_device=False)
        # Training magnifies rounding, a hundredfold even between two eager runs of these steps.
        reference.load_state_dict(state)


@pytest.mark.mpi
@slow
def test_evaluation_and_generation():
    model = llama(2).eval()
    model, reference = with_reference(model, **dh.shardings(model, mesh_of(pp=2)))
    given = tokens(2)
    with torch.no_grad():
        assert_close(model(**given).logits.clone(), reference(**given).logits)
        ours, theirs = (x(**given, output_hidden_states=True) for x in (model, reference))
        assert_close([x.clone() for x in ours.hidden_states], [*theirs.hidden_states])
    ids = given["input_ids"]
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3}
    assert_close(model.generate(ids, **options), reference.generate(ids, **options))


SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": 0}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL)),
    "opt": lambda: hf.OPTForCausalLM(hf.OPTConfig(**SMALL, ffn_dim=48, word_embed_proj_dim=32)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, intermediate_size=48)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**SMALL, d_ff=48, d_kv=8, num_decoder_layers=2, decoder_start_token_id=0)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**DECODER, head_dim=8, sliding_window=4)
    ),
    "classifier": lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**DECODER)),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**SMALL, intermediate_size=48, image_size=8, patch_size=4)
    ),
}


@pytest.mark.mpi
@slow
@pytest.mark.parametrize("name", MODELS)
def test_other_models(name):
    mesh, model = mesh_of(pp=2), MODELS[name]().eval()
    model, reference = with_reference(model, **dh.shardings(model, mesh), microbatches=2)
    given = tokens(4)
    given["attention_mask"] = torch.ones_like(given["labels"]).tril(5)
    if name in ("classifier", "vit"):
        given["labels"] = torch.tensor([0, 1, -100, 1], device=device())
    if name == "vit":
        given = {"pixel_values": torch.randn(4, 3, 8, 8).to(device()), "labels": given["labels"]}
    assert_same_step(model, reference, **given)


@pytest.mark.mpi
@slow
def test_a_routers_loss_needs_the_whole_batch():
    mesh, whole = mesh_of(pp=2), MODELS["mixtral"]()
    whole.config.output_router_logits = True
    model, reference = with_reference(copy.deepcopy(whole), **dh.shardings(whole, mesh))
    assert_same_step(model, reference, **tokens(4))
    model, _ = with_reference(whole, **dh.shardings(whole, mesh), microbatches=2)
    with pytest.raises(DefinitionError, match=r"would change the result: .* at modeling_mixtral"):
        model.forward_backward(**tokens(4))


@pytest.mark.mpi
@slow
def test_mixed_precision_recomputation_and_changing_shapes():
    mesh, model = mesh_of(pp=2, dp=2), llama(2, tie_word_embeddings=True)
    options = {"fully_shard": "dp", "recompute": ["model.layers.*"], "param_dtype": torch.bfloat16}
    model, reference = with_reference(model, **dh.shardings(model, mesh), **options, microbatches=2)
    for shape in [(4, 8), (4, 11), (7, 6)]:
        given = tokens(*shape)
        (expected := reference(**given).loss).backward()
        assert_close(model.forward_backward(**given), expected, atol=0.02, rtol=0)
    assert_same_gradients(model, reference, atol=0.02, rtol=0)


@pytest.mark.mpi
@slow
@pytest.mark.parametrize("is_added_later", [False, True])
def test_adapters_under_autocast(is_added_later, mpi_tmp_path):
    peft, mesh = pytest.importorskip("peft"), mesh_of(pp=2)

    def adapted(base):
        torch.manual_seed(1)
        lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, lora)

    model = llama(2).to(device())
    reference = adapted(copy.deepcopy(model))
    model = model if is_added_later else adapted(model)
    df.parallelize(model, **dh.shardings(model, mesh), microbatches=2)
    model, given = adapted(model) if is_added_later else model, tokens(4)
    with torch.autocast(device().type, torch.bfloat16):
        loss, expected = model.forward_backward(**given), reference(**given).loss
    expected.backward()
    assert_close(loss, expected, atol=0.01, rtol=0)
    assert_same_gradients(model, reference, atol=2e-3, rtol=0.05)
    model.save_pretrained(mpi_tmp_path)
    assert_close(
        peft.load_peft_weights(mpi_tmp_path, "cpu"),
        peft.get_peft_model_state_dict(reference.cpu()),
    )


@pytest.mark.mpi
@pytest.mark.slow(ranks=4)
def test_loading_and_saving_move_between_layouts(communicator, mpi_tmp_path):
    whole = llama(4, tie_word_embeddings=True)
    parallel = df.parallelize(
        copy.deepcopy(whole), inputs={"labels": mesh_of(dp=communicator.size()).sharding("dp")}
    )
    parallel.save_pretrained(mpi_tmp_path / "flat")
    model = dh.from_pretrained(mpi_tmp_path / "flat", mesh_of(pp=2, tp=communicator.size() // 2))
    layers = {int(name.split(".")[2]) for name in held(model) if "layers" in name}
    assert layers == ({0, 1} if communicator.rank() < communicator.size() // 2 else {2, 3})
    model.save_pretrained(mpi_tmp_path / "stages")
    saved = hf.AutoModelForCausalLM.from_pretrained(mpi_tmp_path / "stages")
    assert_close(saved.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert saved.lm_head.weight is saved.model.embed_tokens.weight
