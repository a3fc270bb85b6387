"""Prepares the arguments of a call of a parallelised model.

A sharded argument becomes a stand-in. A plain one stays as it is, and the `ModelCall` notes its
name and the sharding from `parallelize(inputs=)`, which each graph that reads it then applies.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import inspect
import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distfuse._torch import DisableTorchFunctionSubclass
from distfuse.ir.errors import DistfuseError
from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel.fitting import fitted
from distfuse.pytorch.parallel.patterns import check_axes
from distfuse.pytorch.stand_ins import tensor as stand_ins
from distfuse.pytorch.stand_ins.call import ModelCall
from distfuse.pytorch.stand_ins.tensor import StandIn
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor

_MAX_DEPTH = 8  # A container may contain itself.


def positional_names(forward: Callable[..., Any]) -> list[str]:
    declared = inspect.signature(forward).parameters.values()
    return [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@functools.lru_cache(maxsize=1024)
def _is_data(kind: type) -> bool:
    is_callable = any("__call__" in vars(x) for x in kind.__mro__)
    return not (is_callable or issubclass(kind, Tensor | ModuleType))


def _holds_shards(x: Any) -> bool:
    """Looks for a `DistributedTensor` in an object. This is quick enough for a key-value cache."""
    level, seen = [x], set[int]()
    for _ in range(_MAX_DEPTH):
        if DistributedTensor in (kinds := {*map(type, level)}):
            return True
        data = {*filter(_is_data, kinds)}
        new = {id(y): y for y in level if type(y) in data and id(y) not in seen}
        seen.update(new)
        if not (level := [*filter(gc.is_tracked, gc.get_referents(*new.values()))]):
            return False
    return DistributedTensor in map(type, level)


def _attributes(x: Any) -> list[tuple[str, Any]]:
    members = (item for kind in type(x).__mro__ for item in vars(kind).items())
    slots = [k for k, y in members if isinstance(y, MemberDescriptorType) and hasattr(x, k)]
    named = [(k, getattr(x, k)) for k in slots if not k.startswith("__")]
    return [*getattr(x, "__dict__", {}).items(), *named]


class Arguments:
    """One call's arguments. A container gets stand-ins in place, until `undo` is closed.

    With a `dtype`, which is `param_dtype`, floating-point tensors are cast to it.
    """

    def __init__(
        self,
        call: ModelCall,
        undo: contextlib.ExitStack,
        shardings: Mapping[str, Sharding],
        dtype: torch.dtype | None,
    ) -> None:
        self._dtype = dtype
        self._call, self._undo, self._shardings = call, undo, shardings
        self.plain: dict[str, Tensor] = {}  # by the user's names
        self._made: dict[int, StandIn] = {}

    def prepared(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        names: Sequence[str],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def prepared(name: str, x: Any) -> Any:
            return self._prepared(x, name, self._shardings.get(name), 0)

        names = [*names, *(f"argument {k}" for k in range(len(names), len(args)))]
        with DisableTorchFunctionSubclass():
            return (*map(prepared, names, args),), {k: prepared(k, x) for k, x in kwargs.items()}

    def _prepared(self, x: Any, name: str, sharding: Sharding | None, depth: int) -> Any:
        if isinstance(x, Tensor | DistributedTensor):
            return self._tensor(x, name, sharding)
        if depth == _MAX_DEPTH or x is None or type(x) in (bool, int, float, str):
            return x
        if isinstance(x, tuple):
            items = [self._prepared(y, f"{name}[{k}]", None, depth + 1) for k, y in enumerate(x)]
            if all(map(operator.is_, items, x)):
                return x
            return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
        if isinstance(x, list | MutableMapping):
            for key, old in [*(enumerate(x) if isinstance(x, list) else x.items())]:
                if (new := self._prepared(old, f"{name}[{key!r}]", None, depth + 1)) is not old:
                    self._swap(x.__getitem__, x.__setitem__, key, old, new)
        elif (
            isinstance(x, SimpleNamespace) or dataclasses.is_dataclass(type(x)) or _holds_shards(x)
        ):
            put = functools.partial(object.__setattr__, x)  # A dataclass may be frozen.
            for key, old in _attributes(x):
                if (new := self._prepared(old, f"{name}.{key}", None, depth + 1)) is not old:
                    self._swap(functools.partial(getattr, x), put, key, old, new)
        return x

    def _swap(
        self, get: Callable[..., Any], put: Callable[..., None], key: Any, old: Any, new: Any
    ) -> None:
        def restore() -> None:
            with contextlib.suppress(LookupError, AttributeError):
                if get(key) is new:
                    put(key, old)

        put(key, new)
        self._undo.callback(restore)

    def _tensor(self, x: Tensor | DistributedTensor, name: str, sharding: Sharding | None) -> Any:
        call = self._call
        if sharding:
            if 0 < len(x.shape) < sharding.ndim:
                check_axes(f"the input {name}", x.shape, sharding)
            sharding = fitted(sharding, tuple(n == 1 for n in x.shape))
            call.note_batch(x.shape, sharding)
        if isinstance(x, DTensor | DistributedTensor):
            if id(x) not in self._made:
                made = self._made[id(x)] = stand_ins.linked(x, name, is_argument=True)
                self._undo.callback(_check_history, made, made.grad_fn)
                call.note_batch(x.shape, made.alias.storage.value.sharding)  # type: ignore[union-attr]
            x = self._made[id(x)]
        if self._dtype and x.is_floating_point() and x.ndim:  # A scalar promotes no tensor.
            x = x.to(self._dtype)
        if not isinstance(x, StandIn) and id(x) not in call.arguments:
            self.plain[name] = x
        if sharding or id(x) not in call.arguments:
            call.arguments[id(x)] = x, name, sharding
        return x


def _check_history(x: StandIn, link: Any) -> None:
    """Refuses a write whose gradient would have to flow through the user's sharded argument."""
    with DisableTorchFunctionSubclass():
        if x.grad_fn is not link and link is not None:
            raise DistfuseError(
                f"The model writes to {x.alias.storage.name}, which is sharded and requires a "
                "gradient. Write to a clone of it, or under torch.no_grad()."
            )
