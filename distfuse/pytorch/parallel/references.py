"""Updates a model's other references to its tensors, as in `self.decayed = [self.weight]`.

`parallelize` replaces the tensors that the modules have registered, and so does a call that uses
stand-ins. A list that kept the old ones would read stale values, and lose their gradients.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

REGISTRIES = frozenset(vars(nn.Module()))
_IMMUTABLE = (tuple, frozenset)


class References:
    """The plain attributes that hold one of `tensors` or its `id`, in containers of any depth."""

    def __init__(self, modules: Iterable[nn.Module], tensors: Iterable[Tensor]) -> None:
        ids = {*map(id, tensors)}
        self._attributes = [
            (vars(module), name)
            for module in modules
            for name, value in vars(module).items()
            if name not in REGISTRIES and _holds(value, ids, set())
        ]

    def replace(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Puts the second tensor of each pair wherever the first is."""
        if self._attributes:
            new = {id(old): x for old, x in pairs}
            for table, name in self._attributes:
                if name in table:
                    table[name] = _replaced(table[name], new, set())


def _holds(x: object, ids: Container[int], seen: set[int]) -> bool:
    if isinstance(x, (list, set, dict, *_IMMUTABLE)) and id(x) not in seen:
        seen.add(id(x))
        parts = (*x, *x.values()) if isinstance(x, dict) else x
        return any(_holds(y, ids, seen) for y in parts)
    return (x if type(x) is int else id(x)) in ids


def _replaced(x: Any, new: Mapping[int, Tensor], seen: set[int]) -> Any:
    """Changes a mutable container in place, since the script or `forward` may hold it too."""
    if type(x) is int and x in new:
        return id(new[x])
    if id(x) in new:
        return new[id(x)]
    if id(x) in seen or not _holds(x, new, set()):
        return x
    if isinstance(x, _IMMUTABLE):
        make = getattr(x, "_make", type(x))  # A named tuple's class takes no iterable.
        return make(_replaced(y, new, seen) for y in x)
    seen.add(id(x))
    parts: Any = [_replaced(y, new, seen) for y in x]
    if isinstance(x, dict):
        parts = dict(zip(parts, (_replaced(y, new, seen) for y in x.values())))
    x.clear()
    (x.extend if isinstance(x, list) else x.update)(parts)
    return x
