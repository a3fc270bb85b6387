"""Compiles and loads all the kernels of a host program."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

import torch

from distfuse.codegen.source import KernelSource
from distfuse.planner import host_ir as h
from distfuse.runtime.backends import cuda, emulator
from distfuse.runtime.backends.choice import Backend
from distfuse.runtime.backends.kernel_callable import Launcher

_MAX_COMPILERS = 8


def load_kernels(
    program: h.Program, backend: Backend, device: torch.device
) -> dict[KernelSource, Launcher]:
    """The compilers release the GIL, so several kernels compile at once."""

    def load(source: KernelSource) -> Launcher:
        return cuda.load(source, device) if backend is Backend.CUDA else emulator.load(source)

    sources = dict.fromkeys(s.kernel.source for s in program.written() if isinstance(s, h.Launch))
    if len(sources) < 2:
        return {source: load(source) for source in sources}
    with ThreadPoolExecutor(min(_MAX_COMPILERS, os.cpu_count() or 1)) as pool:
        return dict(zip(sources, pool.map(load, sources)))
