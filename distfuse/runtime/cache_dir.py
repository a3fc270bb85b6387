"""Where compiled things are kept between processes."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """The user's cache directory. It may not exist yet, and may not be writable."""
    if chosen := os.environ.get("DISTFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    # Unlike Path.home, expanduser does not raise for a user with no home, as in some containers.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "distfuse")
