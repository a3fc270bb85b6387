"""The unmodified `transformers` models that training.py times, each with a batch.

Configs are the defaults but for their sizes. Half of the models have bfloat16 weights, and the
others float32 weights under bfloat16 autocast.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf

WIDE: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "use_cache": False,
}


@dataclass
class Workload:
    model: Any
    batch: dict[str, torch.Tensor]


def _with_text(model: Any, rows: int, length: int) -> Workload:
    tokens = torch.randint(model.config.vocab_size, (rows, length))
    return Workload(model, {"input_ids": tokens, "labels": tokens})


def _with_images(model: Any, layout: torch.memory_format = torch.contiguous_format) -> Workload:
    pixels = torch.randn(96, 3, 224, 224).contiguous(memory_format=layout)
    labels = torch.randint(model.config.num_labels, (len(pixels),))
    return Workload(model.to(memory_format=layout), {"pixel_values": pixels, "labels": labels})


def gpt2() -> Workload:
    config = hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model: Any = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Otherwise it logs a warning, which is a graph break.
    return _with_text(model.bfloat16(), 8, 1024)


def llama(layers: int = 4) -> Workload:
    """A few layers with the widths of Llama 3.2 1B."""
    own = {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(**WIDE | own | {"vocab_size": 128256}, tie_word_embeddings=True)
    return _with_text(hf.LlamaForCausalLM(config).bfloat16(), 4, 2048)


def gemma3() -> Workload:
    config = hf.Gemma3TextConfig(**WIDE | {"vocab_size": 65536}, sliding_window=512)
    return _with_text(hf.Gemma3ForCausalLM(config).bfloat16(), 2, 4096)


def qwen3() -> Workload:
    """Its rows have between half and all of the length, and are padded on the right."""
    work = _with_text(hf.Qwen3ForCausalLM(hf.Qwen3Config(**WIDE, head_dim=128)), 4, 2048)
    kept = torch.arange(2048) < torch.linspace(2048, 1024, 4)[:, None]
    labels = work.batch["labels"].masked_fill(~kept, -100)
    work.batch.update(attention_mask=kept.long(), labels=labels)
    return work


def qwen3_moe() -> Workload:
    experts: dict[str, Any] = {"num_experts": 64, "num_experts_per_tok": 8}
    sizes = WIDE | experts | {"num_hidden_layers": 2, "moe_intermediate_size": 768}
    return _with_text(hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes)).bfloat16(), 4, 2048)


def t5() -> Workload:
    config = hf.T5Config(num_layers=4, num_decoder_layers=4, use_cache=False)
    config.decoder_start_token_id = 0
    return _with_text(hf.T5ForConditionalGeneration(config), 16, 512)


def vit() -> Workload:
    config = hf.ViTConfig(num_hidden_layers=6, num_labels=1000)
    return _with_images(hf.ViTForImageClassification(config))


def resnet50() -> Workload:
    """Its residual branches start small, as is usual.

    Otherwise even eager's bfloat16 gradients are unrelated to its float32 ones.
    """
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    for name, parameter in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            torch.nn.init.constant_(parameter, 0.05)
    return _with_images(model, torch.channels_last)


def bert() -> Workload:
    config = hf.BertConfig(
        num_hidden_layers=4, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    return _with_text(hf.BertForMaskedLM(config), 32, 512)


def phi3() -> Workload:
    config = hf.Phi3Config(**WIDE, pad_token_id=0, eos_token_id=2)
    return _with_text(hf.Phi3ForCausalLM(config).bfloat16(), 4, 2048)


def falcon() -> Workload:
    """All of its query heads share one key head."""
    sizes = {x: WIDE[x] for x in ("hidden_size", "num_hidden_layers", "vocab_size", "use_cache")}
    config = hf.FalconConfig(**sizes, num_attention_heads=32)
    return _with_text(hf.FalconForCausalLM(config).bfloat16(), 4, 2048)


def convnext() -> Workload:
    config = hf.ConvNextConfig(depths=[2] * 4, num_labels=1000)
    return _with_images(hf.ConvNextForImageClassification(config), torch.channels_last)


def swin() -> Workload:
    config = hf.SwinConfig(depths=[2] * 4, drop_path_rate=0, num_labels=1000)
    return _with_images(hf.SwinForImageClassification(config))


MODELS: dict[str, Callable[[], Workload]] = {
    x.__name__: x for x in (gpt2, llama, gemma3, qwen3, qwen3_moe, t5, vit, resnet50)
}
# The others run only when they are named, and are no part of the eight's average.
ALL_MODELS = MODELS | {x.__name__: x for x in (bert, phi3, falcon, convnext, swin)}
# transformers can train these with `attn_implementation="flex_attention"`, which has no dropout.
WITH_FLEX_ATTENTION = {"llama", "gemma3", "qwen3", "qwen3_moe", "vit", "bert", "phi3"}
