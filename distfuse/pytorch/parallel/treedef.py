"""Takes the tensors out of nested values, and puts others in their place.

Unlike a pytree it reaches into any object that could be copied, such as a key-value cache. The
pickles are only ever ones that this process has just made.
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
    """Equal for values that differ in their tensors alone."""

    pickled: bytes
    shared: tuple[object, ...]  # what is not copied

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
    """What a callee could change of an argument, other than tensors' data."""
    if isinstance(x, list | dict):
        return x
    return None if isinstance(x, _TENSORS) or callable(x) else getattr(x, "__dict__", None)


def differs(value: object, structure: TreeDef, tensors: Sequence[Any]) -> bool:
    """From what `flatten` made of it earlier."""
    now, held = flatten(value)
    return now != structure or [*map(id, held)] != [*map(id, tensors)]


def overwrite(container: Any, source: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(source)
