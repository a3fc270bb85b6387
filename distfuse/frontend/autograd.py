"""Runs `fd(*inputs)`, which is `fd.execute(inputs)` with gradients.

If no input needs a gradient, the fusion just executes. Otherwise its IR graph is replayed as
PyTorch calls, so that AOTAutograd can trace its backward pass (gradient_traces.py), and the result
runs as one autograd node.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from distfuse.frontend.call import flattened
from distfuse.frontend.gradient_traces import function_for
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.ir.errors import ArgumentError
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit.arguments import check_call
from distfuse.runtime.jit.definition import NumberParameter, TensorParameter
from distfuse.runtime.jit.tensor_spec import call_key
from distfuse.runtime.tensor.distributed_tensor import (
    DistributedTensor,
    from_local,
    is_dtensor,
    local_of,
    with_local,
)

_NUMBERS = (bool, int, float, complex)  # indexed by a dtype's category


def call(entry: FusionEntry, inputs: Sequence[Any]) -> list[Any]:
    """Returns the outputs as the kind of tensor that came in: DTensor, distributed or plain."""
    definition = entry.fusion.definition
    if not definition.meshes:
        return _call(entry, inputs)
    with Communicator.instance().sharded_call(definition.ranks):
        return _call(entry, inputs)


def _call(entry: FusionEntry, inputs: Sequence[Any]) -> list[Any]:
    fusion = entry.fusion
    arguments = [y for x in inputs for y in (x if isinstance(x, list | tuple) else [x])]
    plain = flattened(arguments)
    wanted = (getattr(local_of(x), "requires_grad", False) for x in arguments)
    if torch.is_grad_enabled() and any(wanted):
        outputs = _call_with_autograd(entry, arguments, plain)
    else:
        outputs = fusion.execute(plain)
    if (example := next(filter(is_dtensor, arguments), None)) is not None:
        mesh = example.device_mesh if len(fusion.definition.meshes) == 1 else None
        return [x.to_dtensor(mesh) if isinstance(x, DistributedTensor) else x for x in outputs]
    if any(isinstance(x, DistributedTensor) for x in arguments):
        return outputs
    return [*map(local_of, outputs)]


def _call_with_autograd(
    entry: FusionEntry, given: Sequence[Any], plain: Sequence[Any]
) -> list[Any]:
    """Runs the trace for these arguments. `plain` is `given` with DTensors unwrapped."""
    definition = entry.fusion.definition
    checked = check_call(definition, plain, None)
    if checked.overlapping or any(local_of(given[k]).requires_grad for k in definition.updated):
        raise ArgumentError(
            "To record gradients, an argument that the definition writes to must neither require "
            "them nor share memory with another argument."
        )
    arguments, values = [], []
    for parameter, original, x in zip(definition.parameters, given, plain):
        if isinstance(parameter, NumberParameter):
            x = _NUMBERS[parameter.dtype.category](x)
        elif isinstance(x, torch.Tensor):
            assert isinstance(parameter, TensorParameter)
            x = x.to(checked.device)
            x = from_local(x, parameter.sharding) if parameter.sharding else x
        arguments.append(original if is_dtensor(original) else x)
        values.append(x)
    specs = call_key(arguments, definition.by_value, trace_on=checked.device)
    return [*map(_attached_if_empty, function_for(entry, checked, specs)(arguments, values))]


def _attached_if_empty(x: Any) -> Any:
    """Makes an empty result require a gradient, so that a backward pass can start from it.

    The simplifier folds such a result to a constant, which has no history.
    """
    local = local_of(x)
    if 0 in x.shape and not local.requires_grad and local.is_floating_point():
        return with_local(x, local.detach().requires_grad_())
    return x
