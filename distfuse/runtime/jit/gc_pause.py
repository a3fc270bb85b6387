"""Turns off Python's cyclic garbage collector while a graph is traced or planned.

A graph is many objects that all stay alive. Scanning them again and again frees nothing, and makes
planning time grow faster than the graph.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """A pause re-enables the collector only if it disabled it, so pauses may nest or overlap."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
