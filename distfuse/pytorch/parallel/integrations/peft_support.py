"""Fits PEFT to parallelised models, in a program that has imported PEFT.

Nothing here imports it. It may be imported after `parallelize`, so the corrections wait for the
first submodule that is registered after that, which comes before PEFT looks at any weight.

- On a mesh with an axis called "tp", PEFT sizes an adapter for this rank's shard of the weight. A
  parallelised model computes with whole shapes.
- `PeftModel.save_pretrained` writes on every rank, and hangs if one rank calls it alone.
- PEFT and transformers' `load_adapter` cut what they load into shards, and fail on a rank of
  another stage.
- DoRA's test for a quantised weight is a graph break in every layer.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from distfuse.pytorch.parallel.eager import wholes
from distfuse.pytorch.parallel.integrations.saving import (
    expect_every_rank,
    gather_to_first_rank,
    write_on_first_rank,
)
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.tensor.device_mesh import DeviceMesh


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
    wrappers: dict[str, Callable[..., Any]] = {
        "_get_in_out_features": _whole_sizes,
        "_reshard_dtensor_values_for_load": _whole_values,
        "dequantize_module_weight": _weight,
        "DtensorShardOperation": _shard_reader,
    }
    # Each method's module has imported these functions by their names.
    importers = "peft.", "transformers.core_model_loading"
    for module in [x for name, x in sys.modules.items() if name.startswith(importers)]:
        for name in wrappers.keys() & vars(module):
            setattr(module, name, functools.partial(wrappers[name], getattr(module, name)))
    peft.PeftModel.save_pretrained = _collective(peft, peft.PeftModel.save_pretrained)


def _is_parallelised(x: Any) -> bool:
    return isinstance(x, DTensor) and wholes.is_served(x)


def _whole_sizes(sizes: Callable[[nn.Module], Any], module: nn.Module) -> Any:
    """Returns the layer's numbers of input and output features."""
    if isinstance(module, nn.Linear) and _is_parallelised(module.weight):
        return module.in_features, module.out_features
    if isinstance(module, nn.Embedding) and _is_parallelised(module.weight):
        return module.num_embeddings, module.embedding_dim
    return sizes(module)


def _whole_values(shard: Callable[..., Any], model: nn.Module, state: dict[str, Any]) -> Any:
    """Keeps those of a parallelised model whole, since its `load_state_dict` shards them."""
    ours = {name for name, x in model.named_parameters() if _is_parallelised(x)}
    return state | shard(model, {name: x for name, x in state.items() if name not in ours})


def _shard_reader(reader: Callable[[Any], Any], x: Any) -> Any:
    """A rank reads nothing of another stage's weight."""
    if not (_is_parallelised(x) and wholes.is_absent(x)):
        return reader(x)
    empty = x.detach().to_local()
    return SimpleNamespace(shard_tensor=lambda *args, **kwargs: empty.clone())


def _weight(dequantized: Callable[[nn.Module], Any], module: nn.Module) -> Any:
    """Spares an ordinary weight the test. Dynamo takes a DTensor for one. HQQ's is in `W_q`."""
    is_plain = type(getattr(module, "weight", None)) is nn.Parameter and not hasattr(module, "W_q")
    return module.weight if is_plain else dequantized(module)


def saves(module: nn.Module) -> bool:
    """Returns whether the module's `save_pretrained` is the one below."""
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))


def _collective(peft: Any, save: Callable[..., None]) -> Callable[..., None]:
    """All ranks gather the adapters, and no other weight. The first then runs PEFT's own method."""

    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("state_dict")
        tensors: Any = model.parameters() if given is None else given.values()
        if (sharded := next(filter(_is_parallelised, tensors), None)) is None:
            save(model, *args, **kwargs)
            return
        mesh, call = DeviceMesh.from_torch(sharded.device_mesh), inspect.signature(save)
        if wholes.is_staged(sharded):  # A pipeline has all ranks.
            mesh = DeviceMesh(range(Communicator.instance().size()))
        options = (bound := call.bind(model, *args, **kwargs)).arguments
        selected = options.get("selected_adapters") or model.peft_config
        embeddings = options.get("save_embedding_layers", "auto")
        expect_every_rank(mesh, "save_pretrained")
        states = {
            name: peft.get_peft_model_state_dict(
                model, given, name, save_embedding_layers=embeddings
            )
            for name in model.peft_config
            if name in selected
        }
        # Only recent versions of PEFT have gathered them.
        states = {k: gather_to_first_rank(x, mesh, "save_pretrained") for k, x in states.items()}

        def state_of(model: nn.Module, *, adapter_name: str, **options: Any) -> Any:
            return states[adapter_name]

        def write(folder: str) -> None:
            options.update(save_directory=folder, is_main_process=True)
            with mock.patch.object(peft.peft_model, "get_peft_model_state_dict", state_of):
                save(*bound.args, **bound.kwargs)

        write_on_first_rank(options["save_directory"], write, mesh, "save_pretrained")

    return save_pretrained
