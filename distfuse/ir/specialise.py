"""Builds a graph again, once more is known of its sizes or its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from distfuse.ir.builder import Builder
from distfuse.ir.expr import Expr, Int, Symbol, substitute
from distfuse.ir.graph import Graph, Node, TensorType, Value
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

    return Rebuilder(fixed).rebuilt(graph)


def with_inputs(graph: Graph, inputs: Sequence[Input]) -> Graph:
    b = Rebuilder(lambda op: inputs[op.position] if isinstance(op, Input) else op)
    return b.rebuilt(graph)


class Rebuilder(Builder):
    """Simplifies a graph again, but keeps its effects and their order. `change` maps each op."""

    def __init__(self, change: Callable[[Op], Any] = lambda op: op) -> None:
        super().__init__()
        self._change = change
        self.new: dict[Value, Value] = {}

    def rebuilt(self, graph: Graph) -> Graph:
        for value in graph.inputs:
            self.origin = value.node.origin
            self.new[value] = self.input(self._change(value.node.op))
        for node in graph.nodes:
            self.origin = node.origin
            self.new.update(zip(node.results, self.results_for(node)))
        return self.finish([self.new[value] for value in graph.outputs])

    def results_for(self, node: Node) -> Sequence[Value]:
        return self.add_all(self._change(node.op), *map(self.new.__getitem__, node.args))
