"""The fingerprint of a sharded call, which its ranks must agree on, and messages if they do not.

`jit.peers` makes one from a call's shapes, shardings and definition. The watchdog's desync check
and the simulation compare them.
"""

from __future__ import annotations

import hashlib
import textwrap
import traceback
from collections.abc import Iterable
from itertools import groupby, zip_longest
from typing import NamedTuple

Fields = tuple[tuple[str, str], ...]  # labels and texts, such as ("argument 0", "f32[8]")


class Fingerprint(NamedTuple):
    """Describes one call. Ranks compare digests, and send the fields only to name a difference."""

    fields: Fields
    digest: int
    error: str = ""  # what the call raised. Its wording may differ by rank, so it is not hashed

    @staticmethod
    def of(fields: Iterable[tuple[str, str]]) -> Fingerprint:
        listed = tuple(fields)
        digest = hashlib.blake2b(repr(listed).encode(), digest_size=8).digest()
        return Fingerprint(listed, int.from_bytes(digest))

    @staticmethod
    def named(call: str) -> Fingerprint:
        return Fingerprint.of([("the call", call)])

    @staticmethod
    def raising(error: BaseException) -> Fingerprint:
        return Fingerprint.named("an error")._replace(error=summary(error))


BARRIER = Fingerprint.named("Communicator.barrier()")


def summary(error: BaseException) -> str:
    return textwrap.shorten("".join(traceback.format_exception_only(error)), 500)


def difference(rank: int, call: Fingerprint, other_rank: int, other: Fingerprint) -> str | None:
    """A message about the first field on which two ranks differ, if there is one."""
    if call.digest == other.digest:
        return None
    if call.error:
        return partial_error(rank, call.error, other_rank)
    if other.error:
        return partial_error(other_rank, other.error, rank)
    (low, lows), (high, highs) = sorted([(rank, call.fields), (other_rank, other.fields)])
    pairs = zip_longest(lows, highs, fillvalue=("the rest", "nothing"))
    (label, text), (other_label, other_text) = next((a, b) for a, b in pairs if a != b)
    if label != other_label:
        label, text, other_text = (
            "what to run",
            f"{label} is {text}",
            f"{other_label} is {other_text}",
        )
    return (
        f"Ranks {low} and {high} disagree on {label}.\n"
        f"  rank {low}: {text}\n"
        f"  rank {high}: {other_text}"
    )


def partial_error(rank: int, error: str, other_rank: int) -> str:
    return (
        f"rank {rank} raised an error in a sharded call where rank {other_rank} went on, so their "
        f"collectives would no longer match.\n  rank {rank}: {error}"
    )


def name_ranks(ranks: Iterable[int]) -> str:
    """Names ranks for a message, as in "rank 3" and "ranks 0, 1, 4-4095"."""
    ordered, names = sorted(ranks), []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        names += run if len(run) < 4 else [f"{run[0]}-{run[-1]}"]
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(names)}"
