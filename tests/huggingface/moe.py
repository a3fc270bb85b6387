"""Tiny mixtures of experts from transformers, for test_experts.py."""

import torch
import transformers as hf

from tests.pytorch.models import VOCABULARY

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "use_cache": False,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
_SHARED = {"moe_intermediate_size": 24, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4, "v_head_dim": 8}
# Each kind's name for the number of experts, and its other options.
KINDS = {
    "mixtral": ("num_local_experts", _BALANCED),
    "qwen3_moe": ("num_experts", _BALANCED | {"moe_intermediate_size": 24}),
    "deepseek_v3": (
        "n_routed_experts",
        _SHARED | _LATENT | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8},
    ),
    "gpt_oss": ("num_local_experts", _BALANCED | {"head_dim": 8, "sliding_window": 4}),
    "olmoe": ("num_experts", _BALANCED),
    "qwen2_moe": (
        "num_experts",
        _BALANCED | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 16},
    ),
    "glm4_moe": ("n_routed_experts", _SHARED | {"head_dim": 8}),
    "granitemoe": ("num_local_experts", _BALANCED),
}


def mixture(kind, experts=8, **options):
    name, own = KINDS[kind]
    config = hf.AutoConfig.for_model(kind, **_COMMON | own | {name: experts} | options)
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for x in model.parameters():  # Some routers and biases start as zeros.
            x.add_(torch.randn_like(x) * 0.1)
    return model
