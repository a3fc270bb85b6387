"""Places the barriers that shared memory needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.schedule import Memory

Accesses: TypeAlias = set[tuple[k.Array, bool]]  # with True for a write


def with_barriers(body: Sequence[k.Statement]) -> list[k.Statement]:
    return _guarded(body, set())[0]


def _guarded(body: Sequence[k.Statement], pending: Accesses) -> tuple[list[k.Statement], Accesses]:
    """`pending` holds the accesses since the last barrier, before and after."""
    result: list[k.Statement] = []
    for statement in body:
        own = {(a, writes) for a, writes in k.accesses(statement) if a.memory is Memory.SHARED}
        if isinstance(statement, k.For) and _conflict(own, own):
            # Any access of one iteration may still be pending when the next one starts.
            inner, pending = _guarded(statement.body, pending | own)
            result.append(replace(statement, body=inner))
            continue
        if _conflict(pending, own):
            result.append(k.Barrier())
            pending = set()
        result.append(statement)
        pending = pending | own
    return result, pending


def _conflict(earlier: Accesses, later: Accesses) -> bool:
    """One stage writes each array, each element once: so only a read and a write can clash."""
    return any((array, not writes) in earlier for array, writes in later)
