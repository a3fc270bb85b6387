"""Vectorises a memory access: finds one wide access that serves all lanes of a vector loop.

`body.py` passes in an address and a predicate. It gets a `VectorAccess` with the widest alignment
that can be proved, or None if the lanes are not adjacent in memory. A lane is an iteration of the
vector loop here, not a thread of a warp.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.schedule import Axis, variable
from distfuse.ir.expr import Int, known_divisor, maximum, minimum, provably_le, symbols


class Lanes(NamedTuple):
    """A predicate, analysed for a whole vector."""

    whole: Mask  # the conditions that are the same for all lanes
    wanted: tuple[Int, Int] | None  # the range of lanes that meet the other conditions
    some: Mask  # holds if the predicate holds for any lane


def lanes_of(mask: Mask, lane: Axis) -> Lanes | None:
    """Analyses `mask`, or returns None unless the lanes that meet it are provably one range."""
    whole = tuple(condition for condition in mask if lane not in symbols(condition))
    starts: list[Int] = []
    ends: list[Int] = []
    for condition in (c for c in mask if c not in whole):
        if lane not in symbols(start := lane.index - condition):
            starts.append(start)
        elif lane not in symbols(end := condition + lane.index + 1):
            ends.append(end)
        else:
            return None
    if not starts and not ends:
        return Lanes(whole, None, whole)
    wanted = (
        functools.reduce(maximum, starts or [0]),
        functools.reduce(minimum, ends or [lane.extent]),
    )
    some = (*(lane.extent - 1 - start for start in starts), *(end - 1 for end in ends))
    return Lanes(whole, wanted, whole + tuple(c for c in some if not provably_le(0, c)))


def find_vector_access(
    array: k.Array, address: Int, mask: Mask, lane: Axis | None
) -> tuple[k.VectorAccess, Mask] | None:
    """Returns the access, and the predicate under which any of its lanes is needed."""
    if (
        lane is None
        or lane in symbols(first := address - lane.index)
        or not (lanes := lanes_of(mask, lane))
    ):
        return None
    assert isinstance(lane.extent, int)
    aligned = math.gcd(lane.extent, known_divisor(first))
    access = math.gcd(aligned * array.dtype.itemsize, array.alignment, MAX_ACCESS_BYTES)
    # If the array is a whole number of aligned vectors, one lane inside it means that all are.
    inside = not lanes.wanted or math.gcd(aligned, known_divisor(array.size)) == lane.extent
    return k.VectorAccess(array, first, lane.extent, access, lanes.wanted, inside), lanes.some


def find_interleaved_access(
    array: k.Array, address: Int, mask: Mask, lane: Axis | None
) -> tuple[k.VectorAccess, int] | None:
    """For lanes that take one member of adjacent pairs: the access to the pairs, and the member."""
    if lane is None or lane in symbols(first := address - 2 * lane.index):
        return None
    member, both = first % 2, variable("lane", 2 * lane.extent)
    is_whole = known_divisor(array.size) % 2 == 0 and all(lane not in symbols(x) for x in mask)
    if not isinstance(member, int) or not is_whole:
        return None
    found = find_vector_access(array, first - member + both.index, (), both)
    assert found
    return found[0], member
