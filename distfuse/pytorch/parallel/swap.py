"""Puts stand-ins into a model in place of its DTensor parameters, for the length of a call.

runner.py does so on every call, before the first kernel can start. So the stand-ins are kept, and
whether the model has changed is found by comparing flat lists, without a loop in Python.
"""

from __future__ import annotations

import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel import generators
from distfuse.pytorch.parallel.eager import dispatch
from distfuse.pytorch.stand_ins.tensor import ParameterStandIn, linked

_FORWARD = itertools.repeat("forward")


class ParameterSwap:
    """`in_use` gives the sharding that FSDP gathers a parameter to. `prepare` sees each new module.

    A module's own `forward` comes back too, in place of the wrapper of the type `entry`, so that
    Dynamo traces the unmodified model.
    """

    def __init__(
        self,
        model: nn.Module,
        entry: type,
        in_use: Callable[[str, DTensor], Sharding | None],
        prepare: Callable[[nn.Module], None],
    ) -> None:
        self._model, self._entry, self._in_use, self._prepare = model, entry, in_use, prepare
        self._lock, self._depth = threading.Lock(), 0
        self._forget()

    def _forget(self) -> None:
        self.modules: set[nn.Module] = set()
        self.stand_ins: list[Tensor] = []  # one for each place that holds a parameter
        self._tables: list[dict[str, Any]] = []
        self._places: tuple[Sequence[Any], ...] = ((), (), ())  # tables, keys and parameters
        self._attributes: list[dict[str, Any]] = []
        self._seen: list[Any] = []

    def enter(self, called: nn.Module) -> None:
        """Swaps, unless another thread has. The `called` module may have left the model."""
        with self._lock:
            if not self._depth:
                if (
                    called not in self.modules
                    or not _are_same(self._state(), self._seen)
                    or self._stream != _stream(self._places[2])
                ):
                    self._walk(called)
                _each(operator.setitem, *self._places[:2], self.stand_ins)
                _each(dict.pop, self._wrapped, _FORWARD)
                _each(operator.setitem, self._patched, _FORWARD, self._own)
            self._depth += 1

    def exit(self) -> None:
        """Puts everything back, but for what `forward` has replaced."""
        with self._lock:
            self._depth -= 1
            if self._depth:
                return
            for table in self._tables[len(self._attributes) :]:
                for key, x in table.items():
                    if isinstance(x, ParameterStandIn):
                        table[key] = x.alias.storage.owner
            _each(dict.setdefault, self._wrapped, _FORWARD, self._entries)
            for attributes, own, entry in zip(self._patched, self._own, self._patched_entries):
                if attributes.get("forward") is own:
                    attributes["forward"] = entry

    def tensors(self) -> dict[str, Tensor]:
        """Returns the model's parameters and buffers by name, quicker than the model does."""
        tables = filter(operator.itemgetter(1), self._buffers)
        found = {prefix + k: x for prefix, table in tables for k, x in table.items()}
        return self._parameters | {k: x for k, x in found.items() if type(x) is Tensor}

    def _state(self) -> list[Any]:
        """Returns what the stand-ins were made from, to be compared by identity."""
        parameters = self._places[2]
        return [
            *itertools.chain.from_iterable(map(dict.values, self._tables)),
            *map(dict.get, self._attributes, _FORWARD),
            *itertools.chain.from_iterable(map(_torch.dtensor_state, parameters)),
        ]

    def _walk(self, called: nn.Module) -> None:
        self._forget()  # Old stand-ins hold the parameters' autograd nodes, which may be outdated.
        named = dict(self._model.named_modules())
        if called not in named.values():
            named |= dict(called.named_modules(prefix=type(called).__name__))
        places, made = [], dict[int, Tensor]()
        for prefix, module in named.items():
            self._prepare(module)
            for key, x in (table := _torch.parameter_table(module)).items():
                if isinstance(x, DTensor):
                    if id(x) not in made:
                        name = f"{prefix}.{key}".removeprefix(".")
                        made[id(x)] = linked(x, name, self._in_use(name, x))
                    places.append((table, key, x))
        modules = [*named.values()]
        self.modules, self._attributes = {*modules}, [x.__dict__ for x in modules]
        self._tables = [*map(_torch.module_table, modules), *map(_torch.parameter_table, modules)]
        self._places = (*zip(*places),) or ((), (), ())
        dispatch.serve(self._places[2])  # The model may have been unpickled in this process.
        self.stand_ins = [made[id(x)] for x in self._places[2]]
        self._wrapped = [x for x in self._attributes if type(x.get("forward")) is self._entry]
        self._entries = [x["forward"] for x in self._wrapped]
        self._patched = [x for x in self._wrapped if x["forward"].is_attribute]
        self._patched_entries = [x["forward"] for x in self._patched]
        self._own = [x.__wrapped__ for x in self._patched_entries]
        self._parameters: dict[str, Tensor] = dict(self._model.named_parameters())
        self.generators = generators.held_by(modules)
        self._buffers = [(k and f"{k}.", _torch.buffer_table(x)) for k, x in named.items()]
        self._seen, self._stream = self._state(), _stream(self._places[2])


def _stream(parameters: Sequence[Tensor]) -> int | None:
    """Returns the current stream, on which autograd's nodes for the parameters would be made."""
    if parameters and parameters[0].is_cuda:
        return _torch.current_raw_stream(parameters[0].get_device())  # type: ignore[no-any-return]
    return None


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _each(function: Callable[..., Any], *columns: Iterable[Any]) -> None:
    deque(map(function, *columns), 0)
