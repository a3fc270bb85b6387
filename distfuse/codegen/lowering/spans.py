"""Finds the wide access that serves all lanes of a vector loop."""

from __future__ import annotations

import functools
import math

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.schedule import Axis
from distfuse.ir.expr import Int, known_divisor, maximum, minimum, symbols


def find_span(
    array: k.Array, address: Int, mask: Mask, lane: Axis | None
) -> tuple[k.Span, Mask] | None:
    """The span, and the mask under which any of its lanes is wanted."""
    if lane is None or lane in symbols(first := address - lane.index):
        return None
    assert isinstance(lane.extent, int)
    whole: list[Int] = []
    starts: list[Int] = []
    ends: list[Int] = []
    for condition in mask:
        if lane not in symbols(condition):
            whole.append(condition)
        elif lane not in symbols(start := lane.index - condition):
            starts.append(start)
            whole.append(lane.extent - 1 - start)
        elif lane not in symbols(end := condition + lane.index + 1):
            ends.append(end)
            whole.append(end - 1)
        else:
            return None
    aligned = math.gcd(lane.extent, known_divisor(first)) * array.dtype.itemsize
    access = math.gcd(aligned, array.alignment, MAX_ACCESS_BYTES)
    wanted = None
    if starts or ends:
        wanted = (
            functools.reduce(maximum, starts or [0]),
            functools.reduce(minimum, ends or [lane.extent]),
        )
    return k.Span(array, first, lane.extent, access, wanted), tuple(whole)
