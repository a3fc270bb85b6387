"""Keeps the captures of `generate` few: one for a prompt, and one for all further tokens.

Dynamo would first capture each with constant sizes, and again for a batch of one. `generate` is
sure to change its sizes, so they are symbolic from the start, and a batch's size may be 1.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, fx

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx.fx_meta import hint


@contextlib.contextmanager
def symbolic_from_the_start(arguments: Iterable[Tensor]) -> Iterator[None]:
    """Marks the batch and sequence axes of a call's plain arguments."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_torch.without_specialising_on_one())
        for x in arguments:
            # Models take another path for a single new token, so that length stays a constant.
            ones = {d for d in range(1, x.ndim) if x.shape[d] == 1}
            symbolic = {*range(x.ndim if x.ndim <= 2 else 1)} - ones
            stack.enter_context(_torch.marked(x, dynamic=symbolic, static=ones))
        yield


def guard_squeezes(module: fx.GraphModule) -> None:
    """Repairs the one operator whose result depends on a symbolic size not being 1.

    PyTorch assumes that without a guard. If the size is 1 now, the capture starts again.
    """
    parts = (x for x in module.modules() if isinstance(x, fx.GraphModule))
    for node in (node for part in parts for node in part.graph.nodes):
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        if name.startswith("squeeze"):
            shape = node.all_input_nodes[0].meta["example_value"].shape
            named = [d for d in pytree.tree_leaves((node.args, node.kwargs)) if type(d) is int]
            for size in [shape[d] for d in named] if named and shape else shape:
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    if hint(size) == 1:
                        _torch.capture_again_specialising_on_one()
                    else:
                        bool(size == 1)  # which leaves a guard
