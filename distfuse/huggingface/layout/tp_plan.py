"""Reads what a `transformers` model says of itself: its `tp_plan`, and its vocabulary's layers.

A style says how a weight is sharded, and what to do with the layer's input and output. Only the
first matters here, since the partitioner derives the rest. So `packed_colwise` and
`colwise_gather_output` are `colwise`, and a style that is neither that nor `rowwise` replicates.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping

from torch import nn
from transformers import PreTrainedModel

from distfuse.huggingface.layout.layers import Axes, Layer, plain_name


def styles_of(model: nn.Module) -> dict[str, str]:
    """Returns the style of each module and parameter that a plan names, by its plain name."""
    styles: dict[str, str] = {}
    for prefix, part in _pretrained(model):
        plan = part.tp_plan or {}
        for name, _ in (*part.named_modules(), *part.named_parameters()):
            name = plain_name(name)
            if style := plan.get(name) or plan.get(re.sub(r"(?<=\.)\d+(?![^.])", "*", name)):
                styles.setdefault(f"{prefix}.{name}".removeprefix("."), style)
    return styles


def planned(model: nn.Module, layers: Mapping[str, Layer], styles: Mapping[str, str]) -> Axes:
    axes: Axes = {}
    for name, layer in layers.items():
        style = styles.get(name) or styles.get(f"{name}.weight", "")
        axes |= layer.colwise if "colwise" in style else layer.rowwise if "rowwise" in style else {}
    # A plan may also name a bare parameter, such as the experts' [experts, outputs, inputs].
    for name, x in model.named_parameters():
        name = plain_name(name)
        if x.ndim and name.rpartition(".")[0] not in layers:
            if "colwise" in (style := styles.get(name, "")):
                axes[x] = max(x.ndim - 2, 0)
            elif "rowwise" in style and x.ndim > 1:
                axes[x] = x.ndim - 1
    return axes


def vocabulary_layers(model: nn.Module, layers: Mapping[str, Layer]) -> list[Layer]:
    """Returns the token embeddings, and the linear layers that give logits for those tokens."""
    names = {module: plain_name(name) for name, module in model.named_modules()}
    found = []
    for _, part in _pretrained(model):
        for is_input, get in (True, part.get_input_embeddings), (False, part.get_output_embeddings):
            with contextlib.suppress(NotImplementedError, AttributeError):  # It has no tokens.
                layer = layers.get(names.get(get(), ""))
                if layer and layer.is_embedding == is_input:
                    found.append(layer)
    return found


def _pretrained(model: nn.Module) -> Iterator[tuple[str, PreTrainedModel]]:
    """The model and its parts that have a config of their own, the outermost first."""
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            yield plain_name(name), module
