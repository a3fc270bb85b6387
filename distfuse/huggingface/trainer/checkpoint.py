"""Writes and reads the parts of a checkpoint. Every rank calls each function here.

A checkpoint has the stock Trainer's files, and differs from its checkpoints in three:

- `optimizer/` holds the optimiser's state, as torch.distributed.checkpoint writes it.
- `data_position.json` says how far the data has been read.
- There is one `rng_state.pth`, since the ranks' generators are in step.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor import empty as empty_dtensor
from torch.optim import Optimizer
from transformers import PreTrainedModel, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import safe_globals
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from distfuse.huggingface.loading import from_pretrained
from distfuse.huggingface.loading.files import open_weights
from distfuse.huggingface.trainer.loader import MeshLoader, Position
from distfuse.ir.errors import ArgumentError, DistfuseError
from distfuse.pytorch.parallel.shared_errors import raising_on_every_rank
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import from_dtensor

_POSITION, _RNG = "data_position.json", "rng_state.pth"
_OPTIMIZER, _STOCK_OPTIMIZER, _SETTINGS = "optimizer", "optimizer.pt", "settings.pt"


def _is_first() -> bool:
    return Communicator.instance().rank() == 0


@contextlib.contextmanager
def staged(folder: Path, mesh: DeviceMesh) -> Iterator[Path]:
    """Gives a folder to write to, which gets the checkpoint's name once every rank has finished."""
    staging, replaced = (folder.with_name(f".{folder.name}.{end}") for end in ("new", "old"))
    with raising_on_every_rank(mesh, "saving a checkpoint"):
        if _is_first():
            for leftover in folder.parent.glob(f".{PREFIX_CHECKPOINT_DIR}-*.new"):
                shutil.rmtree(leftover, ignore_errors=True)
            staging.mkdir(parents=True)
    yield staging
    Communicator.instance().barrier()
    with raising_on_every_rank(mesh, "saving a checkpoint"):
        if _is_first():
            _check_shards(staging / _OPTIMIZER)
            for path in filter(Path.is_file, staging.rglob("*")):
                with path.open("rb") as file:  # It must be on disk before an older one is deleted.
                    os.fsync(file.fileno())
            if folder.exists():
                shutil.rmtree(replaced, ignore_errors=True)
                folder.rename(replaced)
            staging.rename(folder)
            shutil.rmtree(replaced, ignore_errors=True)


def _check_shards(folder: Path) -> None:
    stored = FileSystemReader(folder).read_metadata().storage_data if folder.exists() else {}
    for path in sorted({folder / x.relative_path for x in stored.values()}):
        if not path.exists():
            raise DistfuseError(
                f"Another rank's file has not reached {path}. Give all ranks the same output_dir, "
                "on a file system that their hosts share."
            )


def load_converted_weights(model: nn.Module, folder: Path, mesh: DeviceMesh) -> bool:
    """Loads weights that `transformers` has saved in another form, and returns whether it has.

    That happens to fused experts, for example. The stock Trainer would skip them with a warning.
    """
    with raising_on_every_rank(mesh, "loading a checkpoint"), contextlib.ExitStack() as stack:
        paths = folder.glob("model*.safetensors") if isinstance(model, PreTrainedModel) else ()
        files = [open_weights(str(path), True, stack) for path in paths]
        stored = {(name, x.shape) for file in files for name, x in file.items()}
    if stored <= {(name, x.shape) for name, x in model.state_dict().items()}:
        return False
    named = model.named_parameters(remove_duplicate=False)
    shardings = {name: from_dtensor(x).sharding for name, x in named if isinstance(x, DTensor)}
    stages: Any = {name: x.mesh for name, x in shardings.items()}
    loaded = from_pretrained(
        folder,
        mesh,
        model_class=type(model),
        config=copy.deepcopy(model.config),
        shardings=shardings,
        stages=None if mesh in stages.values() else stages,
        inputs={},
        activations={},
        dtype=model.dtype,
    )
    model.load_state_dict(loaded.state_dict())
    return True


def save_optimizer(optimizer: Optimizer, folder: Path) -> None:
    """Each rank writes its shards. The state is keyed by the parameters' numbers, as PyTorch's."""
    saved, shards = optimizer.state_dict(), {}
    settings: dict[str, Any] = {"param_groups": saved["param_groups"], "state": {}}
    for number, state in saved["state"].items():
        own = settings["state"][number] = dict(state)
        for name, x in state.items():
            if isinstance(x, DTensor) and any(p.is_partial() for p in x.placements):
                summed = [Replicate() if p.is_partial() else p for p in x.placements]
                x = x.redistribute(placements=summed)
            if isinstance(x, DTensor) or (isinstance(x, Tensor) and x.ndim):
                shards[f"{number}.{name}"] = x
                own[name] = torch.empty(x.shape, dtype=x.dtype, device="meta")
    dcp.save(shards, checkpoint_id=folder / _OPTIMIZER)  # type: ignore[attr-defined]
    if _is_first():
        torch.save(settings, folder / _OPTIMIZER / _SETTINGS)


def load_optimizer(optimizer: Optimizer, folder: Path) -> bool:
    """Loads the state that this or the stock Trainer has saved. Returns whether there is any."""
    is_sharded = (folder / _OPTIMIZER).exists()
    path = folder / _OPTIMIZER / _SETTINGS if is_sharded else folder / _STOCK_OPTIMIZER
    if not (is_sharded or path.exists()):
        return False
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=not is_sharded)
    theirs, ours = (
        [len(x["params"]) for x in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if theirs != ours:
        raise ArgumentError(
            f"The optimiser in {folder} has groups of {theirs} parameters, but this one has "
            f"{ours}. Resume with the same model, and the same parameters frozen."
        )
    parameters, shards = [x for group in optimizer.param_groups for x in group["params"]], {}
    for number, state in saved["state"].items():
        for name, x in state.items():
            if isinstance(x, Tensor) and (x.is_meta or x.ndim):
                state[name] = _placed(x, parameters[number])
                if x.is_meta:
                    shards[f"{number}.{name}"] = state[name]
    if shards:
        dcp.load(shards, checkpoint_id=folder / _OPTIMIZER)  # type: ignore[attr-defined]
    optimizer.load_state_dict(saved)
    return True


def _placed(x: Tensor, parameter: Tensor) -> Tensor:
    """Shards a piece of state like its parameter, or replicates it if it has another shape."""
    if not isinstance(parameter, DTensor):
        return torch.empty_like(x, device=parameter.device) if x.is_meta else x
    mesh = parameter.device_mesh
    placements = parameter.placements if x.shape == parameter.shape else [Replicate()] * mesh.ndim
    if mesh.get_coordinate() is None:  # It belongs to another stage.
        return parameter.new_empty(x.shape, dtype=x.dtype)
    if x.is_meta:
        return empty_dtensor(x.shape, dtype=x.dtype, device_mesh=mesh, placements=placements)
    return distribute_tensor(x, mesh, placements, src_data_rank=None).clone()


def save_generators(folder: Path, device: torch.device) -> None:
    if _is_first():
        states = {"python": random.getstate(), "numpy": np.random.get_state()}
        cuda = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
        torch.save({**states, "cpu": torch.get_rng_state(), **cuda}, folder / _RNG)


def load_generators(folder: Path, device: torch.device) -> None:
    """Gives every rank the first one's generators."""
    for path in sorted(folder.glob("rng_state*.pth"))[:1]:
        with safe_globals():  # type: ignore[no-untyped-call]
            states = torch.load(path, weights_only=True)
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        torch.set_rng_state(states["cpu"])
        if device.type == "cuda" and (cuda := states.get("cuda")) is not None:
            torch.cuda.set_rng_state(cuda if isinstance(cuda, Tensor) else cuda[0], device)


def save_position(position: Position, folder: Path) -> None:
    if _is_first():
        (folder / _POSITION).write_text(json.dumps(position._asdict()))


def load_position(
    folder: Path, state: TrainerState, loader: MeshLoader, args: TrainingArguments
) -> Position:
    if (folder / _POSITION).exists():
        return Position(**json.loads((folder / _POSITION).read_text()))
    # The stock Trainer counts batches, and each of its processes has saved its generators.
    processes = max(len([*folder.glob("rng_state*.pth")]), 1)
    size = (state.train_batch_size or args.train_batch_size) * processes
    epoch, fraction = divmod(state.epoch or 0, 1)
    if not loader.is_sized:
        batches = state.max_steps * args.gradient_accumulation_steps
    elif args.dataloader_drop_last:
        batches = len(loader.dataset) // size
    else:
        batches = -(-len(loader.dataset) // size)
    return Position(int(epoch), round(fraction * batches) * size)
