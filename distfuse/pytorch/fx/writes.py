"""Tells which operands of an ATen operator it writes to."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from distfuse import _torch
from distfuse.pytorch.fx.fx_meta import aten

# Their schemas declare no write.
BATCH_NORMS = {aten.native_batch_norm.default, aten.cudnn_batch_norm.default}


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    places = _written_arguments(op)
    if op in BATCH_NORMS and args[5]:  # In training, they update the running statistics.
        places = [(3, "running_mean"), (4, "running_var")]
    return tensors_among([args[k] if k < len(args) else kwargs.get(name) for k, name in places])


def tensors_among(operands: Sequence[Any]) -> list[Tensor]:
    """Returns the tensors among an operator's operands. It is several times as quick as pytree."""
    found = []
    for x in operands:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, (list, tuple)):
            found += tensors_among(x)
    return found


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(_torch.schema_of(op).arguments)
    return [(k, x.name) for k, x in arguments if x.alias_info and x.alias_info.is_write]
