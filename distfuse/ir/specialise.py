"""Replaces some of a graph's sizes with their values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from distfuse.ir.builder import Builder
from distfuse.ir.expr import Expr, Int, Symbol, substitute
from distfuse.ir.graph import Graph, TensorType, Value
from distfuse.ir.op import Op
from distfuse.ir.shapes import Layout


def with_sizes(graph: Graph, values: Mapping[Symbol, Int]) -> Graph:
    """Simplified again, but with the same effects in the same order."""

    def fixed(x: Any) -> Any:
        if isinstance(x, Op | TensorType | Layout):
            return replace(x, **{field.name: fixed(getattr(x, field.name)) for field in fields(x)})
        if isinstance(x, tuple):
            return tuple(map(fixed, x))
        return substitute(x, values) if isinstance(x, Expr) else x

    b = Builder()
    new: dict[Value, Value] = {}
    for value in graph.inputs:
        b.origin = value.node.origin
        new[value] = b.input(fixed(value.node.op))
    for node in graph.nodes:
        b.origin = node.origin
        new.update(zip(node.results, b.add_all(fixed(node.op), *map(new.__getitem__, node.args))))
    return b.finish([new[value] for value in graph.outputs])
