"""Flattens a nested value into its tensors and a `TreeDef`, and rebuilds it around other tensors.

runner.py and capture.py use it on a model's arguments and results. Unlike a pytree, it reaches into
any object that can be pickled, such as a key-value cache. It only ever loads pickles that this
process has just made.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from distfuse.ir.errors import ArgumentError
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor

_TENSORS = (torch.Tensor, DistributedTensor)
_SHARED = (torch.nn.Module, FunctionType, MethodType, type)


class TreeDef(NamedTuple):
    """The structure of a value. It is equal for values that differ in their tensors alone."""

    pickled: bytes
    shared: tuple[object, ...]  # modules, functions and classes, which are kept by reference

    def unflatten(self, tensors: Sequence[Any]) -> Any:
        shared = self.shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, position: int) -> Any:
                return tensors[position] if position >= 0 else shared[~position]

        return Unpickler(io.BytesIO(self.pickled)).load()


def flatten(value: object) -> tuple[TreeDef, list[Any]]:
    tensors: list[Any] = []
    shared: list[object] = []
    positions: dict[int, int] = {}

    def position(x: object, among: list[Any]) -> int:
        if id(x) not in positions:
            positions[id(x)] = len(among)
            among.append(x)
        return positions[id(x)]

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: object) -> int | None:
            if isinstance(x, _TENSORS):
                return position(x, tensors)
            return ~position(x, shared) if isinstance(x, _SHARED) else None

    try:
        Pickler(buffer := io.BytesIO()).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ArgumentError(
            f"A parallelised model's arguments and results must be copyable: {error}."
        ) from error
    return TreeDef(buffer.getvalue(), tuple(shared)), tensors


def contents(x: object) -> list[Any] | dict[Any, Any] | None:
    """Returns the list or dictionary through which a callee could change an argument, if any."""
    if isinstance(x, list | dict):
        return x
    return None if isinstance(x, _TENSORS) or callable(x) else getattr(x, "__dict__", None)


def differs(value: object, structure: TreeDef, tensors: Sequence[Any]) -> bool:
    """Returns whether the value has changed since `flatten` gave this structure and tensors."""
    now, held = flatten(value)
    return now != structure or [*map(id, held)] != [*map(id, tensors)]


def overwrite(container: Any, source: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(source)
