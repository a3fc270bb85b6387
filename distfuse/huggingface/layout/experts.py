"""Finds the parameters that stack a layer's experts, and the axes along which they split."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from distfuse.huggingface.layout.layers import Axes


def stacked_experts(model: nn.Module) -> list[nn.Parameter]:
    """Returns the parameters whose first axis runs over experts."""
    return [x for _, parameters in _layers(model) for x in parameters]


def within_experts(model: nn.Module) -> Axes:
    """Returns the axes of tensor parallelism, by which each expert is sharded like an MLP."""
    axes: Axes = {}
    for module, parameters in _layers(model):
        *firsts, last = (x for x in parameters if x.ndim == 3)
        inputs = 1 if _is_transposed(module, firsts[0], last) else 2
        axes |= {**dict.fromkeys(firsts, 3 - inputs), last: inputs}
        # A bias follows its matrix, and the last one's is added after the ranks' sum.
        before = parameters[: [*map(id, parameters)].index(id(last))]
        width = firsts[0].shape[3 - inputs]
        axes |= {x: 1 for x in before if x.shape[1:] == (width,)}
    return axes


def _layers(model: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """The modules with equally many matrices in several parameters, and their stacks."""
    for module in model.modules():
        own = [*module.parameters(recurse=False)]
        matrices = [x for x in own if x.ndim == 3 and min(x.shape) > 1]
        if len(matrices) > 1 and len({len(x) for x in matrices}) == 1:
            yield module, [x for x in own if x.ndim > 1 and len(x) == len(matrices[0])]


def _is_transposed(module: nn.Module, first: nn.Parameter, last: nn.Parameter) -> bool:
    """Whether the matrices are [inputs, outputs]. Square ones cannot tell, but the module may."""
    by_shapes = first.shape[1] == last.shape[2] and first.shape[2] != last.shape[1]
    return bool(getattr(module, "is_transposed", by_shapes))
