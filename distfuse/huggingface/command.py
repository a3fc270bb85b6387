"""`python -m distfuse plan`: chooses a mesh and a layout for a model, from its config alone.

The model is built on the meta device with float32 weights, and computes in bfloat16. Progress goes
to stderr. The layout goes to stdout as Python, with the plan of the whole model as a comment.
"""

from __future__ import annotations

import json
import os
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from distfuse.hardware import Hardware
from distfuse.ir.errors import DistfuseError
from distfuse.pytorch import plan
from distfuse.pytorch.choosing.judge import Step
from distfuse.pytorch.choosing.keywords import Keywords
from distfuse.pytorch.choosing.search import Chosen, choose
from distfuse.runtime.tensor.device_mesh import DeviceMesh

_TOKENS, _IMAGES = 4096, 64  # for each GPU, by default
# The tables of transformers' Auto classes. A model's class tells by them what labels it takes.
_BY_TOKEN = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
_BY_SAMPLE = ("IMAGE_CLASSIFICATION", "SEQUENCE_CLASSIFICATION")
_AXIS_NAMES = {"experts": "ep", "batch": "dp", "weights": "tp", "activations": "cp"}


def run(
    name: str,
    gpus: int,
    hardware: Hardware,
    batch: int | None,
    sequence: int | None,
    svg: str | None,
) -> None:
    start = time.monotonic()

    def progress(line: str) -> None:
        print(f"[{time.monotonic() - start:3.0f} s] {line}", file=sys.stderr, flush=True)

    if svg and not os.path.isdir(folder := os.path.dirname(svg) or "."):
        raise DistfuseError(f"--svg: there is no folder {folder}.")
    model = _meta_model(name)
    example = _example(model, gpus, batch, sequence)
    size, shape = model.num_parameters(), [*next(iter(example.values())).shape]
    about = f"{type(model).__name__} of {size:,} parameters, on a batch of shape {shape}"
    progress(about)
    step = Step(hardware, torch.bfloat16, None, None, torch.optim.AdamW)
    meshes = [*meshes_of(gpus, hardware.ranks_per_node)]
    chosen = choose(model, example, meshes, hardware.gpu.memory_bytes, step, progress)
    mesh, layout = _with_usual_names(chosen)
    ranks = f"torch.arange({gpus}).view({', '.join(map(str, mesh.shape))})"
    print(
        f"# {about}\nmesh = df.DeviceMesh({ranks}, names={mesh.names})\nlayout = {layout}\n",
        flush=True,
    )
    progress("planning the whole model in that layout")
    report = plan(model, example, **layout, hardware=hardware)
    print(textwrap.indent(str(report), "# "))
    if svg:
        report.svg(svg)


def _meta_model(name: str) -> PreTrainedModel:
    path = os.path.expanduser(name)
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".json")
    file = os.path.join(path, transformers.CONFIG_NAME) if os.path.isdir(path) else path
    if (is_path or file != path) and not os.path.isfile(file):
        raise DistfuseError(f"There is no file {file}. Give a Hub name, a folder or a config.json.")
    try:
        # Attention is distfuse's own, whichever package the config asks for.
        config = AutoConfig.from_pretrained(path, trust_remote_code=False, attn_implementation=None)
        config.get_text_config().use_cache = False
        with torch.device("meta"):
            return _class_of(config)(config).float().train()  # type: ignore[no-any-return]
    except Exception as error:  # A config's values are checked in many ways, if at all.
        raise DistfuseError(f"No model can be built from {name}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    text = str(error).strip().partition("\n\n")[0] or type(error).__name__
    if isinstance(error.__context__, json.JSONDecodeError | UnicodeDecodeError):
        return f"{text} It must be JSON in UTF-8, without a byte order mark: {error.__context__}"
    if "trust_remote_code" in str(error):  # The command has no such option.
        return "it has code of its own, which is not run. Give the model to df.choose_shardings."
    return text


def _class_of(config: PreTrainedConfig) -> Any:
    """Returns the class that the config names, or else one that has a loss."""
    named = (getattr(transformers, x, None) for x in config.architectures or ())
    fitting = (x for x in named if getattr(x, "config_class", None) is type(config))
    usual = (x for task in (*_BY_TOKEN, *_BY_SAMPLE) for x in _classes(task, config))
    return next(fitting, None) or next(usual, transformers.AutoModel.from_config)


def _classes(task: str, config: PreTrainedConfig) -> Sequence[type]:
    found = getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(type(config), ())
    return found if isinstance(found, tuple) else (found,)


def _example(
    model: PreTrainedModel, gpus: int, batch: int | None, sequence: int | None
) -> dict[str, torch.Tensor]:
    config, main = model.config, model.main_input_name
    if main == "input_ids":
        longest = getattr(config.get_text_config(), "max_position_embeddings", None) or _TOKENS
        length = sequence or min(longest, _TOKENS)
        shape = batch or gpus * max(_TOKENS // length, 1), length
        x = torch.empty(shape, dtype=torch.long, device="meta")
    elif main == "pixel_values" and not sequence:
        size, channels = getattr(config, "image_size", 224), getattr(config, "num_channels", 3)
        sides = (size, size) if isinstance(size, int) else size
        x = torch.empty(batch or gpus * _IMAGES, channels, *sides, device="meta")
    else:
        raise DistfuseError(
            f"{type(model).__name__} takes {main}. This command makes up tokens, or images without "
            "--sequence. For other inputs, give df.choose_shardings an example."
        )
    example = {main: x}
    if main == "input_ids" and any(type(model) in _classes(task, config) for task in _BY_TOKEN):
        example["labels"] = x
    elif any(type(model) in _classes(task, config) for task in _BY_SAMPLE):
        example["labels"] = torch.empty(len(x), dtype=torch.long, device="meta")
    return example


def meshes_of(gpus: int, per_node: int) -> Iterator[DeviceMesh]:
    """Yields the mesh of one axis, and those of two whose inner axis stays within a node."""
    ranks = torch.arange(gpus)
    yield DeviceMesh(ranks)
    for inner in range(2, min(per_node, gpus // 2) + 1):
        is_new = inner * inner <= gpus if gpus <= per_node else per_node % inner == 0
        if gpus % inner == 0 and is_new:  # Within one node, a mesh is as good as its transpose.
            yield DeviceMesh(ranks.view(-1, inner))


def _with_usual_names(chosen: Chosen) -> tuple[DeviceMesh, Keywords]:
    old, layout = chosen.mesh, chosen.keywords
    names = [next((y for x, y in _AXIS_NAMES.items() if x in uses), "dp") for uses in chosen.uses]
    if len({*names}) < len(names):
        k = old.names.index(layout["fully_shard"] or old.names[-1])
        names[k] = "fsdp" if layout["fully_shard"] else f"inner_{names[k]}"
    mesh = DeviceMesh(old.grid(), names)
    for option in ("shardings", "inputs", "activations"):
        layout[option] = {name: replace(x, mesh=mesh) for name, x in layout[option].items()}
    layout["fully_shard"] = dict(zip(old.names, names)).get(layout["fully_shard"])
    return mesh, layout
