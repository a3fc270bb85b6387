"""Recognises a call that is like the one before, for a quarter of the cost of looking it up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from distfuse.codegen.gpu import MAX_ACCESS_BYTES

_TensorGuards: Any = (
    torch._C._dynamo.guards.TensorGuards
)  # all that Dynamo checks of a tensor, in C++


def matcher_for(arguments: Sequence[Any]) -> Callable[..., bool] | None:
    """Tells whether as many arguments are like these, which must be tensors or floats."""
    tensors = {f"x{k}": x for k, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    floats = [f"x{k}" for k, x in enumerate(arguments) if type(x) is float]
    if not tensors or len(tensors) + len(floats) < len(arguments):
        return None
    guards = _TensorGuards(
        *tensors.values(),
        dynamic_dims_sizes=[list(x.shape) for x in tensors.values()],
        dynamic_dims_strides=[list(x.stride()) for x in tensors.values()],
    )
    tests = [f"check({', '.join(tensors)})", *(f"type({name}) is float" for name in floats)]
    for name, x in tensors.items():
        tests.append(f"{name}.data_ptr() % {MAX_ACCESS_BYTES} == {x.data_ptr() % MAX_ACCESS_BYTES}")
    names = ", ".join(f"x{k}" for k in range(len(arguments)))
    return cast(
        Callable[..., bool], eval(f"lambda {names}: {' and '.join(tests)}", {"check": guards.check})
    )
