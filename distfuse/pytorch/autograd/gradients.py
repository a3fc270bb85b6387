"""The backward pass of a `Differentiable`, including the reduction of gradients over the ranks.

The saved values and the tangents go in, and each input's gradient comes out in that input's
sharding. To get it there, the traced backward graph is extended with a `reduce_gradient` node
(lower/aten/marked.py) for each gradient. mesh/ turns that into an all-reduce for a replicated
parameter, or into FSDP's reduce-scatter for a fully sharded one.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import fx

from distfuse import _torch
from distfuse.ir.calling_convention import Residual
from distfuse.ir.graph import Origin
from distfuse.ir.placement import Sharding
from distfuse.pytorch.autograd.accumulation import GradientSync, SyncState
from distfuse.pytorch.fx.fx_meta import example
from distfuse.pytorch.fx.joint import TracedGraphs
from distfuse.pytorch.fx.tangents import BackwardPrograms
from distfuse.pytorch.lower.aten.marked import reduce_gradient
from distfuse.pytorch.lower.program import FxProgram
from distfuse.runtime.jit.tensor_spec import TensorSpec


class _Variant(NamedTuple):
    """The backward program for one set of absent tangents and one `SyncState`."""

    program: FxProgram
    names: list[str]  # of its first arguments; the earlier passes' partial sums come after them
    positions: list[int]  # of the inputs that it has gradients for


class BackwardPass:
    """Builds the variants of one trace's backward program when first needed, and runs them."""

    def __init__(
        self,
        graphs: TracedGraphs,
        inputs: Sequence[TensorSpec],
        names: Sequence[str],
        sync: GradientSync,
    ) -> None:
        self._graphs, self._inputs, self.sync = graphs, inputs, sync
        results: Any = graphs.forward.graph.output_node().args[0]
        self._computed = {node.name for node in results if node.op != "placeholder"}
        self.names = [*names, *(f"argument {k}" for k in range(len(inputs) - len(names)))]
        graph = graphs.backward.graph if graphs.backward else fx.Graph()
        self._programs = BackwardPrograms[_Variant](graph)
        self.latest: FxProgram | None = None

    def __call__(self, given: dict[str, Any], state: SyncState) -> list[Any]:
        """Returns a gradient or None for each input. Deferred gradients go to `sync` instead.

        `given` holds the saved values and the tangents by name. It is emptied, so that the program
        can free each one after its last use.
        """
        (pending, deferred), absent = state, frozenset(self._graphs.tangents.keys() - given)
        shardings = tuple((k, terms.sharding) for k, terms in pending.items())
        self.latest, names, positions = self._programs.get(absent, self._build, shardings, deferred)
        arguments = [*map(given.pop, names), *map(pending.pop, [*pending])]
        found = dict(zip(positions, self.latest(arguments) if positions else ()))
        return [found.get(k) for k in range(len(self._inputs))]

    def _build(
        self, graph: fx.Graph, pending_shardings: Sequence[tuple[int, Sharding]], deferred: Set[int]
    ) -> _Variant:
        """Ends each gradient in its reduction. One that no tangent reaches is None, as in eager."""
        module, earlier = self._graphs.backward, dict(pending_shardings)
        assert module
        gradients: Any = graph.output_node().args[0]
        graph.erase_node(graph.output_node())
        given = {node.name: node for node in graph.find_nodes(op="placeholder")}
        reached = {given[name] for name in given.keys() & self._graphs.tangents.keys()}
        for node in graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        with _torch.detect_fake_mode([*map(example, module.graph.nodes)]):
            results = {
                k: self._add_reduction(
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
        return _Variant(program, [*given], [*results])

    def _add_reduction(
        self, graph: fx.Graph, k: int, gradient: fx.Node | None, has_earlier: bool, deferred: bool
    ) -> fx.Node:
        """Adds the node that reduces input k's gradient, with any partial sum of earlier passes.

        The node comes right after the gradient, so that its collective overlaps the rest of the
        pass.
        """
        x, is_summed = self._inputs[k], False
        # A rank's terms may overflow float16 where their sum does not.
        waiting = torch.float32 if x.dtype is torch.float16 else x.dtype
        dtype = (is_summed and self.sync.dtype) or (waiting if deferred or has_earlier else None)
        terms = torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device)
        addends = [gradient] if gradient else []
        if has_earlier:
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                addends.append(graph.placeholder(f"earlier_{k}"))
            addends[-1].meta["val"] = terms
        reshards = [self._graphs.packed[k]] if k in self._graphs.packed else []
        arguments: Any = addends, dtype, *(() if deferred else (*reshards, x.sharding))
        node = graph.call_function(reduce_gradient, arguments)
        node.meta["val"] = terms if deferred else terms.to(x.dtype)
        node.meta["origin"] = Origin(f"the gradient of {self.names[k]}")
        if gradient:
            gradient.append(node)
        return node
