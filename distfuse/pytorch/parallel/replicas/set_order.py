"""Makes a model's sets of strings iterate in the first rank's order.

Each process hashes strings with a seed of its own. So a `forward` that loops over such a set, as
Gemma 4's does over its kinds of layers, would be another program on each rank. A set that `forward`
itself makes needs nothing, since Dynamo keeps it in the order of insertion.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import nn

from distfuse.ir.placement import Mesh
from distfuse.pytorch.parallel.references import REGISTRIES
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank

# A module's attributes, the name of a set among them, and its order.
Noted = tuple[dict[str, Any], str, tuple[str, ...]]

_ORDERS = "_distfuse_set_orders"  # a module's attribute, by the names of its sets
_WHAT = "parallelize, for the order of the model's sets"
_WRITES = """add clear discard pop remove update difference_update intersection_update
    symmetric_difference_update __iand__ __ior__ __isub__ __ixor__"""


class SetInOrder(set[str]):
    """It iterates in `order`. Elements that the given order lacks come last, sorted."""

    def __init__(self, elements: Iterable[str] = (), order: Iterable[str] = ()) -> None:
        super().__init__(elements)
        self.follow(order)

    def follow(self, order: Iterable[str]) -> None:
        kept = [x for x in order if x in self]
        self.order = (*kept, *sorted(set.difference(self, kept), key=repr))

    def __iter__(self) -> Iterator[str]:
        return iter(self.order)


def _outside_graphs(name: str) -> Any:
    """Makes a write a graph break, since Dynamo does not replay those to a subclass of `set`."""

    def write(self: SetInOrder, *args: Any) -> Any:
        if name == "pop" and self:  # Every rank must get the same one.
            set.remove(self, result := self.order[0])
        else:
            result = getattr(set, name)(self, *args)
        self.follow(self.order)
        return result

    return torch.compiler.disable(write)


for _name in _WRITES.split():
    setattr(SetInOrder, _name, _outside_graphs(_name))


def follow_first_rank(model: nn.Module, mesh: Mesh) -> None:
    """Notes the first rank's order of each set of several strings. All ranks must call it."""
    if len(mesh.ranks) == 1:
        return
    found = {
        f"{prefix}.{key}": (module, key, x)
        for prefix, module in model.named_modules()
        for key, x in vars(module).items()
        if key not in REGISTRIES and _is_of_strings(x)
    }
    orders = _from_first_rank({name: [*x] for name, (_, _, x) in found.items()}, mesh)
    for name, (module, key, x) in found.items():
        if len(order := orders.get(name, ())) > 1 and {*order} == x:
            vars(module).setdefault(_ORDERS, {})[key] = (*order,)


def held_by(modules: Iterable[nn.Module]) -> list[Noted]:
    tables = (vars(module) for module in modules)
    return [(x, key, order) for x in tables for key, order in x.get(_ORDERS, {}).items()]


@contextlib.contextmanager
def in_order(noted: Iterable[Noted]) -> Iterator[None]:
    """Gives the modules ordered copies, for one call: the script or a config may hold the sets too.

    Even the first rank gets copies, since Dynamo may break its graph elsewhere for a subclass.
    """
    copies: dict[int, tuple[SetInOrder, set[str]]] = {}  # Modules may share a set.
    swapped = []
    for table, key, order in noted:
        if _is_of_strings(own := table.get(key)):
            table[key], _ = copies.setdefault(id(own), (SetInOrder(own, order), {*own}))
            swapped.append((table, key, own))
    try:
        yield
    finally:
        for table, key, own in swapped:  # What `forward` has changed or assigned is kept.
            copy, before = copies[id(own)]
            own -= before - copy
            own |= copy - before
            if table.get(key) is copy:
                table[key] = own


def _is_of_strings(x: object) -> TypeGuard[set[str]]:
    return type(x) is set and {*map(type, x)} == {str}


def _from_first_rank(own: Any, mesh: Mesh) -> Any:
    text = json.dumps(own).encode()
    size = int(from_first_rank(torch.tensor([len(text)], device="cpu"), mesh, _WHAT))
    data = torch.frombuffer(bytearray(text.ljust(size)[:size]), dtype=torch.uint8)
    return json.loads(bytes(from_first_rank(data, mesh, _WHAT).tolist()))
