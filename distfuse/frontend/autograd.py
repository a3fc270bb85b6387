"""Runs `fd(*inputs)`, which is `fd.execute(inputs)` with gradients.

If no input needs a gradient, the fusion just executes. Otherwise its IR graph is replayed as
PyTorch calls (pytorch/fx/primitives.py), so that autograd can trace its backward pass, and the
result runs as one autograd node (pytorch/autograd/). Each fusion caches its recent traces.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from distfuse import _torch
from distfuse.frontend.call import flattened
from distfuse.frontend.trace.concrete import concrete_inputs
from distfuse.ir.errors import ArgumentError
from distfuse.lru import LruCache
from distfuse.pytorch.autograd.differentiable import MAX_TRACES, Arguments, Differentiable
from distfuse.pytorch.fx.primitives import interpret
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit.arguments import check_call
from distfuse.runtime.jit.definition import NumberParameter, TensorParameter
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.jit.tensor_spec import CallKey
from distfuse.runtime.tensor.distributed_tensor import (
    DistributedTensor,
    from_local,
    is_dtensor,
    local_of,
    with_local,
)

_NUMBERS = (bool, int, float, complex)  # indexed by a dtype's category
_TRACES = weakref.WeakKeyDictionary[Fusion, LruCache[CallKey, Differentiable]]()


def call(fusion: Fusion, inputs: Sequence[Any]) -> list[Any]:
    """Returns the outputs as the kind of tensor that came in: DTensor, distributed or plain."""
    if not fusion.definition.meshes:
        return _call(fusion, inputs)
    with Communicator.instance().sharded_call(fusion.definition.ranks):
        return _call(fusion, inputs)


def _call(fusion: Fusion, inputs: Sequence[Any]) -> list[Any]:
    arguments = [y for x in inputs for y in (x if isinstance(x, list | tuple) else [x])]
    plain = flattened(arguments)
    wanted = (getattr(local_of(x), "requires_grad", False) for x in arguments)
    if torch.is_grad_enabled() and any(wanted):
        outputs = _call_with_autograd(fusion, arguments, plain)
    else:
        outputs = fusion.execute(plain)
    if (example := next(filter(is_dtensor, arguments), None)) is not None:
        mesh = example.device_mesh if len(fusion.definition.meshes) == 1 else None
        return [x.to_dtensor(mesh) if isinstance(x, DistributedTensor) else x for x in outputs]
    if any(isinstance(x, DistributedTensor) for x in arguments):
        return outputs
    return [*map(local_of, outputs)]


def _call_with_autograd(fusion: Fusion, given: Sequence[Any], plain: Sequence[Any]) -> list[Any]:
    """Runs the trace for these arguments. `plain` is `given` with DTensors unwrapped."""
    definition, checked = fusion.definition, check_call(fusion.definition, plain, None)
    if checked.overlapping or any(local_of(given[k]).requires_grad for k in definition.updated):
        raise ArgumentError(
            "To record gradients, an argument that the definition writes to must neither require "
            "them nor share memory with another argument."
        )
    arguments = []
    for parameter, original, x in zip(definition.parameters, given, plain):
        if isinstance(parameter, NumberParameter):
            x = _NUMBERS[parameter.dtype.category](x)
        elif is_dtensor(original):
            x = original
        elif isinstance(x, torch.Tensor):
            assert isinstance(parameter, TensorParameter)
            x = x.to(checked.device)
            x = from_local(x, parameter.sharding) if parameter.sharding else x
        arguments.append(x)
    passed = Arguments(arguments, checked.device, definition.by_value)

    def traced() -> Differentiable:
        graph = definition.trace(concrete_inputs(fusion, plain))
        run = functools.partial(interpret, graph, definition.random_ops, checked.device)
        with _torch.DisableAutocast():
            return Differentiable(lambda *tensors: nullcontext(run(tensors)), passed.specs)

    function = _TRACES.setdefault(fusion, LruCache(MAX_TRACES)).get_or_make(passed.specs, traced)
    return [*map(_attached_if_empty, function(passed))]


def _attached_if_empty(x: Any) -> Any:
    """Makes an empty result require a gradient, so that a backward pass can start from it.

    The simplifier folds such a result to a constant, which has no history.
    """
    local = local_of(x)
    if 0 in x.shape and not local.requires_grad and local.is_floating_point():
        return with_local(x, local.detach().requires_grad_())
    return x
