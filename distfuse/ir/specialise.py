"""Builds a graph again, once more is known of its sizes or its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from distfuse.ir.builder import Builder
from distfuse.ir.expr import Expr, Int, Symbol, substitute
from distfuse.ir.graph import Graph, TensorType, Value
from distfuse.ir.op import Op
from distfuse.ir.ops.leaves import Input
from distfuse.ir.shapes import Layout


def with_sizes(graph: Graph, values: Mapping[Symbol, Int]) -> Graph:
    def fixed(x: Any) -> Any:
        if isinstance(x, Op | TensorType | Layout):
            return replace(x, **{field.name: fixed(getattr(x, field.name)) for field in fields(x)})
        if isinstance(x, Graph):
            return with_sizes(x, values)
        if isinstance(x, tuple):
            return tuple(map(fixed, x))
        return substitute(x, values) if isinstance(x, Expr) else x

    return _rebuilt(graph, fixed)


def with_inputs(graph: Graph, inputs: Sequence[Input]) -> Graph:
    return _rebuilt(graph, lambda op: inputs[op.position] if isinstance(op, Input) else op)


def _rebuilt(graph: Graph, change: Callable[[Op], Any]) -> Graph:
    """Simplified again, but with the same effects in the same order."""
    b = Builder()
    new: dict[Value, Value] = {}
    for value in graph.inputs:
        b.origin = value.node.origin
        new[value] = b.input(change(value.node.op))
    for node in graph.nodes:
        b.origin = node.origin
        new.update(zip(node.results, b.add_all(change(node.op), *map(new.__getitem__, node.args))))
    return b.finish([new[value] for value in graph.outputs])
