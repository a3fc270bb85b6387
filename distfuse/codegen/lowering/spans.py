"""Finds the wide access that serves all lanes of a vector loop."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.schedule import Axis
from distfuse.ir.expr import Int, known_divisor, maximum, minimum, provably_le, symbols


class Lanes(NamedTuple):
    """A mask, for a whole vector."""

    whole: Mask  # holds for all lanes or for none
    wanted: tuple[Int, Int] | None  # the range of lanes that the rest of it holds for
    some: Mask  # holds if it does for any lane


def lanes_of(mask: Mask, lane: Axis) -> Lanes | None:
    """None unless the wanted lanes are evidently a range."""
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


def find_span(
    array: k.Array, address: Int, mask: Mask, lane: Axis | None
) -> tuple[k.Span, Mask] | None:
    """The span, and the mask under which any of its lanes is wanted."""
    if (
        lane is None
        or lane in symbols(first := address - lane.index)
        or not (lanes := lanes_of(mask, lane))
    ):
        return None
    assert isinstance(lane.extent, int)
    aligned = math.gcd(lane.extent, known_divisor(first))
    access = math.gcd(aligned * array.dtype.itemsize, array.alignment, MAX_ACCESS_BYTES)
    # An aligned span with one lane in an array of whole spans has all of them in it.
    inside = not lanes.wanted or math.gcd(aligned, known_divisor(array.size)) == lane.extent
    return k.Span(array, first, lane.extent, access, lanes.wanted, inside), lanes.some
