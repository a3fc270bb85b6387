"""Finds a model's linear layers and embeddings, and the axes along which their parameters split.

A layer goes by the name that it has without PEFT's wrappers, so that plans and structure need not
know of them. It owns its LoRA matrices, and the copies that `modules_to_save` makes.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from torch import nn
from transformers.pytorch_utils import Conv1D

Axes = dict[nn.Parameter, int]  # the axis of each parameter that tensor parallelism shards

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?![^.])")
# LoRA adds `B @ A` to the weight. A factor is sharded on the side that it shares with the weight.
_LORA_OUTPUTS = ("lora_B", "lora_embedding_B", "lora_magnitude_vector")
_LORA_INPUTS = ("lora_A", "lora_embedding_A")


@dataclass(eq=False)
class Layer:
    """A map from `inputs` features to `outputs`. An embedding's inputs are its vocabulary."""

    name: str
    inputs: int
    outputs: int
    is_embedding: bool
    colwise: Axes = field(default_factory=dict)  # shards the outputs
    rowwise: Axes = field(default_factory=dict)  # shards the inputs

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", f".{name}")[1:]


def layers_of(model: nn.Module) -> dict[str, Layer]:
    """Returns the layers by their plain names, in the order in which the model made them."""
    layers: dict[str, Layer] = {}
    modules = dict(model.named_modules(remove_duplicate=False))
    wrappers = {plain_name(name): x for name, x in modules.items() if "base_layer" in _children(x)}
    in_adapters = tuple(f"{name}." for name in wrappers)
    for full_name, module in modules.items():
        name = plain_name(full_name)
        if name.startswith(in_adapters) or (side := _output_axis(module)) is None:
            continue
        weight, bias = module.get_parameter("weight"), getattr(module, "bias", None)
        new = Layer(name, weight.shape[1 - side], weight.shape[side], _is_embedding(module))
        layer = layers.setdefault(name, new)
        layer.colwise[weight], layer.rowwise[weight] = side, 1 - side
        if isinstance(bias, nn.Parameter):
            layer.colwise[bias] = 0
    for name in wrappers.keys() & layers.keys():
        for part, factors in _children(wrappers[name]).items():
            if part in _LORA_OUTPUTS:
                layers[name].colwise |= dict.fromkeys(factors.parameters(), 0)
            elif part in _LORA_INPUTS:
                layers[name].rowwise |= {x: 1 for x in factors.parameters() if x.ndim == 2}
    return layers


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return dict(module.named_children())


def _is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding)


def _output_axis(module: nn.Module) -> int | None:
    """Returns the axis of a layer's weight that its outputs lie along, or None if it is none."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or weight.ndim != 2:
        return None
    if isinstance(module, nn.Linear):  # A quantised weight is packed into another shape.
        return 0 if weight.shape == (module.out_features, module.in_features) else None
    return 1 if isinstance(module, Conv1D | nn.Embedding) else None
