"""Lists a parallelised model's modules and tensors, and swaps its parameters for stand-ins.

Scripts add, tie and remove parameters between calls, so the list is checked whenever it is used.
That compares flat lists, which is many times as quick as walking the modules.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel.eager import assignment, dispatch
from distfuse.pytorch.parallel.references import References
from distfuse.pytorch.parallel.replicas import generators, set_order
from distfuse.pytorch.parallel.replicas.added import AddedTensors
from distfuse.pytorch.stand_ins.tensor import ParameterStandIn, StandIn, linked, renewed

InUse = tuple[Sharding | None, torch.dtype | None]  # Each is None if it is as stored.


class ModelIndex:
    """`in_use` gives the sharding and type of a parameter in use. `prepare` sees each module."""

    def __init__(
        self,
        model: nn.Module,
        in_use: Callable[[nn.Module, str, DTensor], InUse],
        prepare: Callable[[nn.Module], None],
        added: AddedTensors,
    ) -> None:
        self._model, self._in_use, self._prepare, self._added = model, in_use, prepare, added
        self._lock, self._swaps = threading.RLock(), 0
        self.modules: dict[nn.Module, str] = {}  # with the prefix of their tensors' names
        self._tables: list[dict[str, Any]] = []  # of children and of parameters
        self._entries: list[Any] = []  # of those tables, when the model was last walked
        self._parameters: dict[Tensor, str] = {}
        self._places: dict[Tensor, tuple[nn.Module, str]] = {}  # each one's first module and key
        self._stand_ins = assignment.Linked()
        self._linked_for: dict[Tensor, object] = {}
        self._references = References((), ())

    def refresh(self, called: nn.Module) -> None:
        """Walks the model again if it has changed. The `called` module may have left it."""
        with self._lock:
            if self._swaps or (called in self.modules and _are_same(self._now(), self._entries)):
                return
            named = dict(self._model.named_modules())
            if called not in named.values():
                named |= dict(called.named_modules(prefix=type(called).__name__))
            self.modules = {x: name and f"{name}." for name, x in named.items()}
            tables = (_torch.module_table, _torch.parameter_table)
            self._tables = [table(x) for table in tables for x in self.modules]
            self._entries, self._parameters, self._linked_for = self._now(), {}, {}
            self._stand_ins.clear()
            self._places.clear()
            for module, prefix in self.modules.items():
                self._prepare(module)
                for key, x in _torch.parameter_table(module).items():
                    if x is not None:
                        self._parameters.setdefault(x, prefix + key)
                        self._places.setdefault(x, (module, key))
            self._references = References(self.modules, self._parameters)
            self.generators = generators.held_by(self.modules)
            self.sets = set_order.held_by(self.modules)
            dispatch.serve(self._parameters)  # The model may have been unpickled in this process.
            self._added.note(self.modules, self._parameters)

    def _now(self) -> list[Any]:
        return [*itertools.chain.from_iterable(map(dict.values, self._tables))]

    def tensors(self) -> dict[str, Tensor]:
        """Returns the parameters and buffers by name."""
        found = dict(zip(self._parameters.values(), self._parameters))
        for module, prefix in self.modules.items():
            for key, x in _torch.buffer_table(module).items():
                if type(x) is Tensor:
                    found[prefix + key] = x
        return found

    def stand_in(self, x: DTensor) -> StandIn:
        """Returns a new stand-in for a parameter, or for a DTensor that the model does not list."""
        name = self._parameters.get(x)
        return linked(x, name or "a DTensor", *(self._in_use(*self._places[x], x) if name else ()))

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Gives the model stand-ins for its DTensor parameters. What `forward` assigns is kept."""
        with self._lock:
            if not self._swaps:  # or else another thread has swapped
                self._link()
                self._replace(DTensor, self._stand_ins.__getitem__)
                self._references.replace(self._stand_ins.items())
            self._swaps += 1
        try:
            yield
        finally:
            with self._lock:
                self._swaps -= 1
                if not self._swaps:
                    self._replace(ParameterStandIn, lambda x: x.alias.storage.owner)
                    self._references.replace(zip(self._stand_ins.values(), self._stand_ins))

    def _link(self) -> None:
        """Makes a new stand-in for a parameter that has changed, and for all on a new stream."""
        sharded = [x for x in self._parameters if isinstance(x, DTensor)]
        stream = [_torch.current_raw_stream(x.get_device()) for x in sharded[:1] if x.is_cuda]
        for x in sharded:
            state = stream, _torch.dtensor_spec(x), x.requires_grad
            is_known = x in self._stand_ins and state == self._linked_for[x]
            if not (is_known and renewed(self._stand_ins[x])):
                self._stand_ins.pop(x, None)  # It holds an autograd node, which may be outdated.
                self._stand_ins[x], self._linked_for[x] = self.stand_in(x), state

    def _replace(self, kind: type, replacement: Callable[[Any], Any]) -> None:
        for table in self._tables[len(self.modules) :]:
            for key, x in table.items():
                if isinstance(x, kind):
                    table[key] = replacement(x)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
