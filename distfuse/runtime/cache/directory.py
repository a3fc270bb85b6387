"""The cache directory, which keeps compiled code between processes.

The backends `store` and `fetch` its entries as bytes. Those are machine code, so both functions
refuse a place that other users can write to, unless DISTFUSE_TRUSTED_CACHE_DIR names it. Their
callers then compile afresh, as they do on a full disk.
"""

import contextlib
import logging
import os
import shlex
import threading
from pathlib import Path

from distfuse.runtime.cache import atomic_file
from distfuse.runtime.cache.permissions import exposure

_logger = logging.getLogger("distfuse")
_warned_of: set[Path] = set()
_warning = threading.Lock()


def cache_dir() -> Path:
    """Returns the user's cache directory, which may not exist yet and may not be writable."""
    if chosen := os.environ.get("DISTFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    # Unlike Path.home, expanduser does not raise for a user with no home, as in some containers.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distfuse")


def store(path: Path, body: bytes, folder_bytes: int) -> None:
    """Writes an entry, and deletes the least recently used ones beside it beyond `folder_bytes`."""
    with contextlib.suppress(FileNotFoundError):
        require_trusted(path)
    make_folder(path.parent)
    require_trusted(path.parent)  # under /tmp, another user may have made it first
    atomic_file.replace(path, body)
    others = []
    for other in path.parent.iterdir():  # including temporary files that killed writers left
        with contextlib.suppress(FileNotFoundError):  # other processes delete too
            status = other.stat()
            others.append((other == path, status.st_mtime_ns, status.st_size, other))
    for _, _, size, other in sorted(others, reverse=True):
        folder_bytes -= size
        if folder_bytes < 0 and other != path:
            with contextlib.suppress(OSError):
                other.unlink()


def fetch(path: Path) -> bytes:
    """Reads an entry, checksum included, and marks it as the most recently used."""
    require_trusted(path)
    content = path.read_bytes()
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return content


def make_folder(folder: Path) -> None:
    """Creates missing folders for their owner alone. In a shared cache, the umask decides."""
    mode = 0o777 if _is_named_as_trusted() else 0o700
    for missing in reversed([x for x in (folder, *folder.parents) if not x.is_dir()]):
        missing.mkdir(mode, exist_ok=True)


def require_trusted(path: Path) -> None:
    """Raises an OSError unless `path`, in the cache directory, exists and may be run."""
    directory = cache_dir()
    if _is_named_as_trusted() or (reason := exposure(path, directory)) is None:
        return
    with _warning:
        if directory not in _warned_of:
            _warned_of.add(directory)
            _logger.warning(
                "Kernels are compiled afresh, not loaded from the cache directory %s, because %s. "
                "Set DISTFUSE_CACHE_DIR to a directory that only you can change. Or, if you trust "
                "everyone who can change this one, set DISTFUSE_TRUSTED_CACHE_DIR=%s.",
                directory,
                reason,
                shlex.quote(str(directory.absolute())),
            )
    raise PermissionError(reason)


def _is_named_as_trusted() -> bool:
    named = os.path.expanduser(os.environ.get("DISTFUSE_TRUSTED_CACHE_DIR", ""))
    return bool(named) and os.path.realpath(named) == os.path.realpath(cache_dir())
