"""`torch.distributed`'s default process group, which DTensor needs and which is the user's to make.

If the program has none when it first needs a DTensor, we make one and destroy it on leaving the
job. If it makes one later, that must work although our own groups came first.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from distfuse import _torch
from distfuse.runtime.comm.bootstrap.job import Job, timeout

_OURS = weakref.WeakSet[dist.ProcessGroup]()


def ensure_default_group(job: Job) -> None:
    """Gives `torch.distributed` a default process group of the job's ranks, unless it has one.

    Every rank must call this.
    """
    if dist.is_initialized():
        return
    store = dist.HashStore() if job.store is None else job.store
    # A group that the user has destroyed leaves its addresses behind, so each has its own keys.
    generation = store.add(f"distfuse/default/made-by/{job.rank}", 1)
    with making_groups(job):
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if job.device.type == "cuda" else "gloo",
            store=dist.PrefixStore(f"distfuse/default/{generation}", store),
            rank=job.rank,
            world_size=job.size,
            timeout=timeout(),
        )
    assert dist.group.WORLD is not None
    _OURS.add(dist.group.WORLD)


def destroy_default_group() -> None:
    """Destroys the default process group, if we made it."""
    if dist.is_initialized() and dist.group.WORLD in _OURS:
        dist.destroy_process_group()


@contextlib.contextmanager
def making_groups(job: Job) -> Iterator[None]:
    """Configures the process groups that are made within, and leaves the environment as it was."""
    settings = {"GLOO_SOCKET_IFNAME": "lo"} if job.on_one_host else {}
    if job.device.type == "cuda":
        # Gloo would connect every pair of ranks, though few GPU jobs ever send a CPU tensor.
        settings["TORCH_GLOO_LAZY_INIT"] = "1"
    added = {name: value for name, value in settings.items() if name not in os.environ}
    earlier = _torch.process_groups()
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
    for group in _torch.process_groups() - earlier:
        for backend in _backends(group, "ProcessGroupNCCL"):
            backend.options.is_high_priority_stream = True  # which is read when NCCL first connects


@functools.cache
def allow_later_default_group() -> None:
    """Call it before making a group of our own.

    Before 2.14, PyTorch lists no ranks for the default group, and fills them in only for the first
    NCCL or Gloo backend that the process made. Splitting a later one, as `init_device_mesh` does,
    reads past the end of the empty list. So we list the ranks of any later default group.
    """
    if torch.__version__ < "2.14":
        _torch.before_default_group_is_set(_list_ranks)


def _list_ranks(group: dist.ProcessGroup) -> None:
    for backend in _backends(group, "ProcessGroupNCCL", "ProcessGroupGloo"):
        backend.options.global_ranks_in_group = list(range(group.size()))


def _backends(group: dist.ProcessGroup, *classes: str) -> list[Any]:
    """The group's backends of the named classes. They go by name, since a build may lack one."""
    return [x for x in _torch.backends_of(group) if type(x).__name__ in classes]
