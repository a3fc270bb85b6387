"""Describes a call's arguments without their data, as a key for whatever is cached per call.

`call_key` takes the arguments and returns one hashable spec for each. It checks nothing and never
raises for a bad argument: a new key sends its caller to the slow path, which reports the error.

There are two levels of detail, because the things that are cached depend on different facts:

- A *trace* (the graph of a function and its gradients) depends on global shapes, dtypes, devices,
  shardings and which inputs require gradients. It does not depend on strides.
- A *plan*, or a user's schedule, ignores autograd, but depends on where the elements lie in memory:
  strides, alignment, and overlap with an argument that is written to.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir.dtypes import category_of, widest
from distfuse.ir.placement import Sharding
from distfuse.runtime.jit.aliasing import overlapping
from distfuse.runtime.jit.arguments import INT64_RANGE
from distfuse.runtime.tensor.distributed_tensor import (
    DistributedTensor,
    from_dtensor,
    is_dtensor,
    local_of,
)

_NEVER = itertools.repeat(False)


class TensorSpec(NamedTuple):
    """What is known of a tensor argument without reading its elements, like JAX's abstract value.

    A trace takes a Python number as a tensor without axes, so it describes one in this way too.
    """

    shape: tuple[int, ...]  # global
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False  # always False in a plan's key, and under `torch.no_grad()`
    sharding: Sharding | None = None
    # Only in a plan's key: the local tensor's type, shape, strides, address modulo the widest
    # access, and whether it is lazily negated or conjugated.
    memory: tuple[type, tuple[int, ...], tuple[int, ...], int, bool, bool] | None = None
    value: str | None = None  # the `repr` of a number on whose value the trace depends


CallKey: TypeAlias = tuple[Any, ...]


def call_key(
    arguments: Sequence[Any],
    by_value: Iterable[bool] = (),
    updated: Set[int] = frozenset(),
    trace_on: torch.device | None = None,
) -> CallKey:
    """Returns a key that is equal for two calls only if one plan, or one trace, serves both.

    `by_value` says, by position, which numbers the graph depends on (`Definition.by_value`). They
    are compared by `repr`, which tells 0.0 from -0.0 and takes NaN as equal to itself. Other
    numbers count only by their type.

    With `trace_on`, the device on which numbers are traced, it is a trace's key: a `TensorSpec`
    for each argument, from which the tracer can make its fake inputs.

    Otherwise it is a plan's key, which is only for hashing and comparing. `updated` then gives the
    positions of the arguments that are written to.
    """
    pairs = zip(arguments, itertools.chain(by_value, _NEVER))
    if trace_on is not None:
        return tuple([_traced(x, is_static, trace_on) for x, is_static in pairs])
    key: list[Any] = []
    whole: tuple[int, ...] | None
    sharding: Sharding | None
    for x, is_static in pairs:
        if type(x) is DistributedTensor:
            whole, sharding, x = x.shape, x.sharding, x.local
        else:
            whole = sharding = None
        if not isinstance(x, Tensor):
            value = repr(x) if is_static else type(x) is int and x in INT64_RANGE
            key.append((type(x), value, sharding))
            continue
        try:
            shape, misalignment = x.shape, x.data_ptr() % MAX_ACCESS_BYTES
            if sharding and sharding.is_dispatched:  # The program itself finds how many rows.
                shape = shape[1:]
            memory = type(x), shape, x.stride(), misalignment, x.is_neg(), x.is_conj()
        except RuntimeError:  # A sparse or nested tensor has no storage or strides of its own.
            key.append((type(x), None))
            continue
        # This equals the `TensorSpec`, which would take longer to construct on every warm call.
        whole = shape if whole is None else whole
        key.append((whole, x.dtype, x.device, False, sharding, memory, None))
    if updated:
        dense = [local_of(x) if len(spec) > 3 else None for x, spec in zip(arguments, key)]
        key.append(overlapping(dense, updated))
    return tuple(key)


def _traced(x: Any, is_static: bool, device: torch.device) -> TensorSpec:
    leaf = local_of(x)  # Autograd sees a DTensor itself, but only the shard of a DistributedTensor.
    if not isinstance(leaf, Tensor):
        dtype = widest(category_of(x)).torch
        return TensorSpec((), dtype, device, value=repr(x) if is_static else None)
    if is_dtensor(x):
        x = from_dtensor(x)
    local, sharding = (x.local, x.sharding) if isinstance(x, DistributedTensor) else (x, None)
    requires_grad = leaf.requires_grad and torch.is_grad_enabled()
    return TensorSpec(tuple(x.shape), local.dtype, local.device, requires_grad, sharding)
