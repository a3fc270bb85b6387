"""Undoes the repetition of key heads, so that attention reads each once, and saves each once.

A model repeats heads by `expand` and `reshape`, and may then transpose or cast the result. The
gradient goes back through the same steps, and is summed over the copies. `Repetition` finds both
chains, and applies their steps to the tensor that has each head once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from distfuse.pytorch.fx.fx_meta import RESHAPES, aten, example, have_one_shape, hint, is_native
from distfuse.pytorch.fx.nodes import NodeMaker, sole_user

_STEPS = (aten.permute.default, aten._to_copy.default, aten.mul.Scalar)


def changes_nothing(node: fx.Node) -> bool:
    """Whether the node's result has the shape and the elements of its first operand."""
    if node.target in (aten.alias.default, aten.clone.default):
        return True
    if node.target is aten.permute.default:
        return node.args[1] == [*range(example(node).ndim)]
    if node.target not in (*RESHAPES, aten.expand.default):
        return False
    return have_one_shape(example(node).shape, example(node.all_input_nodes[0]).shape)


@dataclass
class Repetition:
    """`source` has an axis of 1 at `dim`, whose copies become heads. Then come the `steps`."""

    source: fx.Node
    dim: int
    copies: int
    steps: list[fx.Node]
    is_merged: bool  # whether the axis before `dim` has the heads, and not this one alone

    @staticmethod
    def behind(node: fx.Node) -> Repetition | None:
        """Returns the repetition that gives a key or a value its heads, if there is one."""
        steps, dim = list[fx.Node](), 1
        while changes_nothing(node) or node.target in _STEPS:
            if node.target in _STEPS:
                steps.insert(0, node)
                dim = _permutation(node)[dim]
            node = node.all_input_nodes[0]
        if is_merged := node.target in RESHAPES:
            merged, node = example(node).shape, node.all_input_nodes[0]
            if not _merges(example(node).shape, merged, dim):
                return None
            while changes_nothing(node):
                node = node.all_input_nodes[0]
        if node.target is not aten.expand.default:
            return None
        source, dim, shape = node.all_input_nodes[0], dim + is_merged, example(node).shape
        if not have_one_shape(example(source).shape, (*shape[:dim], 1, *shape[dim + 1 :])):
            return None
        is_fixed = isinstance(shape[dim], int)
        return Repetition(source, dim, shape[dim], steps, is_merged) if is_fixed else None

    def sum_of(self, gradient: fx.Node) -> tuple[fx.Node, Repetition] | None:
        """Returns the node that sums a gradient over the copies, and the steps that lead to it."""
        steps, dim, node = list[fx.Node](), 1, sole_user(gradient)
        while node and (changes_nothing(node) or node.target in _STEPS):
            if node.target in _STEPS:
                steps.append(node)
                dim = _permutation(node).index(dim)
            node = sole_user(node)
        if node and self.is_merged:
            if node.target not in RESHAPES:
                return None
            if not _merges(example(node).shape, example(node.all_input_nodes[0]).shape, dim):
                return None
            node, dim = sole_user(node), dim + 1
        if not node or node.target is not aten.sum.dim_IntList or node.args[1:] != ([dim], True):
            return None
        if not have_one_shape([example(node.all_input_nodes[0]).shape[dim]], [self.copies]):
            return None
        return node, Repetition(gradient, dim, self.copies, steps, self.is_merged)

    def once(self, maker: NodeMaker, like: fx.Node) -> fx.Node:
        """Adds the nodes that give the key or the value with each head once."""
        x = self.source
        if self.is_merged and x.target is aten.unsqueeze.default and x.args[1] == self.dim:
            x = x.all_input_nodes[0]
        elif self.is_merged:
            x = maker.call(like, aten.squeeze.dim, x, self.dim)
        return self._stepped(maker, like, x)

    def summed(self, maker: NodeMaker, like: fx.Node, gradient: fx.Node) -> fx.Node:
        """Adds the nodes that give the sum over the copies, from the gradient of each head."""
        x = self._stepped(maker, like, gradient)
        return maker.call(like, aten.unsqueeze.default, x, self.dim) if self.is_merged else x

    def _stepped(self, maker: NodeMaker, like: fx.Node, x: fx.Node) -> fx.Node:
        for step in self.steps:
            x = maker.call(like, step.target, x, *step.args[1:], **step.kwargs)
        return x


def _permutation(step: fx.Node) -> list[int]:
    dims: Any = step.args[1] if step.target is aten.permute.default else range(4)
    return [d % 4 for d in dims]


def _merges(split: torch.Size, merged: torch.Size, dim: int) -> bool:
    """Whether the second shape is the first, with the axes `dim` and `dim + 1` as one."""
    if len(split) != len(merged) + 1:
        return False
    return have_one_shape((*split[:dim], split[dim] * split[dim + 1], *split[dim + 2 :]), merged)


def group_heads(
    qkv: list[fx.Node], gradients: Sequence[dict[int, fx.Node]], maker: NodeMaker, like: fx.Node
) -> dict[fx.Node, tuple[fx.Node, Repetition]]:
    """Puts a key and a value without repeated heads in `qkv`, if it can.

    For each of their gradients, it returns the sum over the copies and the steps that lead to it.
    """
    key, value = map(Repetition.behind, qkv[1:])
    if not key or not value or key.copies != value.copies:
        return {}
    pairs = [(x[k], found) for x in gradients for k, found in ((1, key), (2, value)) if k in x]
    sums = {item: total for item, found in pairs if (total := found.sum_of(item))}
    if len(sums) < len(pairs):
        return {}
    qkv[1:] = key.once(maker, like), value.once(maker, like)
    return sums


def are_operands(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Some kernels broadcast, or take keys and values with different numbers of heads."""
    if not all(is_native(x, q.device) and x.ndim == 4 and x.dtype is q.dtype for x in (q, k, v)):
        return False
    # Sizes that must be equal may have different symbols, which lowering then guards.
    return all(
        hint(m) == hint(n) for m, n in zip((q.shape[0], *k.shape[:3]), (k.shape[0], *v.shape))
    )
