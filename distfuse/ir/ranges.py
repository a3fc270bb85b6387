"""Interval analysis of a graph's integer tensors: it finds the sorts that can count keys."""

from __future__ import annotations

import torch

from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import Int, maximum, minimum, provably_le
from distfuse.ir.graph import Graph, Value
from distfuse.ir.op import View
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.leaves import Constant
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.ops.scan_sort import TopK


class Ranges:
    def __init__(self, graph: Graph) -> None:
        self._known: dict[Value, tuple[int, Int]] = {}
        for value in (x for node in graph.nodes for x in node.results):
            if value.dtype.category is Category.INTEGER and (found := self._find(value)):
                self._known[value] = found

    def of(self, x: Value) -> tuple[int, Int] | None:
        """Returns inclusive bounds on the elements, or None if they are no integers."""
        return self._known.get(x) or _limits(x.dtype)

    def fits(self, x: Value, dtype: DType) -> bool:
        """Whether `x` has integers, and the integer type holds them all."""
        own, limits = self.of(x), _limits(dtype)
        return bool(own and limits and limits[0] <= own[0] and provably_le(own[1], limits[1]))

    def _find(self, value: Value) -> tuple[int, Int] | None:
        op, args = value.node.op, value.node.args
        ranges = [found for x in args if (found := self.of(x))]
        match op, ranges:
            case Constant(int(number)), _:
                return number, number
            case TopK(dim), _ if value is value.node.results[1]:
                return 0, args[0].shape[dim] - 1
            case View() | Copy(), [own]:
                return own
            case Cast(), [own] if self.fits(args[0], value.dtype):
                return own
            case Gather(), [(low, high), _]:  # An index out of range reads 0.
                return min(low, 0), maximum(high, 0)
            case _, [(low, high), (other_low, other_high)] if op in (fn.MAXIMUM, fn.CLAMP_MIN):
                return max(low, other_low), maximum(high, other_high)
            case _, [(low, high), (other_low, other_high)] if op in (fn.MINIMUM, fn.CLAMP_MAX):
                return min(low, other_low), minimum(high, other_high)
        return None


def _limits(dtype: DType) -> tuple[int, int] | None:
    if dtype.category is not Category.INTEGER:
        return None
    return torch.iinfo(dtype.torch).min, torch.iinfo(dtype.torch).max
