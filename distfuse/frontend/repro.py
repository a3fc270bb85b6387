"""Standalone scripts that make a call again, on random data. Errors log one."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch

from distfuse.frontend import script
from distfuse.runtime.distributed_tensor import DistributedTensor
from distfuse.runtime.records import Record
from distfuse.version import VERSION

logger = logging.getLogger("distfuse")

_MAX_LOGGED_RECORDS = 2000


def repro_script(records: Sequence[Record], fusion_id: int | None, inputs: str | None) -> str:
    """`inputs` comes from `describe`. Without it the script only records the definition."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    lines = [
        f"# distfuse {VERSION}, torch {torch.__version__}, CUDA {torch.version.cuda}",
        *(f"# GPU {k}: {torch.cuda.get_device_name(k)}" for k in gpus),
        "import torch",
        "from distfuse import DataType, DeviceMesh, FusionDefinition, distribute",
        script.function(records, fusion_id),
        "with FusionDefinition() as fd:"
        if len(records) <= script.MAX_LENGTH
        else f"with FusionDefinition(max_length={len(records)}) as fd:",
        f"    {script.function_name(fusion_id)}(fd)",
    ]
    return "\n".join(lines if inputs is None else [*lines, "", inputs]) + "\n"


def describe(inputs: Sequence[Any], device: torch.device | None = None) -> str:
    """The statements that make inputs like these, and execute on them. It keeps no tensor alive."""
    entries = "".join(f"    {_expression(x)},\n" for x in inputs)
    option = "" if device is None else f', device="{device}"'
    return f"inputs = [\n{entries}]\noutputs = fd.execute(inputs{option})"


def failure(
    doing: str, records: Sequence[Record], fusion_id: int | None, inputs: str | None
) -> str:
    heading = f"An error arose while {doing} {script.function_name(fusion_id)}."
    if len(records) > _MAX_LOGGED_RECORDS:
        return f"{heading} It is too long to log; fd.repro_script_for(inputs) gives a script."
    return f"{heading} This script repeats it:\n{repro_script(records, fusion_id, inputs)}"


def _expression(x: Any) -> str:
    """Anything may come here, since a wrong argument is the commonest error."""
    match x:
        case list() | tuple():
            return f"[{', '.join(map(_expression, x))}]"
        case DistributedTensor():
            whole = _random(x.shape, x.dtype, f'"{x.local.device.type}"')
            return f"distribute({whole}, {script.literal(x.sharding)})"
        case torch.Tensor() if x.layout is torch.strided and not x.is_nested:
            return _tensor(x)
        case bool() | int() | float() | complex():
            return script.literal(x)
    return "None" if x is None else ascii(f"<a {type(x).__name__}>")


def _tensor(x: torch.Tensor) -> str:
    shape, strides, device = tuple(x.shape), x.stride(), f'"{x.device}"'
    offset = x.storage_offset() % math.ceil(16 / x.itemsize)  # alignment decides the kernel too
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
