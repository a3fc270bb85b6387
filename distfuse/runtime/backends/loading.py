"""Compiles and loads all the kernels of a host program, for the CUDA or the emulator backend.

The executor calls `load_kernels` once, when it builds an executable.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

import torch

from distfuse.codegen.source import KernelSource
from distfuse.planner import host_ir as h
from distfuse.runtime.backends import cuda, emulator
from distfuse.runtime.backends.choice import Backend
from distfuse.runtime.backends.kernel_callable import KernelCallable

_MAX_COMPILERS = 8


def load_kernels(
    program: h.Program, backend: Backend, device: torch.device
) -> dict[KernelSource, KernelCallable]:
    """Returns each kernel's callable. The compilers release the GIL, so they run in parallel."""

    def load(source: KernelSource) -> KernelCallable:
        return cuda.load(source, device) if backend is Backend.CUDA else emulator.load(source)

    sources = dict.fromkeys(s.kernel.source for s in program.written() if isinstance(s, h.Launch))
    if len(sources) < 2:
        return {source: load(source) for source in sources}
    with ThreadPoolExecutor(min(_MAX_COMPILERS, os.cpu_count() or 1)) as pool:
        return dict(zip(sources, pool.map(load, sources)))
