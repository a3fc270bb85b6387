"""Where compiled things are kept between processes."""

import contextlib
import os
from pathlib import Path

from distfuse.runtime import sealed


def cache_dir() -> Path:
    """The user's cache directory. It may not exist yet, and may not be writable."""
    if chosen := os.environ.get("DISTFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    # Unlike Path.home, expanduser does not raise for a user with no home, as in some containers.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distfuse")


def store(path: Path, body: bytes, folder_bytes: int) -> None:
    """Writes a sealed file, and deletes the oldest beside it once they pass `folder_bytes`."""
    make_folder(path.parent)
    sealed.write(path, body)
    others = []
    for other in path.parent.iterdir():  # drafts that killed writers left behind are among them
        with contextlib.suppress(FileNotFoundError):  # other processes delete too
            status = other.stat()
            others.append((other == path, status.st_mtime_ns, status.st_size, other))
    for _, _, size, other in sorted(others, reverse=True):
        folder_bytes -= size
        if folder_bytes < 0 and other != path:
            with contextlib.suppress(OSError):
                other.unlink()


def fetch(path: Path) -> bytes:
    """Reads a file that `store` wrote, which makes it the last to be deleted."""
    content = path.read_bytes()
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return content


def make_folder(folder: Path) -> None:
    """The cache holds code that will be run, so only its owner may enter it."""
    cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
