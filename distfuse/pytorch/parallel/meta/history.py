"""What is known of meta tensors: the calls that made and wrote each storage, and in what order.

recording.py fills these records in, and replay.py and initialisation.py read them. They refer to no
meta tensor and no module, so they keep nothing alive.
"""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from distfuse._torch import pytree

CLOCK = itertools.count()
_COPIES = {"to", "clone", "contiguous", "type", "half", "bfloat16", "float", "double"}
_NOTES = "_meta_notes"


@dataclass(eq=False)
class History:
    """The calls that made and wrote one storage. One that `torch.empty` made starts with none."""

    dtype: torch.dtype
    nbytes: int
    is_complete: bool  # It is false if the storage was made while nothing was recorded.
    born: int = field(default_factory=CLOCK.__next__)
    calls: list[Call] = field(default_factory=list)
    version: int = 0  # the highest that a recorded write has left on a tensor


_HISTORIES = weakref.WeakKeyDictionary[torch.UntypedStorage, History]()


@dataclass(frozen=True)
class View:
    """A meta tensor, as a place in a storage."""

    history: History
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(x: Tensor, *, is_new: bool = False) -> View:
        storage = x.untyped_storage()
        if (history := _HISTORIES.get(storage)) is None:
            history = _HISTORIES[storage] = History(x.dtype, 0, is_complete=is_new)
        history.nbytes = max(history.nbytes, storage.nbytes())
        return View(history, x.dtype, x.shape, x.stride(), int(x.storage_offset()))

    def lineage(self) -> Iterator[View]:
        """Yields this view, the one that it is a cast or a copy of, and so on."""
        yield self
        for call in self.history.calls[:1]:
            is_copy = name_of(call.function) in _COPIES and call.results == (self,)
            if is_copy and isinstance(source := call.args[0], View):
                yield from source.lineage()


@dataclass(frozen=True, eq=False)
class Call:
    """A call of a PyTorch function, with a `View` in the place of each meta tensor."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]  # None where a result has no new storage
    default_dtype: torch.dtype
    is_in_initialiser: bool
    time: int = field(default_factory=CLOCK.__next__)

    def histories(self) -> list[History]:
        leaves = pytree.tree_leaves((self.args, self.kwargs, self.results))
        return [x.history for x in leaves if isinstance(x, View)]


def name_of(function: object) -> str:
    return getattr(function, "__name__", "")


def is_known(x: Tensor) -> bool:
    return x.untyped_storage() in _HISTORIES


def ancestry(views: Iterable[View]) -> list[History]:
    """Returns the views' histories, and all those that their values may depend on."""
    found = [*dict.fromkeys(view.history for view in views)]
    seen = {*found}
    for history in found:
        for other in (x for call in history.calls for x in call.histories() if x not in seen):
            seen.add(other)
            found.append(other)
    return found


@dataclass
class Notes:
    """What was seen of one module. They are kept on the module, so that its copies have them too.

    An initialiser, such as `reset_parameters`, is in `finished` if it wrote to a meta tensor. One
    that was called but wrote nothing has skipped the meta device, at the times in `skipped`.
    `tensors` has each parameter's and buffer's view and version at the end of the recording, since
    a later cast or copy gives them a storage without a history.
    """

    finished: set[str] = field(default_factory=set)
    skipped: dict[str, list[int]] = field(default_factory=dict)
    tensors: dict[str, tuple[View, int]] = field(default_factory=dict)
    is_copy: bool = False

    @staticmethod
    def of(module: nn.Module) -> Notes:
        notes = vars(module).get(_NOTES)
        return notes if isinstance(notes, Notes) else Notes()

    @staticmethod
    def kept_on(module: nn.Module) -> Notes:
        notes = vars(module)[_NOTES] = Notes.of(module)
        return notes

    @staticmethod
    def discard(module: nn.Module) -> None:
        vars(module).pop(_NOTES, None)

    def __deepcopy__(self, memo: Any) -> Notes:
        tensors = {name: (view, 0) for name, (view, _) in self.tensors.items()}
        return Notes({*self.finished}, copy.deepcopy(self.skipped), tensors, is_copy=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves them out of a pickle, which must open without distfuse."""
        return tuple, ()
