"""Warns of a new plan in which ranks repeat much of each other's arithmetic.

Such a plan is right but slow, and usually means that a sharding is missing or does not divide.
"""

from __future__ import annotations

import warnings

from distfuse.runtime.jit.plan import BoundCall

_TOLERATED = 0.1  # of the FLOPs of all ranks together
_NAMED: set[str] = set()  # A line recurs in the backward pass, and in plans for other sizes.


def warn_once(call: BoundCall) -> None:
    if all(x.copies == 1 for x in call.program.arithmetic):
        return
    from distfuse.planner.inspect.summary import Flops  # Few programs get this far.

    flops = Flops.of(call.program.arithmetic, call.evaluate)
    if flops.repeated_share <= _TOLERATED:
        return
    ((largest, _),) = flops.repeated.most_common(1)
    if (line := largest.origin.location) and line not in _NAMED:
        _NAMED.add(line)
        warnings.warn(
            f"distfuse: ranks repeat {flops.repeated_share:.0%} of a plan's arithmetic. Above all, "
            f"{largest}. Shard one of its operands over that; explain() has the details.",
            stacklevel=1,
        )
