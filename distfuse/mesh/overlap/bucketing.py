"""Starts small collectives of one team together, since each would cost mostly its latency."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import islice

from distfuse.ir.guards import at_most
from distfuse.mesh.costs import shard_bytes
from distfuse.mesh.spmd import Bundle, Leg, Move, ShardedValue

_SMALL_BYTES = 1 << 20
_WINDOW = 256  # how many legs ahead a collective looks for partners


def coalesced(legs: Sequence[Leg]) -> list[Leg]:
    """A collective waits for later ones that do not depend on it. What does goes after them all."""
    result: list[Leg] = []
    queue = deque(legs)
    while queue:
        first = queue.popleft()
        if not isinstance(first, Move) or not _is_small(first):
            result.append(first)
            continue
        moves, pending, passed = [first], set[ShardedValue](first.writes), 0
        ahead: list[Leg] = []
        behind: list[Leg] = []
        kept = (0, 0)  # how many of each precede the last partner
        for count, leg in enumerate(islice(queue, _WINDOW), 1):
            if not pending.isdisjoint(leg.reads):
                behind.append(leg)
            elif isinstance(leg, Move) and _team(leg) == _team(first) and _is_small(leg):
                moves.append(leg)
                passed, kept = count, (len(ahead), len(behind))
            else:
                ahead.append(leg)
                continue
            pending.update(leg.writes)
        if not passed:
            result.append(first)
            continue
        for _ in range(passed):
            queue.popleft()
        reads, writes = zip(*((*move.reads, *move.writes) for move in moves))
        bundle = Bundle(reads, writes, first.origin, tuple(moves))
        queue.extendleft(reversed([*ahead[: kept[0]], bundle, *behind[: kept[1]]]))
    return result


def _team(move: Move) -> tuple[object, int]:
    return move.reads[0].mesh, move.step.axis


def _is_small(move: Move) -> bool:
    copies = (*move.reads, *move.writes)
    return bool(move.collective) and all(at_most(shard_bytes(x), _SMALL_BYTES) for x in copies)
