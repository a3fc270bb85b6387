"""What ranks must agree on, and the words for when they do not."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby, zip_longest

Facts = tuple[tuple[str, str], ...]  # labels and texts, such as ("argument 0", "f32[8]")

BARRIER: Facts = (("the call", "Communicator.barrier()"),)


def difference(rank: int, facts: Facts, other_rank: int, other_facts: Facts) -> str | None:
    """A message about the first fact on which two ranks differ, if there is one."""
    if facts == other_facts:
        return None
    (low, lows), (high, highs) = sorted([(rank, facts), (other_rank, other_facts)])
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


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3" and "ranks 0, 1, 4-4095"."""
    ordered, names = sorted(ranks), []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        names += run if len(run) < 4 else [f"{run[0]}-{run[-1]}"]
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(names)}"
