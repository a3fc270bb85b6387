"""Small, unmodified `transformers` models, each with a batch that it can train on."""

import copy

import torch
import transformers as hf
from torch.distributed.tensor import DTensor

from tests.support import assert_matches, widened

VOCABULARY = 101
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


# Megatron's shardings: a column-parallel layer feeds a row-parallel one.
_COLWISE = "q_proj k_proj v_proj gate_proj up_proj c_attn c_fc fc1 query_key_value dense_h_to_4h"
_ROWWISE = "o_proj out_proj down_proj c_proj fc2 dense dense_4h_to_h"


def tensor_parallel(model, mesh):
    """Shardings as a user writes them, by the layers' names."""
    shardings = {}
    for name, module in model.named_modules():
        layer = name.rpartition(".")[2]
        if layer not in (_COLWISE + " " + _ROWWISE).split():
            continue
        axes = ("tp", None) if layer in _COLWISE.split() else (None, "tp")
        is_transposed = isinstance(module, hf.pytorch_utils.Conv1D)
        shardings[f"{name}.weight"] = mesh.sharding(*axes[:: -1 if is_transposed else 1])
        if module.bias is not None:
            shardings[f"{name}.bias"] = mesh.sharding(axes[0])
    return shardings


def gpt2(**options):
    dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    ends = {"bos_token_id": None, "eos_token_id": None}
    config = hf.GPT2Config(**_SIZES | ends | dropouts | options)
    return hf.GPT2LMHeadModel(config)


def llama(**options):
    sizes = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes | options))


def bert():
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = hf.BertConfig(intermediate_size=48, **_SIZES, **dropouts)
    return hf.BertForMaskedLM(config)


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=5)
    return hf.ResNetForImageClassification(config)


def mlp(*between):
    return torch.nn.Sequential(
        torch.nn.Linear(8, 16), *between or [torch.nn.GELU()], torch.nn.Linear(16, 8)
    )


def column_then_row(mesh, first="0", second="2"):
    return {
        f"{first}.weight": mesh.sharding("tp", None),
        f"{first}.bias": mesh.sharding("tp"),
        f"{second}.weight": mesh.sharding(None, "tp"),
    }


def batch_for(model, device, rows=4, length=10, masked=False):
    if model.main_input_name == "pixel_values":
        images = torch.randn(rows, 3, 32, 32, device=device)
        return {"pixel_values": images, "labels": torch.arange(rows, device=device) % 5}
    tokens = torch.randint(VOCABULARY, (rows, length), device=device)
    if not masked:
        return {"input_ids": tokens, "labels": tokens}
    mask = torch.arange(length, device=device) < length - torch.arange(rows, device=device)[:, None]
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def in_float64(model, batch):
    """Returns a float64 copy of the model that has run both passes, and its loss."""
    reference = copy.deepcopy(model).cpu().double()
    loss = reference(**{name: widened(x) for name, x in batch.items()}).loss
    loss.backward()
    return reference, loss.detach()


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_same_gradients(model, reference):
    """A gradient that is zero in theory, as a key's bias has, is judged by the others' size."""
    scale = max(x.grad.abs().max().item() for x in reference.parameters() if x.grad is not None)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            assert_matches([whole(ours.grad)], [theirs.grad], scale / 10)
