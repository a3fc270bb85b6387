"""Turns the random operators of an FX graph into pure functions of a seed and an offset.

It runs before the partition (min_cut.py). The backward pass can then recompute a dropout mask from
two saved integers, and the numbers do not depend on how a tensor is sharded.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from distfuse import _torch
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import aten, device_of, example

_IS_NORMAL = {
    aten.rand.default: False,
    aten.rand_like.default: False,
    aten.randn.default: True,
    aten.randn_like.default: True,
}


def functionalise(graph: fx.Graph) -> None:
    """Replaces `rand` and `randn` nodes by `DRAW` nodes that share one `GENERATOR`, in place."""
    device = device_of(graph)
    draws = [node for node in graph.nodes if node.target in _IS_NORMAL and _can_draw(node, device)]
    if not draws:
        return
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        state = graph.call_function(markers.GENERATOR, (len(draws),), {"device": device})
        seed_and_offset = [graph.call_function(operator.getitem, (state, k)) for k in range(2)]
    with _torch.detect_fake_mode(example(draws[0])):
        state.meta["val"] = markers.GENERATOR(len(draws), device=device)
    for part, fake in zip(seed_and_offset, example(state)):
        part.meta["val"] = fake
    for step, node in enumerate(draws):
        size = node.args[0] if isinstance(node.args[0], list | tuple) else example(node).shape
        node.args = (
            *seed_and_offset,
            step,
            _IS_NORMAL[node.target],
            list(size),
            example(node).dtype,
        )
        node.target, node.kwargs = markers.DRAW, {}


def _can_draw(node: fx.Node, device: torch.device) -> bool:
    x = example(node)
    has_sizes = isinstance(node.args[0], list | tuple) or all(type(n) is int for n in x.shape)
    return has_sizes and x.device == device and x.dtype in (torch.float32, torch.float64)
