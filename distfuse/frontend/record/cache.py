"""`FusionCache`: the definitions that this process has recorded, and the files that keep them.

It is the public face of the one `FusionTable`, and of the runtime's kernel cache. The file format
is in `runtime/cache/file_format.py`, and that of the records inside it in `serialization.py`.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from distfuse.frontend.record.fusion_table import FusionEntry, FusionTable, TracedDefinition
from distfuse.frontend.record.portable import labelled, rebound
from distfuse.frontend.record.serialization import StoredCall, pack_records, unpack_records
from distfuse.frontend.record.trie_cursor import TrieCursor
from distfuse.frontend.trace.records import Record
from distfuse.ir.errors import DefinitionError, DistfuseError
from distfuse.runtime.backends.kernel_cache import KERNELS
from distfuse.runtime.cache import atomic_file
from distfuse.runtime.cache.directory import cache_dir, make_folder, require_trusted
from distfuse.runtime.cache.file_format import CacheFileError, Contents, decoding, pack, read

# The local rank comes from the environment, because the communicator would wait for other ranks.
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)

_TABLE = FusionTable(capacity=16384)
_logger = logging.getLogger("distfuse")


class FusionCache:
    """This process's definitions, each with its plans and kernels. `get` returns the only one."""

    _instance: ClassVar[FusionCache | None] = None
    _selected_device: ClassVar[int | None] = None
    _lock: ClassVar[threading.RLock] = threading.RLock()

    @classmethod
    def get(
        cls,
        max_fusions: int | None = None,
        selected_device: int | None = None,
        load_from_default_workspace: bool = True,
    ) -> FusionCache:
        """Returns the cache, which loads the default file when the process first uses it.

        `selected_device` numbers that file in place of the local rank. It lasts until another
        call sets it, as does `max_fusions`, which starts at 16,384.
        """
        _check_number("max_fusions", max_fusions, lowest=1)
        _check_number("selected_device", selected_device, lowest=0)
        with cls._lock:
            if max_fusions is not None:
                _TABLE.resize(max_fusions)
            if selected_device is not None:
                cls._selected_device = selected_device
            if cls._instance is None:
                cls._instance = cls()
                if load_from_default_workspace and os.path.isfile(path := _default_file()):
                    _load_default_file(path)
            return cls._instance

    @classmethod
    def reset(cls) -> None:
        """Empties the cache in memory. Definitions that a program still holds keep working."""
        cls.get(load_from_default_workspace=False)
        _TABLE.clear()
        KERNELS.clear()

    def num_fusions(self) -> int:
        return len(_TABLE)

    def stats(self) -> str:
        """Returns the totals, and each fusion's hits, as readable text."""
        return "\n".join([*_TABLE.statistics(), KERNELS.statistics()])

    def serialize(self, filename: str | os.PathLike[str]) -> None:
        """Writes the definitions and compiled kernels to a file, which is replaced in one step."""
        path = Path(filename)
        try:
            atomic_file.write(path, _packed_cache())
        except OSError as error:
            raise _cannot("write", path, error) from error

    def deserialize(self, filename: str | os.PathLike[str]) -> None:
        """Adds a file's definitions and kernels. If it raises, the cache is as it was."""
        _load(Path(filename), with_kernels=True)

    def __repr__(self) -> str:
        return f"FusionCache(num_fusions={len(_TABLE)}, max_fusions={_TABLE.capacity})"


def serialize() -> None:
    """Writes the cache to this rank's default file, from which later processes start."""
    FusionCache.get()
    path = _default_file()
    try:
        make_folder(path.parent)
        atomic_file.replace(path, _packed_cache())
    except OSError as error:
        raise _cannot("write", path, error) from error


def enable_automatic_serialization() -> None:
    """Calls `serialize` when the process exits."""
    atexit.unregister(_serialize_at_exit)
    atexit.register(_serialize_at_exit)


def disable_automatic_serialization() -> None:
    """Undoes `enable_automatic_serialization`. Kernels are still kept in the cache directory."""
    atexit.unregister(_serialize_at_exit)


def fusion_table() -> FusionTable:
    FusionCache.get()
    return _TABLE


def entry_by_id(fusion_id: int) -> FusionEntry:
    try:
        entry = fusion_table().by_id(fusion_id, _trace_packed)
    except DistfuseError as error:
        raise DefinitionError(
            f"Fusion {fusion_id} comes from a file, and cannot be built: {error}"
        ) from error
    if entry is None:
        raise DefinitionError(f"The FusionCache holds no fusion with id {fusion_id!r}.")
    return entry


def entry_of(records: Sequence[Record]) -> FusionEntry:
    """Returns the entry of the definition that these records make, and adds it if it is new."""
    cursor = TrieCursor(fusion_table())
    for record in records:
        cursor.step(record.name, record.arguments, record.origin.location)
    return cursor.finish()


def _load(path: Path, *, with_kernels: bool) -> None:
    try:
        contents = read(path)
    except (OSError, CacheFileError) as error:
        raise _cannot("load", path, error) from error
    _TABLE.merge(contents.definitions)
    if with_kernels:
        KERNELS.update(contents.kernels)


def _load_default_file(path: Path) -> None:
    """Loads the kernels only if the file is trusted. Definitions are data, and always load."""
    is_trusted = False
    with contextlib.suppress(OSError):
        require_trusted(path)
        is_trusted = True
    try:
        _load(path, with_kernels=is_trusted)
    except CacheFileError as error:
        _logger.warning("%s The cache starts empty.", error)


def _packed_cache() -> bytes:
    return pack(Contents(_TABLE.packed(_packed), KERNELS.snapshot()))


def _packed(records: Sequence[Record]) -> bytes:
    return pack_records(
        [StoredCall(r.name, labelled(r.name, r.arguments), r.origin.location) for r in records]
    )


def _trace_packed(records: bytes) -> TracedDefinition:
    cursor = TrieCursor(_TABLE)
    with decoding():  # A damaged record may also refer to a result that does not exist.
        for name, arguments, location in unpack_records(records):
            cursor.step(name, rebound(name, arguments), location)
    return cursor.traced()


def _default_file() -> Path:
    number = FusionCache._selected_device
    if number is None:
        values = (os.environ.get(variable, "") for variable in _LOCAL_RANK_VARIABLES)
        number = next((int(value) for value in values if value.isdecimal()), 0)
    return cache_dir() / "workspaces" / f"rank{number}.dfus"


def _serialize_at_exit() -> None:
    try:
        serialize()
    except CacheFileError as error:
        _logger.warning("%s", error)


def _cannot(verb: str, path: Path, error: Exception) -> CacheFileError:
    reason = error.strerror if isinstance(error, OSError) and error.strerror else error
    return CacheFileError(f"Cannot {verb} the FusionCache file {path}: {reason}.")


def _check_number(name: str, number: object, lowest: int) -> None:
    if number is None:
        return
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(f"{name} must be an int, not a {type(number).__name__}")
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {number}")
