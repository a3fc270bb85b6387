"""Finds attention and MLPs from the order and the shapes of a block's linear layers.

Both are *branches* off the residual stream: some layers read the stream, and a last one maps what
they gave back to its width. In a BERT layer of width 768 there are two:

    query, key, value: 768 -> 768, output: 768 -> 768
    intermediate: 768 -> 3072, output: 3072 -> 768

Running the model would show the dataflow itself, but that needs inputs, which differ from one model
to the next, and values, which a model on the meta device lacks.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from distfuse.huggingface.layout.experts import stacked_experts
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
    modules: dict[str, list[Layer]] = {}
    for layer in layers:
        modules.setdefault(layer.parent, []).append(layer)
    pending: list[Layer] = []
    for k, layer in enumerate(layers):
        siblings = modules[layer.parent]
        later = siblings[siblings.index(layer) + 1 :]
        # Square layers all look like a branch's end, so the last in a module is taken for it. If
        # one more follows alone in its module, as in BERT, then that is.
        alone = [x for x in layers[k + 1 : k + 2] if len(modules[x.parent]) == 1]
        rivals = [*later, *(x for x in alone if _shape(x) == _shape(layer) == _shape(x)[::-1])]
        if not _ends(pending, layer) or any(_ends(pending, x) for x in rivals):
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


def transformer_blocks(model: nn.Module, blocks: Mapping[str, list[Branch]]) -> list[str]:
    """Returns the innermost blocks with several branches. Their outputs are [batch, sequence, ...].

    Stacked experts count as a branch. That leaves out one expert, a stage of several blocks, and a
    block whose images have channels first.
    """
    several = [
        name
        for name, branches in blocks.items()
        if len(branches) > 1 or stacked_experts(model.get_submodule(name))
    ]
    return [
        name
        for name in several
        if not any(other.startswith(f"{name}.") for other in several)
        and not any(isinstance(x, nn.Conv2d) for x in model.get_submodule(name).modules())
    ]
