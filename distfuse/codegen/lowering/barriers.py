"""Places the barriers that stages need in order to read what other threads have kept."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import TypeAlias

from distfuse.codegen import kernel_ir as k

Accesses: TypeAlias = set[tuple[k.Array, bool]]  # with True for a write


def with_barriers(body: Sequence[k.Statement], exchanged: Set[k.Array]) -> Sequence[k.Statement]:
    return _guarded(body, exchanged, set())[0] if exchanged else body


def _guarded(
    body: Sequence[k.Statement], exchanged: Set[k.Array], pending: Accesses
) -> tuple[list[k.Statement], Accesses]:
    """`pending` holds the accesses since the last barrier, before and after."""
    result: list[k.Statement] = []
    for statement in body:
        own = {(array, writes) for array, writes in k.accesses(statement) if array in exchanged}
        if isinstance(statement, k.For) and _conflict(own, own):
            # Any access of one iteration may still be pending when the next one starts.
            inner, pending = _guarded(statement.body, exchanged, pending | own)
            result.append(replace(statement, body=inner))
            continue
        if _conflict(pending, own):
            result.append(k.Barrier())
        if _conflict(pending, own) or isinstance(statement, k.Barrier):
            pending = set()
        result.append(statement)
        pending = pending | own
    return result, pending


def _conflict(earlier: Accesses, later: Accesses) -> bool:
    """One stage writes each array, each element once: so only a read and a write can clash."""
    return any((array, not writes) in earlier for array, writes in later)
