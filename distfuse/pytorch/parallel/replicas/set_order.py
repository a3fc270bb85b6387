"""Makes a model's sets of strings iterate in the first rank's order.

Each process hashes strings with a seed of its own. So a `forward` that loops over such a set, as
Gemma 4's does over its kinds of layers, would be another program on each rank. A set that `forward`
itself makes needs nothing, since Dynamo keeps it in the order of insertion.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from distfuse.ir.placement import Mesh
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank

_WHAT = "parallelize, for the order of the model's sets"


class SetInOrder(set[str]):
    """It iterates in `order`, for as long as it has just those elements."""

    order: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[str]:
        kept = [x for x in self.order if x in self]
        return iter(kept if len(kept) == len(self) else sorted(set(self)))


def follow_first_rank(model: nn.Module, mesh: Mesh) -> None:
    """Replaces each module's sets of several strings. All ranks must call it.

    Even the first rank's are replaced, since Dynamo may break its graph elsewhere for a subclass.
    """
    if len(mesh.ranks) == 1:
        return
    found = {
        f"{prefix}.{key}": (module, key, x)
        for prefix, module in model.named_modules()
        for key, x in vars(module).items()
        if type(x) is set and {*map(type, x)} == {str}
    }
    orders = _from_first_rank({name: [*x] for name, (_, _, x) in found.items()}, mesh)
    made: dict[int, SetInOrder] = {}  # Modules may share a set.
    for name, (module, key, x) in found.items():
        if len(order := orders.get(name, ())) > 1 and {*order} == x:
            vars(module)[key] = new = made.setdefault(id(x), SetInOrder(x))
            new.order = (*order,)


def _from_first_rank(own: Any, mesh: Mesh) -> Any:
    text = json.dumps(own).encode()
    size = int(from_first_rank(torch.tensor([len(text)], device="cpu"), mesh, _WHAT))
    data = torch.frombuffer(bytearray(text.ljust(size)[:size]), dtype=torch.uint8)
    return json.loads(bytes(from_first_rank(data, mesh, _WHAT).tolist()))
