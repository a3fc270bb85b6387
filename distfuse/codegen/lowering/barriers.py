"""Inserts the block barriers that let stages read shared memory that other threads wrote.

`kernel.py` passes in a lowered body, and the shared arrays that threads exchange. A barrier goes
before each statement that has a read-after-write or write-after-read hazard on one of them.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import TypeAlias

from distfuse.codegen import kernel_ir as k

Accesses: TypeAlias = set[tuple[k.Array, bool]]  # with True for a write


def with_barriers(body: Sequence[k.Statement], exchanged: Set[k.Array]) -> Sequence[k.Statement]:
    return _insert_barriers(body, exchanged, set())[0] if exchanged else body


def _insert_barriers(
    body: Sequence[k.Statement], exchanged: Set[k.Array], pending: Accesses
) -> tuple[list[k.Statement], Accesses]:
    """Returns the body with barriers, and the accesses since the last barrier at its end.

    `pending` has the accesses since the last barrier at its start.
    """
    result: list[k.Statement] = []
    for statement in body:
        own = {(array, writes) for array, writes in k.accesses(statement) if array in exchanged}
        if isinstance(statement, k.For) and _conflict(own, own):
            # Any access of one iteration may still be pending when the next one starts.
            inner, pending = _insert_barriers(statement.body, exchanged, pending | own)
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
    """Whether there is a hazard. Two writes never clash: one stage writes each element once."""
    return any((array, not writes) in earlier for array, writes in later)
