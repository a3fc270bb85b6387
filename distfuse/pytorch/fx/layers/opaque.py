"""A custom operator that stands for nodes which are traced elsewhere.

It has no kernel. While tracing, it returns new tensors that are laid out like given examples.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

torch.library.define("distfuse::opaque", "(int id, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
OPAQUE = torch.ops.distfuse.opaque.default
fx.node.has_side_effect(OPAQUE)  # It may hide an assertion.

_IDS = itertools.count()


class Opaque:
    """What an `OPAQUE` node stands for. The node holds only its id, so its maker must keep it."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        self.id, self.examples = next(_IDS), examples
        _BY_ID[self.id] = self

    def __call__(self, operands: Sequence[Any]) -> list[Tensor]:
        """Traces the node. Among the operands, the tensors come before the sizes."""
        tensors = [x for x in operands if isinstance(x, Tensor)]
        results: list[Tensor] = OPAQUE(self.id, tensors, operands[len(tensors) :])
        return results


_BY_ID = weakref.WeakValueDictionary[int, Opaque]()


def meaning_of(node: fx.Node) -> Opaque:
    return _BY_ID[node.args[0]]  # type: ignore[index]


def operands_of(node: fx.Node) -> list[Any]:
    return [*node.args[1], *node.args[2]]  # type: ignore[misc]


def _like_examples(id: int, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    return [*map(_new_like, _BY_ID[id].examples)]


def _new_like(x: Tensor) -> Tensor:
    if statically_known_true(x.storage_offset() == 0):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    storage = x.new_empty(x.untyped_storage().nbytes() // x.element_size())
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


torch.library.register_fake(OPAQUE, _like_examples)
