"""Writes standalone scripts that reproduce a call on random data.

Records and the call's inputs go in, and Python source comes out. `FusionDefinition` logs such a
script when recording or executing fails.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from distfuse.frontend.data_type import DataType
from distfuse.frontend.handles import Handle
from distfuse.frontend.record import script
from distfuse.frontend.trace.records import Record
from distfuse.ir.errors import ShardingError
from distfuse.ir.placement import Sharding
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, from_dtensor, is_dtensor
from distfuse.version import VERSION

logger = logging.getLogger("distfuse")

_MAX_LOGGED_RECORDS = 2000


def repro_script(
    records: Sequence[Record], fusion_id: int | None, call: str | None, refused: str | None = None
) -> str:
    """Returns a script that records the definition, and then runs `call`, which `describe` made.

    `refused` is a call that failed to record. It comes from `statement`, and follows the last
    record.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    options = f"max_length={len(records)}" if len(records) > script.MAX_LENGTH else ""
    lines = [
        f"# distfuse {VERSION}, torch {torch.__version__}, CUDA {torch.version.cuda}",
        *(f"# GPU {k}: {torch.cuda.get_device_name(k)}" for k in gpus),
        "import torch",
        "from distfuse import DataType, DeviceMesh, FusionDefinition, distribute",
        script.function(records, fusion_id) + (f"    {refused}\n" if refused else ""),
        f"with FusionDefinition({options}) as fd:",
        f"    {script.function_name(fusion_id)}(fd)",
    ]
    return "\n".join(lines if call is None else [*lines, "", call]) + "\n"


def describe(inputs: object, device: object = None) -> str:
    """Returns statements that make inputs like these and execute on them. No tensor is kept."""
    if isinstance(inputs, list | tuple):
        listed = "[\n" + "".join(f"    {_expression(x)},\n" for x in inputs) + "]"
    else:
        listed = _expression(inputs)
    option = (
        ""
        if device is None
        else f", device={(device if isinstance(device, int) else str(device))!r}"
    )
    return f"inputs = {listed}\noutputs = fd.execute(inputs{option})"


def statement(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Prints a call that was refused, and so never became a record."""
    keywords = (f"{keyword}={_expression(x)}" for keyword, x in kwargs.items())
    return f"fd.{name}({', '.join([*map(_expression, args), *keywords])})"


def failure(
    doing: str,
    records: Sequence[Record],
    fusion_id: int | None,
    call: str | None = None,
    refused: str | None = None,
) -> str:
    heading = f"An error arose while {doing} {script.function_name(fusion_id)}."
    if len(records) > _MAX_LOGGED_RECORDS:
        return f"{heading} It is too long to log; fd.repro_script_for(inputs) gives a script."
    return f"{heading} To try it again:\n{repro_script(records, fusion_id, call, refused)}"


def _expression(x: Any) -> str:
    """Prints any object at all, because a wrong argument is the commonest error."""
    match x:
        case list() | tuple() | range():
            return f"[{', '.join(map(_expression, x))}]"
        case DistributedTensor():
            whole = _random(x.shape, x.dtype, f'"{x.local.device.type}"')
            return f"distribute({whole}, {script.literal(x.sharding)})"
        case torch.Tensor() if is_dtensor(x):
            with contextlib.suppress(ShardingError):
                return _expression(from_dtensor(x))
        case torch.Tensor() if x.layout is torch.strided and not x.is_nested:
            return _tensor(x)
        case numpy.generic():
            return _expression(x.item())
        case None | int() | float() | complex() | Sharding():
            return script.literal(x)
        case Handle():
            return x._ref.name
        case DataType():
            return repr(x)
    return ascii(f"<a {type(x).__name__}>")


def _tensor(x: torch.Tensor) -> str:
    shape, strides, device = tuple(x.shape), x.stride(), f'"{x.device}"'
    offset = x.storage_offset() % math.ceil(16 / x.itemsize)  # Alignment affects the kernel too.
    if strides == torch.empty(shape, device="meta").stride() and not offset:
        return _random(shape, x.dtype, device)
    span = offset + 1 + sum((n - 1) * s for n, s in zip(shape, strides)) if x.numel() else 0
    return f"{_random((span,), x.dtype, device)}.as_strided({shape}, {strides}, {offset})"


def _random(shape: Sequence[Any], dtype: torch.dtype, device: str) -> str:
    shape = tuple(shape)
    if dtype.is_floating_point and dtype.itemsize == 1:  # PyTorch draws no float8
        return f"torch.randn({shape}, device={device}).to({dtype})"
    if dtype.is_floating_point or dtype.is_complex:
        return f"torch.randn({shape}, dtype={dtype}, device={device})"
    # Integers are often indices, and these fit nearly any axis.
    return f"torch.randint(2, {shape}, dtype={dtype}, device={device})"
