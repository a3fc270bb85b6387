"""The dependencies in Dynamo's graph, which unlike an ATen graph may write to tensors in place.

A node depends on its operands, and on the earlier writes to their memory. Sizes depend on nothing,
since any rank can work them out from the call's arguments.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from torch import Tensor, fx

from distfuse import _torch
from distfuse.pytorch.parallel.pipeline.operators import Expansions, body_of
from distfuse.pytorch.parallel.pipeline.sizes import size_of, tensors_of, value_of

_LIKE_ANOTHER = ("to", "type_as", "view_as", "reshape_as", "expand_as")


class Dataflow:
    """`weights` are the placeholders of the parameters that a stage holds."""

    def __init__(
        self, module: fx.GraphModule, weights: Collection[fx.Node], expansions: Expansions
    ) -> None:
        self.module, self.weights, self.expansions = module, weights, expansions
        graph = module.graph
        self.inputs = graph.find_nodes(op="placeholder")
        self.order = {x: k for k, x in enumerate(graph.nodes)}
        calls = [x for x in graph.nodes if x.op.startswith("call") and size_of(x) is None]
        # Every part of the graph repeats these, such as the start and the end of `no_grad`.
        self.switches = [x for x in calls if _is_switch(x)]
        self.written: dict[fx.Node, list[fx.Node]] = {}  # by a node, some of its operands
        self.random: set[fx.Node] = set()
        self._writers = defaultdict[Hashable, list[fx.Node]](list)
        for node in calls:
            self.written[node], is_random = self._effects(module, node)
            self.random.update([node] * is_random)
            for x in self.written[node]:
                self._writers[memory_of(x)].append(node)
        checks = [x for x in calls if value_of(x) is None and not self.written[x]]
        writes = [writer for x in self.inputs for writer in self.writers(x)]
        self.effects = [*(x for x in checks if not _is_switch(x) and _reads_tensors(x)), *writes]
        self.live = self.needed_for([graph.output_node(), *self.effects])
        self.random.intersection_update(self.live)
        self.placed = self._placed()

    def writers(self, node: fx.Node) -> list[fx.Node]:
        return self._writers.get(memory_of(node), [])

    def dependencies(self, node: fx.Node, *, by_value: bool = False) -> list[fx.Node]:
        """`by_value` leaves out an operand that only lends its type or shape."""
        count = 1 if by_value and node.target in _LIKE_ANOTHER else None
        operands = [x for x in node.all_input_nodes[:count] if size_of(x) is None]
        writers = (y for x in operands for y in self.writers(x))
        return [*operands, *(x for x in writers if self.order[x] < self.order[node])]

    def needed_for(
        self,
        roots: Iterable[fx.Node],
        is_wanted: Callable[[fx.Node], bool] = lambda x: True,
        *,
        by_value: bool = False,
    ) -> list[fx.Node]:
        """Returns the roots and what they depend on, in order. It stops at unwanted nodes."""
        found, pending = set[fx.Node](), [*roots]
        while pending:
            if (node := pending.pop()) not in found and is_wanted(node):
                found.add(node)
                pending += self.dependencies(node, by_value=by_value)
        return sorted(found, key=self.order.__getitem__)

    def reached_from(self, results: Iterable[fx.Node]) -> set[fx.Node]:
        """Returns the nodes that get a gradient if these results have one."""

        def has_gradient(node: fx.Node) -> bool:
            return any(map(_requires_grad, (node, *self.written.get(node, ()))))

        roots = [y for x in results for y in (x, *self.writers(x))]
        return {*self.needed_for(roots, has_gradient, by_value=True)}

    def _placed(self) -> set[fx.Node]:
        """Returns the nodes that must run in one stage. Any stage can compute the others again.

        Those others follow from the arguments and buffers alone, as a mask or the positions do.
        """
        placed = {*self.weights, *self.random, *self.effects}
        placed.update(x for x in self.inputs if self.writers(x))
        placed.update(filter(_requires_grad, self.live))
        count = -1
        while count < (count := len(placed)):
            for node in self.live:
                if not placed.isdisjoint((*self.dependencies(node), *self.writers(node))):
                    placed.add(node)
                if not placed.isdisjoint(self.written.get(node, ())):
                    placed.add(node)
        return placed

    def _effects(self, module: fx.GraphModule, node: fx.Node) -> tuple[list[fx.Node], bool]:
        """Returns the operands that the node writes to, and whether it draws random numbers."""
        if body := body_of(module, node):
            calls = (x for x in body.module.graph.nodes if x.op.startswith("call"))
            effects = [self._effects(body.module, x) for x in calls if size_of(x) is None]
            memory = {memory_of(x) for written, _ in effects for x in written}
            written = [y for x, y in body.arguments.items() if memory_of(x) in memory]
            return written, any(is_random for _, is_random in effects)
        if _is_switch(node) or isinstance(node.target, _torch.HigherOrderOperator):
            return [], False
        expansion = self.expansions.of(node)
        if expansion.calls is None:  # One that returns nothing new is there for what it writes.
            first = (x for x in node.all_input_nodes[:1] if tensors_of(x))
            result = value_of(node)
            return [x for x in first if result is None or result is value_of(x)], False
        written = [node.all_input_nodes[k] for k in expansion.written()]
        return written, any(call.is_random for call in expansion.calls)


def memory_of(node: fx.Node) -> Hashable:
    """Returns what a tensor has in common with its views."""
    x = _unmapped(value_of(node))
    return x.untyped_storage() if hasattr(x, "untyped_storage") and not x.is_sparse else node


def _unmapped(x: Any) -> Any:
    """A tensor inside `vmap` shows neither its memory nor that it requires a gradient."""
    while isinstance(x, Tensor) and _torch.is_functorch_wrapper(x):
        x = _torch.functorch_unwrapped(x)
    return x


def _requires_grad(node: fx.Node) -> bool:
    return any(_unmapped(x).requires_grad for x in tensors_of(node))


def _reads_tensors(node: fx.Node) -> bool:
    return any(map(tensors_of, node.all_input_nodes))


def _is_switch(node: fx.Node) -> bool:
    if node.target in _torch.grad_and_autocast_switches() or _torch.starts_vmap(node.target):
        return True
    return value_of(node) is None and all(value_of(x) is None for x in node.all_input_nodes)
