"""Gives values to a model that is on the meta device, without ever holding all of it.

parameters.py calls this while it shards a model. Each module's initialiser runs on whole copies of
just the tensors that it writes, and only this rank's shards of them are kept.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distfuse import _torch
from distfuse._torch import TorchDispatchMode
from distfuse.ir.errors import DefinitionError
from distfuse.pytorch.parallel import attributes
from distfuse.pytorch.parallel.parameter_shards import ParameterShards


def initialise(model: nn.Module, shards: ParameterShards) -> None:
    """Runs the initialisers in turn, and raises an error that names any tensor left unset."""
    blank, touched = {x for x in shards.names if x.is_meta}, set[Tensor]()
    for module, method in _initialisers(model, None):
        own = {*module.parameters(recurse=False), *module.buffers(recurse=False)}
        # Some also write to their children's. A run on the meta device tells which.
        on_meta = {x: _like(x, torch.empty_like(x, device="meta")) for x in _held_by(module)}
        with _Writes() as writes:
            after = _run(method, shards, on_meta)
        seen = {x for x, y in on_meta.items() if writes.reached(y) or after[x] is not y}
        touched |= seen
        written = [x for x in on_meta if x in blank and (x in own or x in seen)]
        wholes = {x: _like(x, _whole(x, shards)) for x in written}
        after = _run(method, shards, on_meta | wholes) if wholes else {}
        for x in written:
            shards.keep(x, after[x].detach())
    blank -= {x for x in touched if x.dtype is torch.bool}  # Bool has no spare sentinel.
    unset = [name for x, name in shards.names.items() if x in blank and _is_unset(x, shards)]
    prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    plain = attributes.tensors_in(prefixes)
    unset += (prefixes[module] + name for (module, name, *_), x in plain.items() if _is_lost(x))
    if unset:
        raise DefinitionError(
            f"parallelize: {', '.join(unset)} are on the meta device, and no reset_parameters() "
            "gives all their values. Add that method to their modules, or create them on a real "
            "device."
        )


class _Writes(TorchDispatchMode):
    """Records the storages that are written to. A version would miss a write to `.data`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if _torch.schema_of(op).is_mutable and isinstance(result, Tensor):
            self._storages.append(result.untyped_storage())
        return result

    def reached(self, x: Tensor) -> bool:
        return any(storage is x.untyped_storage() for storage in self._storages)


def _initialisers(
    module: nn.Module, inherited: Any
) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    """Yields each module with its initialisers, children first.

    `_init_weights` is how a `transformers` model initialises its submodules.
    """
    for_parts = getattr(module, "_init_weights", inherited)
    for child in module.children():
        yield from _initialisers(child, for_parts)
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(method := getattr(module, name, None)):
            yield module, method
    if for_parts:
        yield module, functools.partial(for_parts, module)


def _run(
    method: Callable[[], object], shards: ParameterShards, replacements: Mapping[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    shards.install(replacements)
    try:
        with torch.no_grad(), torch.device(shards.device):
            method()
        return shards.installed()
    finally:
        shards.install({})


def _held_by(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _blank(tensor: Tensor) -> float:
    """Returns a sentinel that marks an element as unset, since no initialiser would leave it."""
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return 0 if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max


def _whole(tensor: Tensor, shards: ParameterShards) -> Tensor:
    if tensor in shards.by_tensor:
        return shards.by_tensor[tensor].full_tensor()
    return torch.full_like(tensor, _blank(tensor), device=shards.device)


def _is_unset(tensor: Tensor, shards: ParameterShards) -> bool:
    whole = _whole(tensor, shards)
    if math.isnan(_blank(tensor)):
        return bool(whole.isnan().any())
    return bool(whole.numel() and (whole == _blank(tensor)).all())


def _is_lost(attribute: Tensor) -> bool:
    """Returns whether a plain attribute is left on the meta device.

    Parameters do not count: an RNN keeps a second list of them, and renews that list itself.
    """
    return attribute.is_meta and not isinstance(attribute, nn.Parameter)
