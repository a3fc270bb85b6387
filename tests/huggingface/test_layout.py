"""`dh.shardings`: the patterns that it gives, and what a training step with them sends."""

import peft
import pytest
import torch
import transformers as hf

import distfuse as df
import distfuse.huggingface as dh
from benchmarks.traffic import group_calls
from distfuse.pytorch.parallel.wildcards import as_patterns
from tests.pytorch import models
from tests.pytorch.models import assert_same_gradients, batch_for, in_float64, whole
from tests.support import assert_matches

MESH = df.DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))
ONE_LAYER = {"num_hidden_layers": 1}


def on_meta(kind, **options):
    with torch.device("meta"):
        return hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **options))


def sharded_axes(model):
    return {
        name: x.entries.index("tp") for name, x in dh.shardings(model, MESH)["shardings"].items()
    }


def weights(prefix, names, axis):
    return {f"{prefix}{name}.weight": axis for name in names.split()}


def test_llama_follows_its_plan_and_structure_alone_agrees():
    with torch.device("meta"):
        model = models.llama()
    expected = (
        weights("", "model.embed_tokens lm_head", 0)
        | weights("model.layers.*.self_attn.", "q_proj k_proj v_proj", 0)
        | weights("model.layers.*.mlp.", "gate_proj up_proj", 0)
        | weights("model.layers.*.", "self_attn.o_proj mlp.down_proj", 1)
    )
    layout = dh.shardings(model, MESH)
    assert sharded_axes(model) == expected
    assert [*layout["activations"]] == ["model.embed_tokens", "model.layers.*"]
    assert {"input_ids", "labels"} <= layout["inputs"].keys()
    assert not {"logits_to_keep", "use_cache"} & layout["inputs"].keys()
    assert not dh.shardings(model, MESH, sequence_parallel=False)["activations"]

    model.tp_plan = model.model.tp_plan = None
    assert sharded_axes(model) == expected
    model.tp_plan = {"model.layers.*.mlp.up_proj": "rowwise"}
    assert sharded_axes(model)["model.layers.*.mlp.up_proj.weight"] == 1


@pytest.mark.parametrize(
    ("kind", "options", "prefix", "first_axis", "second_axis"),
    [
        ("gpt2", ONE_LAYER, "h.*.", "attn.c_proj mlp.c_proj", "attn.c_attn mlp.c_fc"),
        (
            "bert",
            ONE_LAYER,
            "encoder.layer.*.",
            "attention.self.query attention.self.key attention.self.value intermediate.dense",
            "attention.output.dense output.dense",
        ),
        (
            "bart",
            {"encoder_layers": 1, "decoder_layers": 1},
            "encoder.layers.*.",
            "self_attn.q_proj self_attn.k_proj self_attn.v_proj fc1",
            "self_attn.out_proj fc2",
        ),
    ],
)
def test_layers_are_paired_by_structure(kind, options, prefix, first_axis, second_axis):
    found = sharded_axes(on_meta(kind, **options))
    found = {k: x for k, x in found.items() if k.startswith(prefix) and k.endswith("weight")}
    assert found == weights(prefix, first_axis, 0) | weights(prefix, second_axis, 1)


def test_adapters_are_sharded_on_the_side_that_they_share_with_the_weight():
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], modules_to_save=["lm_head"])
    found = sharded_axes(peft.get_peft_model(models.llama(), config))
    attention = "base_model.model.model.layers.*.self_attn."
    assert {k: x for k, x in found.items() if k.startswith(attention) or "lm_head" in k} == (
        weights(attention, "q_proj.base_layer q_proj.lora_B.default k_proj v_proj", 0)
        | weights(attention, "o_proj.base_layer o_proj.lora_A.default", 1)
        | weights("base_model.model.lm_head.", "original_module modules_to_save.default", 0)
    )


def test_axes_may_be_absent_but_not_unknown():
    model = on_meta("gpt2", **ONE_LAYER)
    layout = dh.shardings(model, df.DeviceMesh([0, 1], names=["dp"]))
    assert not layout["shardings"] and not layout["activations"]
    layout = dh.shardings(model, df.DeviceMesh([0, 1], names=["tp"]))
    assert layout["inputs"]["input_ids"].entries == (None,)
    with pytest.raises(df.DistfuseError, match=r"axis 'sp'. It knows .*'dp' .*, 'tp'"):
        dh.shardings(model, df.DeviceMesh([[0, 1]], names=("dp", "sp")))
    with pytest.raises(df.DistfuseError, match="no parameters that stack experts in GPT2Model"):
        dh.shardings(model, df.DeviceMesh([[0, 1]], names=("dp", "ep")))


def test_a_wildcard_stands_only_for_layers_that_agree():
    names = ["h.0.a", "h.1.a", "h.0.b", "h.1.b", "h.0.c", "h.0.inner.c"]
    values = {"h.0.a": 1, "h.1.a": 1, "h.0.b": 1, "h.1.b": 2, "h.0.c": 1}
    assert as_patterns(values, names) == {"h.*.a": 1, "h.0.b": 1, "h.1.b": 2, "h.0.c": 1}


def mesh_of(communicator, dp, tp):
    if dp * tp != communicator.size():
        pytest.skip(f"needs {dp * tp} ranks")
    return df.DeviceMesh(torch.arange(dp * tp).view(dp, tp), ("dp", "tp"))


def check_step(model, batch, mesh):
    reference, loss = in_float64(model, batch)
    df.parallelize(model, **dh.shardings(model, mesh))
    (ours := model(**batch).loss).backward()
    assert_matches([ours.detach()], loss)
    assert_same_gradients(model, reference)


@pytest.mark.mpi
def test_a_16_bit_step_with_more_tokens_than_weights_sends_what_megatron_does(communicator):
    mesh, device = mesh_of(communicator, 1, 2), communicator.device
    model = models.llama(**ONE_LAYER, tie_word_embeddings=True).to(device, torch.bfloat16)
    batch = batch_for(model, device, rows=4, length=63)
    reference, _ = in_float64(model, batch)
    df.parallelize(model, **dh.shardings(model, mesh))
    model(**batch).loss.backward()
    for x, y in zip(model.parameters(), reference.parameters(), strict=True):
        # bfloat16 keeps 8 bits, and a gradient has been through a dozen roundings.
        assert (whole(x.grad).cpu() - y.grad).norm() < 12 * 2**-8 * y.grad.norm()

    with group_calls() as calls:
        model(**batch).loss.backward()
    shard = 4 * 32 * 32 * 2  # half of the padded sequence, in bytes
    least = model.lm_head.weight.to_local().nbytes // 2  # Below it are the norms and the loss.
    large = [(kind, size) for kind, size in calls if size >= least]
    # Activations alone are gathered, and the gradients of queries, keys and values share one sum.
    assert {x for x in large if x[0] in ("all_gather", "all_reduce")} == {("all_gather", shard)}, (
        large
    )
    assert large.count(("all_gather", shard)) <= large.count(("reduce_scatter", 2 * shard)) == 6, (
        large
    )


@pytest.mark.mpi
@pytest.mark.slow(ranks=2)
def test_heads_that_do_not_divide_go_by_batch(communicator):
    mesh = mesh_of(communicator, communicator.size() // 2, 2)
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1}
    model = models.llama(**ONE_LAYER, **sizes).to(communicator.device)
    batch = batch_for(model, communicator.device, masked=True)
    check_step(
        model, batch | {"position_ids": torch.arange(10).to(communicator.device)[None]}, mesh
    )
    with group_calls() as calls:
        model(**batch, position_ids=torch.arange(10).to(communicator.device)[None])
    assert "all_to_all" in dict(calls)


@pytest.mark.mpi
def test_a_classifier_with_norms_after_its_sums_and_labels_of_one_axis(communicator):
    mesh, device = mesh_of(communicator, 2, 2), communicator.device
    config = models.bert().config
    config.num_hidden_layers = 1
    model = hf.BertForSequenceClassification(config).to(device)
    labels = {"labels": torch.arange(4, device=device) % 2}
    check_step(model, batch_for(model, device, length=7, masked=True) | labels, mesh)


@pytest.mark.mpi
@pytest.mark.slow
def test_generate(communicator):
    mesh, device = mesh_of(communicator, 1, 2), communicator.device
    model = models.llama(**ONE_LAYER).to(device).eval()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    prompt = batch_for(model, device, rows=2, length=5)["input_ids"]
    expected = model.generate(prompt, **options)
    df.parallelize(model, **dh.shardings(model, mesh))
    assert torch.equal(model.generate(prompt, **options), expected)
    assert "ReduceScatter" not in model.explain()  # One token has no sequence to shard.
