"""Generates a guard that recognises a repeated call, without building its `call_key`.

A `Fusion` asks for one after several equal calls in a row, and tries it first on each later call.
It costs about a quarter of a look-up, because Dynamo's `TensorGuards` compares the tensors'
metadata in C++. The generated Python adds what that leaves out: alignment, overlap and numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from typing import Any, TypeAlias, cast

import torch

from distfuse import _torch
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.runtime.jit.aliasing import overlap_guard
from distfuse.runtime.jit.arguments import INT64_RANGE
from distfuse.runtime.jit.tensor_spec import call_key
from distfuse.runtime.tensor.distributed_tensor import local_of

Guard: TypeAlias = Callable[..., bool]


class SameCall:
    """Recognises a call whose tensors at the `fixed` positions are also at the same addresses.

    That spares it their alignment and overlap. It does not see whether the other arguments overlap
    those, so it suits a CUDA graph, which reads copies of the others.
    """

    def __init__(self, arguments: Sequence[Any], by_value: Sequence[bool], fixed: Set[int]) -> None:
        self._plain = [k for k in sorted(fixed) if isinstance(arguments[k], torch.Tensor)]
        self._sharded = sorted(fixed - {*self._plain})
        self._others = sorted({*range(len(arguments))} - {*self._plain})
        self._by_value = [by_value[k] for k in self._others]
        tensors = [arguments[k] for k in self._plain]
        self._guards, self._key = _torch.tensor_guards(tensors), self._key_of(arguments, tensors)

    def matches(self, arguments: Sequence[Any]) -> bool:
        tensors = [*map(arguments.__getitem__, self._plain)]
        return self._guards.check(*tensors) and self._key_of(arguments, tensors) == self._key

    def _key_of(self, arguments: Sequence[Any], plain: list[torch.Tensor]) -> object:
        others = call_key([*map(arguments.__getitem__, self._others)], self._by_value)
        shards = [local_of(arguments[k]) for k in self._sharded]
        return others, [*map(torch.Tensor.data_ptr, plain + shards)]


def guard_for(
    arguments: Sequence[Any], by_value: Sequence[bool], updated: Set[int] = frozenset()
) -> Guard | None:
    """Returns a function that tells whether its arguments have the `call_key` of these.

    It must be called with the same number of arguments. Without a tensor among them there is no
    guard.
    """
    tensors = {f"x{k}": x for k, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    if not tensors:
        return None
    guards = _torch.tensor_guards([*tensors.values()])
    scope: dict[str, Any] = {"check": guards.check, "int64": INT64_RANGE}
    tests = [f"check({', '.join(tensors)})"]
    for k, x in enumerate(arguments):
        if isinstance(x, torch.Tensor):
            misalignment = x.data_ptr() % MAX_ACCESS_BYTES
            tests.append(f"x{k}.data_ptr() % {MAX_ACCESS_BYTES} == {misalignment}")
            continue
        scope[f"type{k}"] = type(x)
        tests.append(f"type(x{k}) is type{k}")
        if by_value[k]:
            scope[f"text{k}"] = repr(x)
            tests.append(f"repr(x{k}) == text{k}")
        elif type(x) is int:
            tests.append(f"(x{k} in int64) is {x in INT64_RANGE}")
    names = ", ".join(f"x{k}" for k in range(len(arguments)))
    if updated:
        scope["overlaps_alike"] = overlap_guard(arguments, updated)
        tests.append(f"overlaps_alike({', '.join(tensors)})")
    return cast(Guard, eval(f"lambda {names}: {' and '.join(tests)}", scope))
