"""Keeps Python's cycle collector out of tracing and planning.

A graph is many objects that all stay alive. Scanning them again and again frees nothing, and makes
planning time grow faster than the graph.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Only a thread that turns the collector off turns it on, so no overlap leaves it off."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
