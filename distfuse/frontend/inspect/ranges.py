"""Names each call of a fusion on the timelines of torch.profiler and Nsight.

`execute` opens a range only while such a tool is attached, so that other calls pay nothing.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch

from distfuse import _torch

# A tool that listens to NVTX, as Nsight Systems and Compute do, starts the process with this set.
NVTX_TOOL_ATTACHED = "NVTX_INJECTION64_PATH" in os.environ and torch.version.cuda is not None


@contextlib.contextmanager
def named_range(name: str) -> Iterator[None]:
    with contextlib.ExitStack() as ranges:
        if NVTX_TOOL_ATTACHED:
            ranges.enter_context(torch.cuda.nvtx.range(name))
        if _torch.is_profiling():
            ranges.enter_context(torch.profiler.record_function(name))
        yield
