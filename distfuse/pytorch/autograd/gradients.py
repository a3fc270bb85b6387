"""Backward passes for the tangents that really arrive, ending in the shardings of the inputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._guards import detect_fake_mode

from distfuse.ir.calling_convention import Residual
from distfuse.ir.graph import Origin
from distfuse.pytorch.autograd.accumulation import GradientSums, Turn
from distfuse.pytorch.fx.fx_meta import example
from distfuse.pytorch.fx.joint import Passes, StandIn
from distfuse.pytorch.fx.tangents import replace_by_zeros
from distfuse.pytorch.lower.aten.marked import settle
from distfuse.pytorch.lower.program import FxProgram


class _Backward(NamedTuple):
    program: FxProgram
    names: list[str]  # of its arguments, which the pending sums follow
    positions: list[int]  # of the inputs that it has gradients for


class Gradients:
    def __init__(
        self, passes: Passes, inputs: Sequence[StandIn], names: Sequence[str], sums: GradientSums
    ) -> None:
        self._passes, self._inputs, self.sums = passes, inputs, sums
        results: Any = passes.forward.graph.output_node().args[0]
        self._computed = {node.name for node in results if node.op != "placeholder"}
        self.names = [*names, *(f"argument {k}" for k in range(len(inputs) - len(names)))]
        self._backwards: dict[Hashable, _Backward] = {}
        self.latest: FxProgram | None = None

    def __call__(self, given: dict[str, Any], turn: Turn) -> list[Any]:
        """It empties `given`, which has the saved values and the tangents, to free each in turn."""
        (pending, deferred), absent = turn, frozenset(self._passes.tangents.keys() - given)
        key = absent, deferred, tuple((k, terms.sharding) for k, terms in pending.items())
        if key not in self._backwards:
            self._backwards[key] = self._specialised(absent, pending.keys(), deferred)
        self.latest, names, positions = self._backwards[key]
        arguments = [*map(given.pop, names), *map(pending.pop, [*pending])]
        found = dict(zip(positions, self.latest(arguments) if positions else ()))
        for k in deferred & found.keys():
            self.sums.defer(k, found.pop(k))
        return [found.get(k) for k in range(len(self._inputs))]

    def _specialised(self, absent: Set[str], earlier: Set[int], deferred: Set[int]) -> _Backward:
        """`absent` tangents are zero. A gradient that follows from them alone is None."""
        module, graph, copies = self._passes.backward, fx.Graph(), dict[fx.Node, fx.Node]()
        assert module
        gradients: Any = graph.graph_copy(module.graph, copies)
        given = {node.name: copies[node] for node in module.graph.find_nodes(op="placeholder")}
        reached = {given[name] for name in given.keys() & self._passes.tangents.keys() - absent}
        for node in graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        for name in absent & given.keys():
            replace_by_zeros(given[name])
            graph.erase_node(given.pop(name))
        with detect_fake_mode([*map(example, copies)]):  # type: ignore[union-attr]
            results = {
                k: self._settled(
                    graph, k, gradient if gradient in reached else None, k in earlier, k in deferred
                )
                for k, gradient in enumerate(gradients)
                if gradient in reached or k in earlier
            }
        pending = {x: Residual.PENDING for k, x in results.items() if k in deferred}
        graph.output(tuple(results.values()))
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        saved = {given[name] for name in given.keys() & self._computed}
        program = FxProgram(module, [*results.values()], pending, graph=graph, saved=saved)
        return _Backward(program, [*given], [*results])

    def _settled(
        self, graph: fx.Graph, k: int, gradient: fx.Node | None, has_earlier: bool, deferred: bool
    ) -> fx.Node:
        """Right after the gradient, so that its collective overlaps the rest of the pass."""
        x, is_summed = self._inputs[k], k < len(self.sums.parameters)
        # A rank's terms may overflow float16 where their sum does not.
        waiting = torch.float32 if x.dtype is torch.float16 else x.dtype
        dtype = (is_summed and self.sums.dtype) or (waiting if deferred or has_earlier else None)
        terms = torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device)
        addends = [gradient] if gradient else []
        if has_earlier:
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                addends.append(graph.placeholder(f"earlier_{k}"))
            addends[-1].meta["val"] = terms
        route = [self._passes.packed[k]] if k in self._passes.packed else []
        arguments: Any = addends, dtype, *(() if deferred else (*route, x.sharding))
        node = graph.call_function(settle, arguments)
        node.meta["val"] = terms if deferred else terms.to(x.dtype)
        node.meta["origin"] = Origin(f"the gradient of {self.names[k]}")
        if gradient:
            gradient.append(node)
        return node
