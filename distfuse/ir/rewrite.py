"""The graph rewriter: `rewrite(graph, rule)` builds a new graph, and leaves the old one as it is.

A pass supplies a rule. The rule sees each node of the old graph once, producers first, and either
builds what replaces the node's results or returns None to keep the node. For example:

    def double_by_adding(b: Rewriter, node: Node) -> list[Value] | None:
        match node:
            case Node(op=fn.MUL, args=(x, y)) if constant_in(y) == 2:
                return [b.add(fn.ADD, b.new[x], b.new[x])]
        return None

Rules match on the old graph, so analyses of it stay valid throughout, and a rule never sees what it
has built. All new nodes go through `Builder`, which simplifies them, merges common subexpressions
and drops dead nodes. Nodes with effects keep their order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from distfuse.ir.builder import Builder
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.op import Op
from distfuse.ir.ops.leaves import Input


class Rewriter(Builder):
    """The builder that a rule is given. Its `origin` is that of the node being rewritten."""

    def __init__(self) -> None:
        super().__init__()
        self.new: dict[Value, Value] = {}  # what has replaced each old value so far

    def with_op(self, node: Node, op: Op) -> Sequence[Value]:
        """Applies `op` to the replacements of the old node's operands."""
        if isinstance(op, Input):
            return (self.input(op),)
        return self.add_all(op, *map(self.new.__getitem__, node.args))


RewriteRule: TypeAlias = Callable[[Rewriter, Node], Sequence[Value] | None]


def rewrite(graph: Graph, rule: RewriteRule) -> Graph:
    """Applies `rule` to every node of `graph`, starting with the `Input` nodes."""
    b = Rewriter()
    for node in (*(value.node for value in graph.inputs), *graph.nodes):
        b.origin = node.origin
        b.new.update(zip(node.results, rule(b, node) or b.with_op(node, node.op)))
    return b.finish([b.new[value] for value in graph.outputs])
