"""Rewrites a graph once more is known of its sizes or its inputs, which simplifies it further.

The planner calls these after partitioning, and for the body of each loop over chunks.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from distfuse.ir.expr import Expr, Int, Symbol, substitute
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.op import Op
from distfuse.ir.ops.attention.formulas import Formula
from distfuse.ir.ops.leaves import Constant, Input
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.shapes import Layout
from distfuse.ir.tensor_type import TensorType


def with_sizes(graph: Graph, values: Mapping[Symbol, Int]) -> Graph:
    """Substitutes `values` for symbolic sizes in every op, including those in loop bodies."""

    def fixed(x: Any) -> Any:
        if isinstance(x, TensorType | Layout):
            return type(x)(*map(fixed, x))
        if isinstance(x, Op):
            return replace(x, **{field.name: fixed(getattr(x, field.name)) for field in fields(x)})
        if isinstance(x, Formula):
            return x.map(lambda op: fixed(op) if isinstance(op, Constant) else op)
        if isinstance(x, Graph):
            return with_sizes(x, values)
        if isinstance(x, tuple):
            return tuple(map(fixed, x))
        return substitute(x, values) if isinstance(x, Expr) else x

    fixed_op = functools.cache(fixed)
    return rewrite(graph, lambda b, node: b.with_op(node, fixed_op(node.op)))


def with_inputs(graph: Graph, inputs: Sequence[Input]) -> Graph:
    """Declares the graph's inputs anew, for example with the layouts that they turn out to have."""

    def rule(b: Rewriter, node: Node) -> Sequence[Value] | None:
        return [b.input(inputs[node.op.position])] if isinstance(node.op, Input) else None

    return rewrite(graph, rule)
