"""Takes an optimiser's step by recording it for one parameter, and running that on all like it.

The optimiser's Python takes longer for a parameter than our kernels' launch does. But it treats
alike all parameters of one group and type whose scalar state, such as the step count, is equal.
So one of them represents the others. Recording runs nothing and has copies of the scalars, so a
step that does more than recorded arithmetic, such as the first, can start over with all parameters.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distfuse import _torch
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.lru import LruCache
from distfuse.pytorch.optim.kernels import NUMBERS, TENSORS, Explain, Launch, ListKernels, Program
from distfuse.pytorch.optim.recorder import Recorder, layout_of
from distfuse.runtime.jit.aliasing import ranges_are_apart, span

_GRADIENT = operator.attrgetter("grad")
_MAX_KNOWN = 1024


class _UnsuitedError(Exception):
    """The optimiser must see all its parameters."""


class _Strict(Recorder):
    def before(self, func: Any, arguments: Sequence[Any]) -> None:
        is_query = not self._batches and getattr(func, "__name__", "") in ("__get__", "is_complex")
        if not (is_query or all(map(self._is_unrelated, arguments))):
            raise _UnsuitedError

    def flush(self) -> None:
        raise _UnsuitedError


@dataclass
class _Known:
    """A launch, and what its tensors must be like."""

    guards: Any
    specs: list[Any]
    spans: list[int]  # in bytes
    launch: Launch
    addresses: list[int] | None = None  # in its last call, if they were aligned and apart


class Representatives:
    """Those of one optimiser."""

    def __init__(self, kernels: ListKernels) -> None:
        self._kernels, self._known = kernels, LruCache[Hashable, _Known](_MAX_KNOWN)

    def step(self, optimizer: Optimizer, step: Callable[..., Any], explain: Explain) -> bool:
        """Returns whether it has taken the step. If not, it has changed nothing."""
        try:
            parts = [
                self._recorded(optimizer, step, group, parameters, (k, dtype), explain)
                for k, group in enumerate(optimizer.param_groups)
                for dtype, parameters in _by_dtype(group).items()
            ]
        except _UnsuitedError:
            return False
        for part in parts:
            part()
        return True

    def _recorded(
        self,
        optimizer: Optimizer,
        step: Callable[..., Any],
        group: dict[str, Any],
        parameters: list[Tensor],
        place: Hashable,
        explain: Explain,
    ) -> Callable[[], None]:
        """Returns the function that updates these parameters and their state."""
        if (first := next((k for k, x in enumerate(parameters) if x.ndim), None)) is None:
            raise _UnsuitedError
        state = _columns([*map(optimizer.state.get, parameters, itertools.repeat({}))])
        scalars = {name: _common(xs) for name, xs in state.items() if not xs[first].ndim}
        columns = [parameters, [*map(_GRADIENT, parameters)]]
        columns += (xs for name, xs in state.items() if name not in scalars)
        own = {name: xs[first] for name, xs in state.items()} | scalars
        program, given = _record(optimizer, step, group, parameters[first], own)

        specs, shards = zip(*map(_unwrapped, columns))
        by_member = {id(xs[first]): xs for xs in shards}
        arguments = []
        for line, x in zip(program.reads, given):
            if (kind := program.lines[line][0]) == TENSORS and id(x[0]) not in by_member:
                raise _UnsuitedError
            many = x * len(parameters) if kind == NUMBERS else x
            arguments.append(by_member[id(x[0])] if kind == TENSORS else many)

        key, tensors = (place, program, len(columns), len(parameters)), [*itertools.chain(*shards)]
        known = self._known.get(key)
        if not (known and known.guards.check(*tensors) and known.specs == [*specs]):
            layouts, *others = ([*map(layout_of, xs)] for xs in columns)
            if None in layouts or any(xs != layouts for xs in others):
                raise _UnsuitedError
            launch = self._kernels.prepare(program, arguments, layouts, explain)
            known = _Known(_torch.tensor_guards(tensors), [*specs], [*map(span, tensors)], launch)
            self._known.put(key, known)

        addresses = [*map(Tensor.data_ptr, tensors)]
        if not (is_regular := addresses == known.addresses):
            are_apart = ranges_are_apart(addresses, known.spans)
            # All ranks must decide alike, and an empty shard overlaps nothing.
            if len({*map(id, tensors)}) < len(tensors) or not (are_apart or any(specs)):
                raise _UnsuitedError
            is_regular = are_apart and not math.gcd(*addresses) % MAX_ACCESS_BYTES

        def update() -> None:
            is_repeat, known.addresses = is_regular and known.addresses is not None, None
            (known.launch.repeat if is_repeat else known.launch)(arguments)
            known.addresses = addresses if is_regular else None
            for name, x in scalars.items():
                _torch.foreach_copy_(state[name], [x] * len(parameters))

        return update


def _by_dtype(group: dict[str, Any]) -> dict[torch.dtype, list[Tensor]]:
    """Returns the parameters that have gradients."""
    if any(map(group.get, ("fused", "capturable", "differentiable"))):
        raise _UnsuitedError
    found = defaultdict(list)
    for x in group["params"]:
        if x.grad is not None:
            found[x.dtype].append(x)
    return found


def _columns(states: Sequence[dict[str, Any]]) -> dict[str, list[Tensor]]:
    """Returns each entry of all the parameters' states."""
    if len({*map(len, states)}) > 1:
        raise _UnsuitedError
    columns: dict[str, Any] = {name: [x.get(name) for x in states] for name in states[0]}
    if not all(issubclass(kind, Tensor) for xs in columns.values() for kind in {*map(type, xs)}):
        raise _UnsuitedError
    return columns


def _common(scalars: Sequence[Tensor]) -> Tensor:
    """Returns a copy of the value that all have."""
    if type(x := scalars[0]) is not Tensor or not x.is_cpu or len({*map(Tensor.item, scalars)}) > 1:
        raise _UnsuitedError
    return x.clone()


def _unwrapped(tensors: list[Any]) -> tuple[list[Any], list[Tensor]]:
    """Returns DTensors' specs and shards. A plain tensor has no spec, and is its own shard."""
    if DTensor not in (kinds := {*map(type, tensors)}):
        return [], tensors
    if len(kinds) == 1:
        return [*_torch.dtensor_specs(tensors)], [*_torch.local_tensors(tensors)]
    specs = [_torch.dtensor_spec(x) if type(x) is DTensor else None for x in tensors]
    return specs, [_torch.local_tensor(x) if spec else x for x, spec in zip(tensors, specs)]


def _record(
    optimizer: Optimizer,
    step: Callable[..., Any],
    group: dict[str, Any],
    parameter: Tensor,
    state: dict[str, Tensor],
) -> tuple[Program, Sequence[Any]]:
    """Returns the step of an optimiser with only this parameter, and that program's arguments."""
    recorded, given = [], dict(state)

    def note(program: Program, arguments: Sequence[Any], layouts: Any) -> list[list[Tensor]]:
        if program.results:
            raise _UnsuitedError
        recorded.append((program, arguments))
        return []

    before = optimizer.param_groups, optimizer.state
    optimizer.param_groups = [group | {"params": [parameter]}]
    optimizer.state = defaultdict(dict, {parameter: given})
    try:
        with (recorder := _Strict(note)):
            step(optimizer)
    finally:
        optimizer.param_groups, optimizer.state = before
    Recorder.flush(recorder)
    is_same = given.keys() == state.keys() and all(given[k] is x for k, x in state.items())
    if len(recorded) != 1 or not is_same:
        raise _UnsuitedError
    return recorded[0]
