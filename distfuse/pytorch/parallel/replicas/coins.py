"""Leaves single random numbers to PyTorch's generator, in a graph that Python may branch on.

Our kernels draw other numbers than PyTorch's. For a coin such as stochastic depth's
`torch.rand(()) < p`, that would make a seeded run take other branches than the eager model does.
The ranks' generators are in step wherever there is a graph break (generators.py).
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor, fx

_FACTORIES = (torch.rand, torch.randn, torch.randint)
_COINS: list[Callable[[], Tensor]] = []  # An operator cannot take a function, so it takes an index.


@torch.library.custom_op("distfuse::coin", mutates_args=())
def _coin(number: int) -> Tensor:
    return _COINS[number]()


@_coin.register_fake
def _(number: int) -> Tensor:
    return _COINS[number]()


def leave_to_pytorch(module: fx.GraphModule) -> None:
    """Hides each such draw of Dynamo's graph in an operator, which becomes a fallback op."""
    for node in module.graph.nodes:
        is_constant_draw = node.target in _FACTORIES and not node.all_input_nodes
        if is_constant_draw and node.meta["example_value"].numel() == 1:
            _COINS.append(functools.partial(node.target, *node.args, **node.kwargs))
            node.target = torch.ops.distfuse.coin.default
            node.args = (len(_COINS) - 1,)
            node.kwargs = {}
            module.recompile()
