"""Finds attention and MLPs from the order and the shapes of a block's linear layers.

Both are *branches* off the residual stream: some layers read the stream, and a last one maps what
they gave back to its width. In a BERT layer of width 768 there are two:

    query, key, value: 768 -> 768, output: 768 -> 768
    intermediate: 768 -> 3072, output: 3072 -> 768

Running the model would show the dataflow itself, but that needs inputs, which differ from one model
to the next, and values, which a model on the meta device lacks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from distfuse.huggingface.layout.layers import Layer, plain_name


@dataclass(frozen=True)
class Branch:
    first: list[Layer]  # column-parallel
    last: Layer  # row-parallel


def blocks_of(model: nn.Module, layers: Mapping[str, Layer]) -> dict[str, list[Branch]]:
    """Returns the branches in each item of a list of modules. Blocks may lie within blocks."""
    inside: dict[str, list[Layer]] = {
        f"{name}.{key}": []
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and name == plain_name(name)
        for key, _ in module.named_children()
    }
    for layer in layers.values():
        name = layer.name
        while not layer.is_embedding and (name := name.rpartition(".")[0]):
            if name in inside:
                inside[name].append(layer)
    return {name: found for name, x in inside.items() if (found := [*_branches(x)])}


def _branches(layers: Sequence[Layer]) -> Iterator[Branch]:
    siblings = Counter(layer.parent for layer in layers)
    pending: list[Layer] = []
    for k, layer in enumerate(layers):
        if not _ends(pending, layer):
            pending.append(layer)
            continue
        # Among square layers the shapes tell nothing, so the last of a module ends the branch,
        # unless one follows that is alone in its module.
        later = [x for x in layers[k + 1 :] if x.parent == layer.parent]
        alone = [x for x in layers[k + 1 : k + 2] if siblings[x.parent] == 1]
        if _is_square(layer) and any(_shape(x) == _shape(layer) for x in (later or alone)[:2]):
            pending.append(layer)
            continue
        widest = [x for x in pending if x.outputs >= layer.inputs]
        # Keys and values may be narrower than the queries beside them. A router stands apart.
        parents = {x.parent for x in widest}
        first = [x for x in pending if x.parent in parents and x.inputs == layer.outputs]
        first += [x for x in widest if x not in first and x.outputs == layer.inputs]
        # A gated MLP may make its second projection last.
        first += [x for x in later if len(later) == 1 and _shape(x) == _shape(layer)[::-1]]
        yield Branch(first, layer)
        pending = []


def _ends(pending: Sequence[Layer], layer: Layer) -> bool:
    """Whether the layer may take what an earlier one gives, and return to that one's width."""
    return any(x.inputs == layer.outputs and x.outputs >= layer.inputs for x in pending)


def _shape(layer: Layer) -> tuple[int, int]:
    return layer.inputs, layer.outputs


def _is_square(layer: Layer) -> bool:
    return layer.inputs == layer.outputs
