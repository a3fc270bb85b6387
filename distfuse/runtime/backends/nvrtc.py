"""Compiles a `KernelSource` to a cubin. It needs NVRTC alone: no GPU, no driver and no toolkit.

`kernel_cache.py` calls it on a miss, and keeps the result under `key_of`.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import re
from types import ModuleType
from typing import Any

import torch

from distfuse.codegen.source import INCLUDE_DIR, KernelSource
from distfuse.ir.errors import CompileError
from distfuse.runtime.backends.headers import headers_digest
from distfuse.runtime.cache.file_format import Cubin
from distfuse.version import VERSION


@functools.cache
def version() -> tuple[int, int]:
    """Returns NVRTC's major and minor version."""
    major, minor = _call("nvrtcVersion")
    return major, minor


def key_of(source: KernelSource, arch: str) -> bytes:
    """Hashes all that `compile_cubin` depends on, which excludes where distfuse is installed."""
    recipe = (source.name, source.text, headers_digest(), _options(arch), version(), VERSION)
    return hashlib.sha256(ascii(recipe).encode()).digest()


def compile_cubin(source: KernelSource, arch: str) -> Cubin:
    """Compiles `source` for an architecture such as "sm_90". Threads may do so at once."""
    options = [option.encode() for option in (*_options(arch), f"-I{INCLUDE_DIR}")]
    text, file_name = source.text.encode(), f"{source.name}.cu".encode()
    (program,) = _call("nvrtcCreateProgram", text, file_name, 0, [], [])
    try:
        (result,) = _bindings().nvrtcCompileProgram(program, len(options), options)
        log = _read("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
        if result:
            major, minor = version()
            raise CompileError(
                f"NVRTC {major}.{minor} refused kernel {source.name} for {arch} "
                f"({result.name}):\n{log}"
            )
        image = _read("CUBIN", program)
    finally:
        _call("nvrtcDestroyProgram", program)

    registers = re.search(r"Used (\d+) registers", log)
    if registers is None:
        raise CompileError(f"NVRTC made no machine code of kernel {source.name} for {arch}:\n{log}")
    spills = re.findall(r"(\d+) bytes spill stores", log)
    return Cubin(image, int(registers[1]), sum(map(int, spills)))


def _options(arch: str) -> list[str]:
    options = [f"--gpu-architecture={arch}", "--std=c++17", "-Xptxas=-v"]
    if version() >= (12, 4):
        options.append("--minimal")  # fewer built-in declarations to parse
    if version() >= (12, 9):
        options.append("--no-cache")  # NVRTC's cache starts the driver, and a hit skips ptxas
    return options


def _read(what: str, program: object) -> bytes:
    (size,) = _call(f"nvrtcGet{what}Size", program)
    content = bytearray(size)
    if size:
        _call(f"nvrtcGet{what}", program, content)
    return bytes(content)


def _call(function: str, *arguments: object) -> list[Any]:
    result, *values = getattr(_bindings(), function)(*arguments)
    if result:
        raise CompileError(f"{function} failed with {result.name}")
    return list(values)


@functools.cache
def _bindings() -> ModuleType:
    major = torch.version.cuda.partition(".")[0] if torch.version.cuda else None
    if major:
        # The bindings use an NVRTC that is loaded already, and otherwise the newest one installed.
        # PyTorch's is the one to use: a driver for CUDA 12 cannot load the code of NVRTC 13.
        with contextlib.suppress(OSError):
            ctypes.CDLL(f"libnvrtc.so.{major}")
    try:
        bindings = importlib.import_module("cuda.bindings.nvrtc")
        bindings.nvrtcVersion()  # the first call loads the library
    except (ImportError, OSError, RuntimeError) as error:
        raise CompileError(
            f"Compiling for a GPU needs NVRTC, which cannot be loaded: {error}. {_how_to_install()}"
        ) from error
    return bindings


def _how_to_install() -> str:
    """Returns the advice for PyTorch's CUDA version, since CUDA 12's packages have other names."""
    if (torch.version.cuda or "").startswith("12."):
        return "Run `pip install 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12`, to match PyTorch."
    return "Run `pip install cuda-bindings nvidia-cuda-nvrtc`, both in the same major version."
