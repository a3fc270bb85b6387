"""Keeps NCCL kernels of different communicators in the order in which they were launched.

Two communicators can deadlock if two GPUs start their kernels in different orders, and a rank has
several as soon as its mesh has two axes, or it also uses DDP or DTensor. NCCL orders them itself
under NCCL_LAUNCH_ORDER_IMPLICIT=1, but reads that variable only once. Where it may have read it
before we could set it, our collectives wait for all earlier work on the GPU instead.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from distfuse import _torch
from distfuse.runtime.comm.bootstrap.launcher_detection import started_by_launcher

_VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
_FIRST_NCCL_WITH_VARIABLE = (2, 26)
_FIRST_DRIVER_WITH_CONTEXT_EVENTS = 12050


@functools.cache
def request_implicit_order() -> bool:
    """Sets the variable, unless the user has. Returns whether NCCL will see it set to 1."""
    if _VARIABLE not in os.environ:
        if any(map(_uses_nccl, _torch.process_groups())):
            return False
        os.environ[_VARIABLE] = "1"
    return os.environ[_VARIABLE] == "1"


def is_implicit() -> bool:
    return request_implicit_order() and torch.cuda.nccl.version() >= _FIRST_NCCL_WITH_VARIABLE


def _uses_nccl(group: dist.ProcessGroup) -> bool:
    return "nccl" in dist.get_backend_config(group)


@contextlib.contextmanager
def after_all_queued_work(device: torch.device) -> Iterator[None]:
    """Collectives launched within start after all that is queued on the GPU, on whichever stream.

    The current stream does not wait, so later kernels still overlap them. Other libraries' later
    collectives follow ours, since a sharded call ends by waiting for its own.
    """
    stream, event = _stream_and_event(device)
    driver = importlib.import_module("cuda.bindings.driver")
    if driver.cuDriverGetVersion()[1] < _FIRST_DRIVER_WITH_CONTEXT_EVENTS:
        torch.cuda.synchronize(device)
    else:
        _, context = driver.cuStreamGetCtx(stream.cuda_stream)
        (result,) = driver.cuCtxRecordEvent(context, event.cuda_event)
        torch.cuda.check_error(int(result))
        stream.wait_event(event)
    with torch.cuda.stream(stream):
        yield


@functools.cache
def _stream_and_event(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Event]:
    stream = torch.cuda.Stream(device)
    return stream, stream.record_event()


# Joining may be too late: a script often starts NCCL between importing distfuse and using it.
if started_by_launcher(os.environ):
    request_implicit_order()
