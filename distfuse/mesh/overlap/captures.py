"""Gives the body of a loop over chunks access to the values of the graph around it.

The partitioner uses it while it builds the body. `Captures.operands` become the loop's operands.
"""

from __future__ import annotations

from distfuse.ir.builder import Builder
from distfuse.ir.graph import Value, upstream
from distfuse.ir.op import Pointwise, View
from distfuse.ir.ops.leaves import Constant, Input, Iota
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.shapes import Layout


class Captures:
    """Rebuilds views, and values computed from indices and scalars alone, inside the body.

    So a broadcast or a dropout mask is never stored whole. Any other value becomes an input.
    """

    def __init__(self, body: Builder) -> None:
        self._body = body
        self.operands: list[Value] = []  # the outer value of each input
        self._inner: dict[Value, Value] = {}

    def inside(self, value: Value) -> Value:
        """The body's value for an outer one."""

        def ends_search(x: Value) -> bool:
            is_cheap = isinstance(op := x.node.op, View | Pointwise | Iota) and not isinstance(
                op, Copy
            )
            return not isinstance(op, Constant) and not (is_cheap and x.ndim)

        light: set[Value] = set()  # computed from indices and scalars alone
        for node in upstream([value], ends_search):
            if all(arg in light or not arg.ndim for arg in node.args):
                light.add(node.results[0])

        def is_input(x: Value) -> bool:
            is_view = isinstance(x.node.op, View) and len(x.node.args) == 1
            return x in self._inner or not (x in light or is_view)

        origin = self._body.origin
        for node in upstream([value], is_input):
            self._body.origin = node.origin
            self._inner[node.results[0]] = self._body.add(node.op, *map(self._input, node.args))
        self._body.origin = origin
        return self._input(value)

    def _input(self, value: Value) -> Value:
        if value not in self._inner:
            op = Input(len(self.operands), value.type, Layout.dense(value.shape))
            self._inner[value] = self._body.input(op)
            self.operands.append(value)
        return self._inner[value]
