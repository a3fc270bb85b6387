"""Makes Hugging Face's `save_pretrained` work on a parallelised model, by duck typing.

The weights are gathered one at a time into the first rank's host memory. That rank alone runs the
model's own method, into a folder of its own, and then moves the finished files into place.
"""

from __future__ import annotations

import inspect
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn
from torch.distributed.tensor import DTensor

from distfuse.ir.placement import Mesh
from distfuse.pytorch.parallel.parameters import gathered
from distfuse.pytorch.parallel.shared_errors import raising_on_every_rank
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint

# A whole checkpoint, one of its numbered files, or their index.
_WEIGHTS = re.compile(r".+\.safetensors(\.index.*\.json)?")


class ParallelSave:
    """Replaces `save_pretrained`. Every rank calls it, unless it is given whole tensors."""

    def __init__(self, module: nn.Module, mesh: Mesh, save: Callable[..., Any]) -> None:
        self._module, self._mesh, self.__wrapped__ = module, mesh, save

    def __call__(self, /, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        names = [*inspect.signature(self.__wrapped__).parameters][1:]
        kwargs = dict(zip(names, args), **kwargs)
        given = kwargs.get("state_dict")
        state = self._module.state_dict() if given is None else given
        if not any(isinstance(x, DTensor) for x in state.values()):
            return self.__wrapped__(save_directory, **kwargs)
        methods: dict[str, Any] = {}
        if getattr(self._module, "_hf_peft_config_loaded", False):  # It saves only its adapter.
            expect_every_rank(self._mesh, "save_pretrained")
            adapter = self._module.get_adapter_state_dict(state_dict=state)  # type: ignore[operator]
            adapter = gather_to_first_rank(adapter, self._mesh, "save_pretrained")
            state, methods = {}, {"get_adapter_state_dict": lambda **options: adapter}
        wholes = gather_to_first_rank(state, self._mesh, "save_pretrained")
        if given is not None:
            kwargs["state_dict"] = wholes
        if "is_main_process" in kwargs:
            kwargs["is_main_process"] = True

        def write(folder: str) -> None:
            # `transformers` would write only on the job's rank 0, which the mesh may lack.
            methods.update(state_dict=wholes.copy, should_save_on_this_rank=bool)
            with mock.patch.dict(vars(self._module), methods):
                self.__wrapped__(folder, **kwargs)

        return write_on_first_rank(save_directory, write, self._mesh, "save_pretrained")


def gather_to_first_rank(state: Mapping[str, Any], mesh: Mesh, what: str) -> dict[str, Any]:
    """Returns whole tensors on the CPU on the mesh's first rank, and nothing on the others."""
    expect_every_rank(mesh, what)
    return gathered(state, keep=Communicator.instance().rank() == mesh.ranks[0])


def expect_every_rank(mesh: Mesh, what: str) -> None:
    """Ends the job, before a gather could hang, if some ranks are making another call."""
    call = Fingerprint.named(f"{what}, which every rank must call")
    Communicator.instance().check_desync(mesh.sorted_ranks, call, is_new=True)


def write_on_first_rank(
    folder: str | os.PathLike[str], write: Callable[[str], object], mesh: Mesh, what: str
) -> None:
    """Has the first rank `write` a folder's files. All ranks wait for it, and share its error.

    The folder's earlier files are replaced only once all new ones are complete.
    """
    with raising_on_every_rank(mesh, what):
        if (rank := Communicator.instance().rank()) != mesh.ranks[0]:
            return
        target = Path(os.path.abspath(folder))
        # A fixed name reclaims what a killed job left. `push_to_hub` reads the innermost name.
        scratch = target / f".saving-{rank}"
        staged = scratch / target.name
        shutil.rmtree(scratch, ignore_errors=True)
        target.mkdir(parents=True, exist_ok=True)
        try:
            staged.mkdir(parents=True)
            if (card := target / "README.md").is_file():  # A save may add to the model card.
                shutil.copy(card, staged)
            write(str(staged))
            _move(staged, target)
        except Exception as error:
            error.add_note(f"It was writing to {target}.")
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    """Moves the files, and removes older weights, which loading might prefer to the new ones."""
    target.mkdir(exist_ok=True)
    new = sorted(source.iterdir(), key=lambda path: path.suffix == ".json")
    for path in new:
        _move(path, target / path.name) if path.is_dir() else path.replace(target / path.name)
    names = {path.name for path in new}
    saved = {*map(_checkpoint_of, names)} - {None}
    for path in target.iterdir():
        if path.name not in names and _checkpoint_of(path.name) in saved:
            path.unlink()


def _checkpoint_of(file: str) -> tuple[str, ...] | None:
    """Names the checkpoint that a file of weights belongs to: ("model",) or ("model", "fp16")."""
    if not _WEIGHTS.fullmatch(file):
        return None
    words = re.sub(r"-\d{5}-of-\d{5}", "", file).split(".")
    return tuple(word for word in words if word not in ("safetensors", "index", "json"))
