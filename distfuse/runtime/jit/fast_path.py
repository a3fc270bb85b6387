"""Recognises a call that is like the one before, for a quarter of the cost of looking it up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.runtime.jit.arguments import INT64_RANGE

# All that Dynamo checks of a tensor, in C++.
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards


Guard: TypeAlias = Callable[..., bool]


def guard_for(arguments: Sequence[Any], by_value: Sequence[bool]) -> Guard | None:
    """Tells whether as many arguments are like these, of which one must be a tensor."""
    tensors = {f"x{k}": x for k, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    if not tensors:
        return None
    guards = _TensorGuards(
        *tensors.values(),
        dynamic_dims_sizes=[list(x.shape) for x in tensors.values()],
        dynamic_dims_strides=[list(x.stride()) for x in tensors.values()],
    )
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
    return cast(Guard, eval(f"lambda {names}: {' and '.join(tests)}", scope))
