"""Corrects two things that PEFT assumes about DTensors, in a program that has imported PEFT.

Nothing here imports it. It may be imported after `parallelize`, so the corrections wait for the
first submodule that is registered after that, which comes before PEFT looks at any weight.

- On a mesh with an axis called "tp", PEFT sizes an adapter for this rank's shard of the weight. A
  parallelised model computes with whole shapes.
- `PeftModel.save_pretrained` writes on every rank, and hangs if one rank calls it alone.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from distfuse.pytorch.parallel.eager import wholes
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor.device_mesh import DeviceMesh

_SIZES = "_get_in_out_features"


def install() -> None:
    _watch_registrations()
    _correct_if_imported()


@functools.cache
def _watch_registrations() -> None:
    register_module_module_registration_hook(_correct_if_imported)


def _correct_if_imported(*registration: Any) -> None:
    if not torch.compiler.is_compiling() and hasattr(peft := sys.modules.get("peft"), "PeftModel"):
        _correct(peft)


@functools.cache
def _correct(peft: Any) -> None:
    # Each method's module has imported the function by its name.
    for name, module in [*sys.modules.items()]:
        if name.startswith("peft.") and (sizes := vars(module).get(_SIZES)):
            setattr(module, _SIZES, functools.partial(_whole_sizes, sizes))
    peft.PeftModel.save_pretrained = _collective(peft.PeftModel.save_pretrained)


def _is_parallelised(x: Any) -> bool:
    return isinstance(x, DTensor) and wholes.is_served(x)


def _whole_sizes(sizes: Callable[[nn.Module], Any], module: nn.Module) -> Any:
    """Returns the layer's numbers of input and output features."""
    if isinstance(module, nn.Linear) and _is_parallelised(module.weight):
        return module.in_features, module.out_features
    if isinstance(module, nn.Embedding) and _is_parallelised(module.weight):
        return module.num_embeddings, module.embedding_dim
    return sizes(module)


def _collective(save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        state = kwargs.get("state_dict")
        tensors: Any = model.parameters() if state is None else state.values()
        if (sharded := next(filter(_is_parallelised, tensors), None)) is None:
            save(model, *args, **kwargs)
            return
        mesh, communicator = DeviceMesh.from_torch(sharded.device_mesh), Communicator.instance()
        call = inspect.signature(save).bind(model, *args, **kwargs)
        call.arguments.setdefault("is_main_process", communicator.rank() == mesh.ranks[0])
        what = "PeftModel.save_pretrained, which every rank must call"
        with communicator.sharded_call(mesh.sorted_ranks):
            communicator.check_desync(mesh.sorted_ranks, Fingerprint.named(what), is_new=True)
            save(*call.args, **call.kwargs)
            end = Fingerprint.named("the end of PeftModel.save_pretrained")
            communicator.check_desync(mesh.sorted_ranks, end, is_new=True)

    return save_pretrained
