"""Runs `transformers`' own `from_pretrained` without reading the weights, and reads shards later.

The model comes back with a meta tensor for each weight that the files hold, which `transformers`
treats as it does one that is offloaded to disk. Only what it initialises has memory: buffers such
as RoPE's, and a new head. No step here communicates.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils
from transformers.utils.logging import set_tqdm_hook

from distfuse.huggingface.loading import files
from distfuse.huggingface.loading.lazy import LazyTensor
from distfuse.ir.errors import DistfuseError
from distfuse.ir.guards import current
from distfuse.ir.placement import Sharding
from distfuse.mesh.shards import span
from distfuse.pytorch.parallel.meta.replay import blank, is_unset
from distfuse.pytorch.parallel.parameter_shards import slots_of
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.tensor.device_mesh import coordinates_in
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, own_shape


class Checkpoint:
    """The files of one call of `from_pretrained`, which stay open until `stack` closes."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._open = functools.partial(files.open_weights, stack=stack)
        self._stored: dict[Tensor, LazyTensor] = {}  # by the model's meta tensor
        self._unset: set[Tensor] = set()
        self._files: dict[str, str] = {}  # by the name that a tensor is stored under
        self._info: Any = None  # `transformers`' account of the missing and mismatched keys

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Inside this context, `transformers` loads a model's weights as meta tensors."""
        with (
            _wrapping(PreTrainedModel, "_load_pretrained_model", self._load, staticmethod),
            _wrapping(modeling_utils, "load_state_dict", self._state_of),
            _wrapping(modeling_utils, "get_checkpoint_shard_files", _files_in_index),
        ):
            yield

    def check_complete(self, model: nn.Module) -> None:
        """Refuses a model in which some weight would get no values, or not the stored ones."""
        named = (*model.named_parameters(), *model.named_buffers())
        known = self._stored.keys() | self._unset
        if lost := [name for name, x in named if x.is_meta and x not in known]:
            raise DistfuseError(
                f"from_pretrained: {type(model).__name__} derives {_some(lost)} from other weights "
                "while it is loaded. Load it with transformers, and give it to parallelize."
            )

    def check_nothing_is_missing(self, model: nn.Module) -> None:
        if missing := [
            name for name, _ in model.named_parameters() if name in self._info.missing_keys
        ]:
            raise DistfuseError(
                f"from_pretrained: {self._files_of([])} lacks {_some(missing)}, which its config "
                f"gives a {type(model).__name__}. ignore_mismatched_sizes=True would initialise "
                "them afresh."
            )

    def _files_of(self, keys: list[str]) -> str:
        """Names the files that hold the model's `keys` under a like name, or else all files."""
        alike = (
            path
            for stored, path in self._files.items()
            if any(stored.endswith(key) or key.endswith(stored) for key in keys)
        )
        return _some([*dict.fromkeys(alike)] or [*dict.fromkeys(self._files.values())])

    def read(self, shardings: Mapping[Tensor, Sharding]) -> dict[Tensor, DistributedTensor]:
        """Returns this rank's shards of those tensors that the files hold, on its device."""
        device, shards = Communicator.instance().device, {}
        for x, sharding in shardings.items():
            if x in self._stored:
                local = torch.empty(own_shape(x.shape, sharding), dtype=x.dtype, device=device)
                shards[x] = DistributedTensor(local, sharding, tuple(x.shape))
        for x, shard in shards.items():
            mesh, placements = shard.mesh, shard.sharding.placements
            if (at := coordinates_in(mesh)) is None:  # It belongs to another stage.
                continue
            starts = [current(span(mesh, shard.shape, placements, d, at)[0]) for d in range(x.ndim)]
            self._stored[x].read(shard.local, starts)
        return shards

    def _state_of(self, _: Any, path: str, weights_only: bool = True, **unused: Any) -> Any:
        return self._open(os.fspath(path), weights_only)

    def _load(self, load: Any, model: Any, _: Any, paths: list[str], config: Any) -> Any:
        state: dict[str, Tensor] = {}
        for path in map(os.fspath, paths):
            state |= (tensors := self._open(path, config.weights_only))
            self._files |= dict.fromkeys(tensors, path)
        _check_index(config.sharded_metadata, paths, state)
        # With a device, `transformers` would reserve memory there for the whole model.
        config = dataclasses.replace(config, device_map=None)
        with _without_progress_bar():
            self._info, _ = load(model, state, paths, config)
        self._check_fit(model, paths, config.ignore_mismatched_sizes)
        _tie_equal_weights(model, self._info.missing_keys)
        for table, key, x in slots_of(model):
            if isinstance(x, LazyTensor):
                table[key] = meta = x.on_meta()
                if isinstance(x, nn.Parameter):
                    table[key] = meta = nn.Parameter(meta, x.requires_grad)
                vars(meta)["_is_hf_initialized"] = True
                self._stored[meta] = x
        model.initialize_weights = functools.partial(self._initialise, model, slots_of(model))
        return self._info, None

    def _check_fit(self, model: Any, paths: list[str], ignore_sizes: bool) -> None:
        what, keys = f"{type(model).__name__} and its config", []
        problems = []
        for key, error in self._info.conversion_errors.items():
            keys.append(key)
            problems.append(f"{key} cannot be put together ({error.splitlines()[-2]})")
        for key, stored, wanted in [] if ignore_sizes else sorted(self._info.mismatched_keys):
            keys.append(key)
            problems.append(f"{key} is stored as {list(stored)}, not {list(wanted)}")
        if problems:
            raise DistfuseError(
                f"from_pretrained: {self._files_of(keys)} does not fit {what}: {_some(problems)}. "
                "ignore_mismatched_sizes=True would initialise weights of another size afresh."
            )
        if not any(isinstance(x, LazyTensor) for _, _, x in slots_of(model.base_model)):
            raise DistfuseError(
                f"from_pretrained: {_some(paths)} holds no weight of "
                f"{type(model.base_model).__name__}, but {_some([*self._files]) or 'nothing'}."
            )

    def _initialise(self, model: Any, built: list[tuple[Any, str, Tensor]]) -> None:
        """Initialises the rest. What `transformers` would leave as garbage goes back to meta.

        `parallelize` then gives it the values that `__init__` did, or names it in an error.
        """
        del model.initialize_weights
        new = [(table, key, x) for table, key, x in built if not table[key].is_meta]
        new = [(table, key, x) for table, key, x in new if x.is_meta]
        for table, key, x in new:
            table[key].detach().fill_(blank(x.dtype))
        model.initialize_weights()
        for table, key, x in new:
            if is_unset(table[key]):
                table[key] = x
                self._unset.add(x)


def _tie_equal_weights(model: Any, missing: set[str]) -> None:
    """Compares tied weights that are stored twice, as `transformers` would if it had the values."""
    state, groups = model.state_dict(keep_vars=True), defaultdict[str, list[str]](list)
    for target, source in model.all_tied_weights_keys.items():
        groups[source].append(target)
    for source, targets in groups.items():
        stored = [name for name in (source, *targets) if isinstance(state.get(name), LazyTensor)]
        for name in stored[1:]:
            if _are_equal(state[stored[0]], state[name]):
                missing.add(name)  # which makes `transformers` tie it
            else:
                del model.all_tied_weights_keys[name]
                warnings.warn(
                    f"from_pretrained: the config ties {name} to {stored[0]}, but the checkpoint "
                    "has different values for them, so they stay apart.",
                    stacklevel=2,
                )


def _are_equal(a: LazyTensor, b: LazyTensor) -> bool:
    if a.shape != b.shape or not a.ndim:
        return torch.equal(a.whole(), b.whole())
    rows, *rest = a.shape
    step = max(1, files.BYTES_PER_READ // max(1, math.prod(rest) * a.itemsize))
    parts = (([k, *[0] * len(rest)], [min(step, rows - k), *rest]) for k in range(0, rows, step))
    return all(torch.equal(a.part(*part), b.part(*part)) for part in parts)


def _files_in_index(find: Any, name: str, index: str, **kwargs: Any) -> Any:
    try:
        return find(name, index, **kwargs)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise OSError(f"Cannot read {index}: it is not a valid index. {error!r}") from error


def _check_index(index: Any, paths: list[str], state: Mapping[str, Tensor]) -> None:
    for key, file in index["weight_map"].items() if index else ():
        if key not in state:
            path = next((path for path in paths if path.endswith(file)), file)
            raise DistfuseError(
                f"from_pretrained: {path} lacks {key}, which the index says it holds. It may be "
                "left from another save."
            )


@contextlib.contextmanager
def _without_progress_bar() -> Iterator[None]:
    """Hides the bar that each rank would show, and that would end before anything is read."""
    before = set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _wrapping(
    owner: Any, name: str, wrapper: Callable[..., Any], kind: Any = lambda function: function
) -> contextlib.AbstractContextManager[Any]:
    """Sends this thread's calls of a function to `wrapper`, with that function as an argument."""
    original, thread = getattr(owner, name), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, kind(call))
