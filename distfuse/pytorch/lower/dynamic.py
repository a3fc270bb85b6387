"""Tells the runtime which of a graph's sizes PyTorch has made symbolic, and how they are related.

A backward pass may take a [4, s, 64] tensor, a [4 * s, 64] one and a mask of length s + 1. With one
symbol for all three, reshapes between them are plain index arithmetic, and one plan serves every s.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from distfuse.ir.expr import Int
from distfuse.ir.guards import Guards
from distfuse.pytorch.fx.fx_meta import example
from distfuse.pytorch.fx.sizes import SymbolicSizes

# A smaller graph is quick to plan again, so it is left to get the best kernels for each size.
_MIN_NODES = 50


def dynamic_sizes(graph: fx.Graph, inputs: Sequence[fx.Node]) -> dict[tuple[int, int], Int]:
    """Returns `Definition.dynamic_sizes`."""
    if len(graph.nodes) < _MIN_NODES:
        return {}
    found, sizes, guards = dict(_symbolic(inputs)), SymbolicSizes(), Guards()
    # Plain symbols come first. An expression that cannot be built from them gets its own.
    for x in sorted(found.values(), key=lambda x: not x.node.expr.is_Symbol):
        if not sizes.can_express(x):
            sizes.bind(x, guards.size(None).expr)
    return {place: sizes(x) for place, x in found.items()}


def _symbolic(inputs: Sequence[fx.Node]) -> Iterator[tuple[tuple[int, int], Any]]:
    for position, fake in enumerate(map(example, inputs)):
        is_dense = isinstance(fake, torch.Tensor) and fake.layout is torch.strided
        for axis, x in enumerate(fake.shape if is_dense else [fake]):
            if isinstance(x, torch.SymInt) and not x.node.expr.is_Integer:
                yield (position, axis), x
