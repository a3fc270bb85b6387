"""Replaces the opaque nodes in a graph from AOTAutograd by copies of their layers' traced nodes.

backend.py calls it before any other pass. The copies of a node share one fake tensor, so from here
on, only the graph tells which values alias each other.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from distfuse.pytorch.fx.fx_meta import aten, example
from distfuse.pytorch.fx.layers.layer import Backward, Forward
from distfuse.pytorch.fx.layers.opaque import OPAQUE, meaning_of, operands_of
from distfuse.pytorch.fx.nodes import copy_into, erase_unused
from distfuse.pytorch.fx.partition.halves import UNCHECKED

_CHECKPOINT = "ac_graph_id"


def inline(module: fx.GraphModule) -> None:
    """Changes the module's graph in place."""
    graph = module.graph
    if graph.find_nodes(op="call_function", target=OPAQUE):
        _Inliner(module).run()
        erase_unused(graph)


class _Inliner:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._graph = module, module.graph
        self._copies: dict[Forward, dict[fx.Node, Any]] = {}  # of each call's traced nodes
        self._sizes: dict[Any, fx.Node] = {}  # the first node of each symbolic expression
        # The partitioner needs each checkpoint to have a higher number than those before it.
        self._checkpoints: dict[fx.Node, tuple[int, int, int]] = {}
        self._latest_checkpoint = -1

    def run(self) -> None:
        for node in [*self._graph.nodes]:
            if node.target is OPAQUE:
                with self._graph.inserting_before(node):
                    self._replace(node, self._results(node))
            elif isinstance(size := example(node), torch.SymInt):
                self._sizes.setdefault(size.node.expr, node)
            if (number := node.meta.get(_CHECKPOINT)) is not None:
                self._checkpoints[node] = number, 0, 0
                self._latest_checkpoint = max(self._latest_checkpoint, number)
        numbers = {x: k for k, x in enumerate(sorted({*self._checkpoints.values()}), 1)}
        for node, place in self._checkpoints.items():
            node.meta[_CHECKPOINT] = numbers[place]

    def _results(self, node: fx.Node) -> list[fx.Node]:
        call = meaning_of(node)
        if isinstance(call, Backward):
            trace = call.forward.trace
            self._copies[call.forward].update(zip(trace.tangents, operands_of(node), strict=True))
            return self._copy(call.forward, trace.backward, trace.gradients.values())
        assert isinstance(call, Forward)
        trace = call.trace
        self._copies[call] = dict(zip(trace.inputs, operands_of(node), strict=True))
        for traced, given in self._copies[call].items():
            if traced.meta.get(UNCHECKED):
                given.meta[UNCHECKED] = True
        return self._copy(call, trace.forward, trace.results)

    def _copy(
        self, call: Forward, nodes: Sequence[fx.Node], results: Iterable[fx.Node]
    ) -> list[fx.Node]:
        copies = self._copies[call]
        for node in nodes:
            is_size = isinstance(size := example(node), torch.SymInt)
            if is_size and size.node.expr in self._sizes:
                copies[node] = self._sizes[size.node.expr]
                continue
            copies[node] = copy = copy_into(self._graph, node, copies)
            if is_size:
                self._sizes[size.node.expr] = copy
            elif node.op == "get_attr":
                copy.target = f"layer_constant_{call.id}_{node.name}"
                constant = operator.attrgetter(str(node.target))(call.trace.module)
                setattr(self._module, copy.target, constant)
            if (number := node.meta.get(_CHECKPOINT)) is not None:
                self._checkpoints[copy] = self._latest_checkpoint, call.id + 1, number
        return [copies[x] for x in results]

    def _replace(self, node: fx.Node, results: Sequence[fx.Node]) -> None:
        call = meaning_of(node)
        first_write = len(results) - (len(call.trace.written) if isinstance(call, Forward) else 0)
        for item in [*node.users]:
            position: Any = item.args[1]
            if position >= first_write:
                # The `copy_` in layer.py was only there to tell AOTAutograd of the write.
                for copy in [x for x in item.users if x.target is aten.copy.default]:
                    copy.replace_all_uses_with(item)
            item.replace_all_uses_with(results[position])
            self._graph.erase_node(item)
        self._graph.erase_node(node)
