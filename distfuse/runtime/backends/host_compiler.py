"""Compiles C++ for the emulator with the system's compiler, and caches the libraries on disk.

`emulator.py` passes in source text, and gets a loaded shared library. The host emulation headers
come first on the include path, where they shadow the device headers of the same names.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from distfuse.codegen.source import INCLUDE_DIR
from distfuse.ir.errors import CompileError
from distfuse.runtime.backends.headers import headers_digest
from distfuse.runtime.cache import atomic_file
from distfuse.runtime.cache.directory import cache_dir, fetch, store

HOST_INCLUDE_DIR = INCLUDE_DIR / "host"

_FLAGS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-rtti"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
)
_FOLDER_BYTES = 128 << 20


def load_library(
    name: str, text: str, flags: tuple[str, ...], mode: int = ctypes.RTLD_LOCAL
) -> ctypes.CDLL:
    """Loads the library built from `text`, which errors call `name`."""
    compiler = tuple(shlex.split(os.environ.get("CXX") or "c++"))
    command = (*compiler, *_FLAGS, *flags)
    recipe = repr((command, _describe(compiler), headers_digest(), text))
    entry = cache_dir() / "emulator" / f"{hashlib.sha256(recipe.encode()).hexdigest()}.so"
    with contextlib.suppress(OSError):
        return _load_entry(entry, mode)

    with tempfile.TemporaryDirectory(prefix="distfuse-") as scratch:
        built = Path(scratch, entry.name)
        _compile(name, text, command, built)
        with contextlib.suppress(OSError):
            store(entry, built.read_bytes(), _FOLDER_BYTES)
            return _load_entry(entry, mode)
        try:
            return ctypes.CDLL(str(built), mode)
        except OSError as error:
            raise CompileError(f"{name} was built, but cannot be loaded: {error}") from error


def _compile(name: str, text: str, command: tuple[str, ...], output: Path) -> None:
    includes = (f"-I{HOST_INCLUDE_DIR}", f"-I{INCLUDE_DIR}")
    result = subprocess.run(
        [*command, *includes, "-x", "c++", "-", "-o", str(output)],
        input=text,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        raise CompileError(f"{command[0]} refused {name}:\n{result.stderr}")


@functools.cache
def _describe(compiler: tuple[str, ...]) -> bytes:
    """Returns the compiler's version, target and configuration, for the cache key."""
    try:
        return subprocess.run([*compiler, "-v"], capture_output=True, check=True).stderr
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(
            f"The emulator needs a C++17 compiler, and `{shlex.join(compiler)}` does not run: "
            f"{error}. Install g++ or clang++, or name one in CXX."
        ) from error


def _load_entry(entry: Path, mode: int) -> ctypes.CDLL:
    """Loads a cached library once its checksum matches, since damaged bytes can crash the loader.

    The loader itself ignores the checksum at the end of the file.
    """
    if not atomic_file.is_intact(fetch(entry)):
        raise OSError(f"{entry} is damaged")
    return ctypes.CDLL(str(entry.absolute()), mode)
