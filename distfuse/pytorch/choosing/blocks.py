"""Divides a model into blocks, finds the equal ones, and leaves some of those out for a while.

A *block* is a submodule whose output may be annotated and whose activations may be recomputed: a
layer of a list, or an outermost submodule beside such lists, as an embedding is. Layers are equal
if they are in one list, and have the same classes and the same parameters' shapes.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from distfuse import _torch


@dataclass(frozen=True, eq=False)
class Group:
    """Equal blocks, or one that has no equal. It goes by the name of the first."""

    name: str
    parent: nn.Module
    members: tuple[nn.Module, ...]


class Blocks:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._uses = Counter(x for _, x in model.named_parameters(remove_duplicate=False))
        self.groups = [*self._groups_in(model, "")]
        self.repeated = [x for x in self.groups if len(x.members) > 2]  # These may be shortened.
        self.group_of = {x: group for group in self.groups for x in group.members}
        names = {x: name for name, x in model.named_parameters()}
        # A parameter goes by the name of its counterpart in the first block of its group.
        self.first_name = names | {
            x: names[first]
            for group in self.groups
            for member in group.members
            for x, first in zip(member.parameters(), group.members[0].parameters())
        }
        self.copies = Counter(self.first_name.values())

    def _groups_in(self, parent: nn.Module, prefix: str) -> Iterator[Group]:
        alike: dict[Hashable, dict[str, nn.Module]] = {}
        for name, child in parent.named_children():
            if next(child.parameters(), None) is not None:
                alike.setdefault(self._likeness(parent, child), {})[prefix + name] = child
        for members in alike.values():
            name, first = next(iter(members.items()))
            inner = [*self._groups_in(first, f"{name}.")] if len(members) == 1 else []
            is_called = not isinstance(first, nn.ModuleList | nn.ModuleDict)
            if len(members) == 1 and (not is_called or any(x.members[1:] for x in inner)):
                yield from inner
            else:
                yield Group(name, parent, (*members.values(),))

    def _likeness(self, parent: nn.Module, child: nn.Module) -> Hashable:
        """A bare layer of a `Sequential` is only a part of what repeats, so it equals no other."""
        is_listed = isinstance(parent, nn.ModuleList | nn.Sequential)
        is_bare = isinstance(parent, nn.Sequential) and next(child.children(), None) is None
        own = Counter(x for _, x in child.named_parameters(remove_duplicate=False))
        if not is_listed or is_bare or any(self._uses[x] > n for x, n in own.items()):
            return child
        classes = ((name, type(x)) for name, x in child.named_modules())
        return repr([*classes, *((x.shape, x.dtype, x.requires_grad) for x in own)])

    def present(self) -> dict[str, nn.Module]:
        """Returns the blocks by the names that they have now."""
        return {name: x for name, x in self.model.named_modules() if x in self.group_of}

    @contextlib.contextmanager
    def shortened(self, lengths: Mapping[Group, int]) -> Iterator[None]:
        """Keeps only so many of the first blocks of these groups in their lists."""
        dropped = {x for group, length in lengths.items() for x in group.members[length:]}
        tables = map(_torch.module_table, dict.fromkeys(group.parent for group in lengths))
        originals = [(table, {**table}) for table in tables]
        try:
            for table, original in originals:
                kept = [(key, x) for key, x in original.items() if x not in dropped]
                table.clear()
                table.update(
                    (str(k) if key.isdigit() else key, x) for k, (key, x) in enumerate(kept)
                )
            yield
        finally:
            for table, original in originals:
                table.clear()
                table.update(original)
