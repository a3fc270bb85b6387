"""`from_pretrained`: a checkpoint's name and a mesh go in, and a parallelised model comes out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from distfuse.huggingface import layout
from distfuse.huggingface.loading.checkpoint import Checkpoint
from distfuse.ir.errors import DistfuseError
from distfuse.ir.placement import Sharding
from distfuse.pytorch.parallel.convert import convert
from distfuse.pytorch.parallel.shared_errors import raising_on_every_rank
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.tensor.device_mesh import DeviceMesh, own_coordinates
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor

_LOCATING = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_PLACING = ("device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size")
_REFUSED = {
    **dict.fromkeys(_PLACING, "the mesh places the weights"),
    **dict.fromkeys(("gguf_file", "quantization_config"), "quantised weights cannot be sharded"),
    **dict.fromkeys(("kernel_config", "use_kernels"), "distfuse generates its own kernels"),
}


def from_pretrained(
    name: str | os.PathLike[str],
    mesh: DeviceMesh,
    *,
    model_class: Any = None,
    shardings: Mapping[str, Sharding] | None = None,
    inputs: Mapping[str, Sharding] | None = None,
    activations: Mapping[str, Sharding] | None = None,
    fully_shard: str | None = None,
    recompute: Collection[str] = (),
    stages: Mapping[str, DeviceMesh] | None = None,
    microbatches: int = 1,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    cuda_graphs: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads a model from the Hub or a folder, and returns it parallelised. All ranks call this.

    Each rank reads only its own shards. `model_class` is a `transformers` model class or an Auto
    class, by default the one that the config names. The next ten options are `parallelize`'s,
    and each mapping that is left out comes from `shardings(model, mesh)`. The others go to the
    class's own `from_pretrained`: `dtype`, `revision`, `config`, values for the config, and so on.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"from_pretrained takes a distfuse.DeviceMesh, not {mesh!r}.")
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise TypeError(
            f"model_class is a class such as AutoModelForCausalLM, not {model_class!r}."
        )
    for key, reason in _REFUSED.items():
        if kwargs.pop(key, None):
            raise TypeError(f"from_pretrained takes no {key}: {reason}.")
    own_coordinates(mesh)
    chosen: dict[str, Any] = {"shardings": shardings, "inputs": inputs, "activations": activations}
    chosen |= {"stages": stages} if stages is not None or "pp" in mesh.names else {}
    given: dict[str, Any] = {key: x for key, x in chosen.items() if x is not None}
    with contextlib.ExitStack() as stack:
        # The Hub's cache has locks, so one rank fetches a file and the others find it there.
        if kwargs.pop("force_download", False):
            with raising_on_every_rank(mesh, "from_pretrained"):
                if Communicator.instance().local_rank() == 0:
                    forced = kwargs | {"force_download": True}
                    _without_weights(os.fspath(name), model_class, Checkpoint(stack), forced)
        checkpoint = Checkpoint(stack)
        with raising_on_every_rank(mesh, "from_pretrained"):
            result = _without_weights(os.fspath(name), model_class, checkpoint, kwargs)
            model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
            if len(given) < len(chosen):
                given = layout.shardings(model, mesh) | given

        def read(wanted: Mapping[Tensor, Sharding]) -> dict[Tensor, DistributedTensor]:
            with raising_on_every_rank(mesh, "from_pretrained"):
                return checkpoint.read(wanted)

        given |= {"param_dtype": param_dtype, "reduce_dtype": reduce_dtype, "recompute": recompute}
        given["microbatches"] = microbatches
        convert(model, **given, fully_shard=fully_shard, cuda_graphs=cuda_graphs, read=read)
    return result


def _without_weights(
    name: str, model_class: Any, checkpoint: Checkpoint, kwargs: dict[str, Any]
) -> Any:
    config = _config_of(name, kwargs)
    with checkpoint.deferring():
        model_class = model_class or _class_of(name, config)
        result = model_class.from_pretrained(name, use_kernels=False, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    checkpoint.check_complete(model)
    if model.can_generate() and kwargs.get("generation_config") is None:
        _check_generation_config(name, kwargs)
    # Weights may be new only in a model that differs from the one that was saved.
    changes = kwargs.keys() & ({"config", *vars(model.config), *model.config.attribute_map})
    is_as_saved = type(model).__name__ in (config.get("architectures") or ())
    if is_as_saved and changes <= {"dtype"} and not kwargs.get("ignore_mismatched_sizes"):
        checkpoint.check_nothing_is_missing(model)
    return result


def _config_of(name: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config as it is stored, and refuses checkpoints of other kinds."""
    if not os.path.isdir(name) and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise FileNotFoundError(f"from_pretrained: {name} is neither a folder nor a Hub name.")
    locating = _locating(kwargs)
    if adapter := find_adapter_config_file(name, **locating):
        raise DistfuseError(
            f"from_pretrained: {name} holds a PEFT adapter. Load the base model that {adapter} "
            f"names, and then call peft.PeftModel.from_pretrained(model, {name!r})."
        )
    source = kwargs.get("config") or name
    if isinstance(source, PreTrainedConfig):
        config = source.to_dict()
    elif not (config := PreTrainedConfig.get_config_dict(source, **locating)[0]):
        folder = os.path.join(source, locating.get("subfolder", ""))
        raise FileNotFoundError(f"from_pretrained: {folder} has no {CONFIG_NAME}.")
    parts = (config, config.get("text_config") or {})
    if quantised := next(filter(None, (part.get("quantization_config") for part in parts)), None):
        raise DistfuseError(
            f"from_pretrained: {name} is quantised ({quantised.get('quant_method', 'unnamed')}), "
            "and quantised weights cannot be sharded. Load a checkpoint of floating-point weights."
        )
    return config


def _check_generation_config(name: str, kwargs: Mapping[str, Any]) -> None:
    """Raises for a damaged file, which `transformers` takes for an absent one."""
    cached: dict[str, Any] = _locating(kwargs) | {"local_files_only": True}
    try:
        cached_file(name, GENERATION_CONFIG_NAME, **cached)
    except OSError:
        return
    GenerationConfig.from_pretrained(name, **cached)


def _locating(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in _LOCATING if key in kwargs}


def _class_of(name: str, config: Mapping[str, Any]) -> Any:
    architecture = next(iter(config.get("architectures") or ()), None)
    # A class that comes with the checkpoint is reached through an Auto class.
    remote = (config.get("auto_map") or {}).items()
    autos = [auto for auto, path in remote if str(path).endswith(f".{architecture}")]
    for candidate in filter(None, (*autos, architecture)):
        if hasattr(transformers, candidate):
            return getattr(transformers, candidate)
    raise DistfuseError(
        f"from_pretrained: the config of {name} names no class of transformers under "
        f'"architectures", but {architecture}. Pass one, as in model_class=AutoModelForCausalLM.'
    )
