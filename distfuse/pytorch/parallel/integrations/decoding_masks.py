"""Moves the making of each token's attention mask from transformers' `generate` into the model.

For a static cache, `generate` expands the padding mask to four axes in eager PyTorch, so that the
model sees one shape. That takes the host half as long as a small model's whole CUDA graph. Padding
the mask to the cache's length gives one shape too, and the expansion then joins the graph.
"""

from __future__ import annotations

import sys
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from distfuse import _dynamo

_HOOK = "create_masks_for_generate"  # `generate` looks for it on the model


def install(module: nn.Module) -> None:
    """Leaves alone a model that makes masks in its own way, or has more than a text decoder."""
    if "transformers" in sys.modules and not hasattr(module, _HOOK):
        config: Any = getattr(module, "config", None)
        is_text = hasattr(config, "get_text_config") and config.get_text_config() is config
        if is_text and not config.is_encoder_decoder:
            vars(module)[_HOOK] = _mask_for_the_model


def _mask_for_the_model(attention_mask: Tensor | None, **options: Any) -> Any:
    from transformers import StaticLayer, masking_utils

    layers = options["cache" if "cache" in options else "past_key_values"].layers
    lengths = {x.max_cache_len if type(x) is StaticLayer else 0 for x in layers}
    if (
        len(lengths) == 1
        and (length := lengths.pop())
        and options["position_ids"] is not None  # or the model might count them in the mask
        and options.get("block_sequence_ids") is None
        and options["config"]._attn_implementation in ("sdpa", "eager")
    ):
        if attention_mask is None:
            return None
        padded = F.pad(attention_mask, (0, length - attention_mask.shape[1]))
        _dynamo.mark_static(padded, 1)
        return padded
    return masking_utils.create_masks_for_generate(attention_mask=attention_mask, **options)
