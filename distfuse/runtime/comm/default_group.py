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
from torch._C import _distributed_c10d as c10d

from distfuse.runtime.comm.bootstrap.job import Job, timeout

_OURS = weakref.WeakSet[dist.ProcessGroup]()


def ensure_default_group(job: Job) -> None:
    """Gives `torch.distributed` a default process group of the job's ranks, unless it has one.

    Every rank must call this.
    """
    if dist.is_initialized():
        return
    store = c10d.HashStore() if job.store is None else job.store
    # A group that the user has destroyed leaves its addresses behind, so each has its own keys.
    generation = store.add(f"distfuse/default/made-by/{job.rank}", 1)
    with making_groups(job):
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if job.device.type == "cuda" else "gloo",
            store=c10d.PrefixStore(f"distfuse/default/{generation}", store),
            rank=job.rank,
            world_size=job.size,
            timeout=timeout(),
        )
    assert dist.group.WORLD is not None
    _OURS.add(dist.group.WORLD)


def destroy_default_group() -> None:
    """Only if we made it."""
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
    earlier = set(dist.distributed_c10d._world.pg_map)
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
    for group in dist.distributed_c10d._world.pg_map.keys() - earlier:
        if "cuda:nccl" in dist.get_backend_config(group):
            options: Any = group._get_backend(job.device).options  # read when NCCL first connects
            options.is_high_priority_stream = True


@functools.cache
def allow_later_default_group() -> None:
    """Call it before making a group of our own.

    Before 2.14, PyTorch lists no ranks for the default group, and fills them in only for the first
    NCCL or Gloo backend that the process made. Splitting a later one, as `init_device_mesh` does,
    reads past the end of the empty list. So we list the ranks of any later default group.
    """
    if torch.__version__ >= "2.14":
        return
    install = dist.distributed_c10d._update_default_pg

    def install_with_ranks(pg: dist.ProcessGroup | None) -> None:
        for device in pg._device_types if pg is not None else ():
            assert pg is not None
            backend: Any = pg._get_backend(device)
            backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG
            if type(backend).__name__ in ("ProcessGroupNCCL", "ProcessGroupGloo"):
                backend.options.global_ranks_in_group = list(range(pg.size()))
        install(pg)

    dist.distributed_c10d._update_default_pg = install_with_ranks
