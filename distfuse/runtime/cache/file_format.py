"""A cache file as a whole: its checks, its definitions (still packed) and its kernels."""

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
    """What `sealed.write` makes a cache file of."""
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
    """A foreign file, which may be huge, is not read past its identifier."""
    with path.open("rb") as file:
        head = file.read(8)
        return unpack(head + file.read() if head[4:] == _IDENTIFIER else head)


def unpack(content: bytes) -> Contents:
    """Another version's kernels are left out, since no key of this version would find them."""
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
    builder = flatbuffers.Builder()
    builder.ForceDefaults(True)  # or -0.0, which equals the default, would be read back as 0.0
    builder.Finish(root.Pack(builder), identifier)
    return bytes(builder.Output())


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """FlatBuffers has no verifier in Python: a malformed buffer raises whatever it runs into."""
    try:
        yield
    except (struct.error, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CacheFileError(f"it is malformed ({type(error).__name__}: {error})") from error


def _vector(content: bytes) -> Any:
    return numpy.frombuffer(content, numpy.uint8)  # copied at once, unlike bytes
