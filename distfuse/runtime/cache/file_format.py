"""Packs and unpacks a cache file, whose tables `schema.fbs` describes.

A file is one FlatBuffer with the identifier "DFUS", followed by the checksum that `atomic_file`
adds. It holds definitions and cubins. A definition's records stay packed here, and are decoded by
`frontend/record/serialization.py` when they are first used. The fusion cache saves its `Contents`
in this format, and the kernel cache keeps each cubin in the cache directory as a file of one
kernel.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
import numpy

from distfuse.ir.errors import DistfuseError
from distfuse.runtime.cache import atomic_file
from distfuse.runtime.cache import schema_generated as schema
from distfuse.version import VERSION

FORMAT_VERSION = 1
_IDENTIFIER = b"DFUS"


class CacheFileError(DistfuseError):
    """A cache file cannot be read or written."""


class PackedDefinition(NamedTuple):
    id: int
    key: bytes
    records: bytes


@dataclass(frozen=True, slots=True)
class Cubin:
    """A kernel's machine code, and the resource use that ptxas reported for it."""

    image: bytes = field(repr=False)
    registers: int  # per thread
    spill_bytes: int  # that each thread stores to local memory for want of registers


class Contents(NamedTuple):
    definitions: Sequence[PackedDefinition]
    kernels: Mapping[bytes, Cubin]


def pack(contents: Contents) -> bytes:
    """Returns a file's bytes without the checksum, which `atomic_file` appends."""
    definitions = [
        schema.DefinitionT(fusion_id, _vector(key), _vector(records))
        for fusion_id, key, records in contents.definitions
    ]
    kernels = [
        schema.KernelT(_vector(key), _vector(cubin.image), cubin.registers, cubin.spill_bytes)
        for key, cubin in contents.kernels.items()
    ]
    return finished(schema.FileT(FORMAT_VERSION, VERSION, definitions, kernels), _IDENTIFIER)


def read(path: Path) -> Contents:
    """Reads a cache file. Any other file, which may be huge, is not read past its identifier."""
    with path.open("rb") as file:
        head = file.read(8)
        return unpack(head + file.read() if head[4:] == _IDENTIFIER else head)


def unpack(content: bytes) -> Contents:
    """Checks and decodes a file. It skips another version's kernels, whose keys cannot match."""
    if content[4:8] != _IDENTIFIER:
        raise CacheFileError("it is not a distfuse cache file")
    if not atomic_file.is_intact(content):
        raise CacheFileError("it is truncated or damaged: its checksum does not match")
    with decoding():
        root = schema.File.GetRootAs(content)
        writer = root.DistfuseVersion().decode()
        if root.FormatVersion() > FORMAT_VERSION:
            raise CacheFileError(
                f"distfuse {writer} wrote it in format {root.FormatVersion()}, and distfuse "
                f"{VERSION} reads formats up to {FORMAT_VERSION}"
            )
        definitions = map(root.Definitions, range(root.DefinitionsLength()))
        kernels = map(root.Kernels, range(root.KernelsLength() if writer == VERSION else 0))
        return Contents(
            [
                PackedDefinition(d.Id(), d.KeyAsNumpy().tobytes(), d.RecordsAsNumpy().tobytes())
                for d in definitions
            ],
            {
                k.KeyAsNumpy().tobytes(): Cubin(
                    k.CubinAsNumpy().tobytes(), k.Registers(), k.SpillBytes()
                )
                for k in kernels
            },
        )


def finished(root: Any, identifier: bytes | None = None) -> bytes:
    """Returns the bytes of a FlatBuffer whose root is the table object `root`."""
    builder = flatbuffers.Builder()
    builder.ForceDefaults(True)  # Otherwise -0.0, which equals the default, is read back as 0.0.
    builder.Finish(root.Pack(builder), identifier)
    return bytes(builder.Output())


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Turns any error in decoding into a `CacheFileError`.

    FlatBuffers has no verifier in Python, so a malformed buffer raises whatever it runs into.
    """
    try:
        yield
    except (struct.error, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CacheFileError(f"it is malformed ({type(error).__name__}: {error})") from error


def _vector(content: bytes) -> Any:
    return numpy.frombuffer(content, numpy.uint8)  # FlatBuffers copies an array in one step
