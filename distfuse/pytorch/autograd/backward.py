"""The backward pass of a sharded graph, including the reduction of gradients over the ranks.

The saved values and the tangents go in, and each input's gradient comes out in that input's
sharding. To get it there, the traced backward graph is extended with a `reduce_gradient` node
(lower/aten/marked.py) for each gradient. mesh/ turns that into an all-reduce for a replicated
parameter, or into FSDP's reduce-scatter for a fully sharded one. The ranks sum a parameter's
gradient in that parameter's type, or in `reduce_dtype`, whatever type it was computed in.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from distfuse import _torch
from distfuse.ir.calling_convention import Residual
from distfuse.ir.graph import Origin
from distfuse.ir.placement import Sharding
from distfuse.pytorch.autograd.accumulation import SyncState
from distfuse.pytorch.fx.fx_meta import (
    aten,
    example,
    hint,
    is_pointwise,
    outputs_of,
    tensors_of,
    viewed,
)
from distfuse.pytorch.fx.partition import tangents
from distfuse.pytorch.lower.aten.marked import reduce_gradient, summed_in
from distfuse.pytorch.lower.program import FxProgram


class Primal(NamedTuple):
    """An input of the forward graph."""

    name: str
    example: Any
    is_parameter: bool
    packed: Sharding | None  # see `packed_qkv.shard_within_parts`


class _Reductions(NamedTuple):
    """How one pass ends each gradient, by the position of its input."""

    shardings: tuple[Sharding | None, ...]
    dtype: torch.dtype | None  # `reduce_dtype`
    earlier: tuple[int, ...]  # those that have a partial sum from earlier passes
    deferred: Set[int]


class _Variant(NamedTuple):
    program: FxProgram  # It takes the earlier partial sums after the graph's own arguments.
    positions: list[int]  # of the inputs that it has gradients for


class BackwardPass:
    """Builds the variants of a graph's backward program when first needed, and runs them."""

    def __init__(
        self,
        module: fx.GraphModule,
        primals: Sequence[Primal],
        *,
        graph: fx.Graph | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        graph = graph or module.graph
        self._cuda_graphs = cuda_graphs
        self._module, self._primals, self.count = module, primals, len(primals)
        self._programs = tangents.BackwardPrograms[_Variant](graph)
        self.tangents = tangents.positions(graph)
        inputs = enumerate(graph.find_nodes(op="placeholder"))
        self.saved = [k for k, x in inputs if tensors_of(x) and x.name not in self.tangents]

    def __call__(
        self,
        arguments: list[Any],
        shardings: tuple[Sharding | None, ...],
        dtype: torch.dtype | None,
        state: SyncState,
    ) -> tuple[Mapping[int, Any], FxProgram]:
        """Returns the gradients by their inputs' positions, and the program that it ran.

        `arguments` has None for a tangent that does not arrive. It is emptied, so that the program
        can free each value after its last use.
        """
        absent = tangents.remove_absent(arguments, self.tangents)
        earlier = (*sorted(state.earlier),)  # as the program takes them
        program, positions = self.variant(absent, shardings, dtype, earlier, state.deferred)
        arguments += map(state.earlier.pop, earlier)
        return dict(zip(positions, program(arguments) if positions else ())), program

    def variant(
        self,
        absent: frozenset[str],
        shardings: tuple[Sharding | None, ...],
        dtype: torch.dtype | None,
        earlier: tuple[int, ...] = (),
        deferred: Set[int] = frozenset(),
    ) -> _Variant:
        """Returns the program for a pass without the tangents named in `absent`."""
        reductions = _Reductions(shardings, dtype, earlier, deferred)
        return self._programs.get(absent, self._build, reductions)

    def _build(self, graph: fx.Graph, reductions: _Reductions) -> _Variant:
        """Ends each gradient in its reduction. One that no tangent reaches is None, as in eager."""
        gradients = outputs_of(graph)
        graph.erase_node(graph.output_node())
        given = graph.find_nodes(op="placeholder")
        reached = {x for x in given if x.name in self.tangents}
        for node in graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        with _torch.detect_fake_mode([x.example for x in self._primals]):
            results = {
                k: self._add_reduction(graph, k, x if x in reached else None, reductions)
                for k, x in enumerate(gradients)
                if x in reached or k in reductions.earlier
            }
        seen = {*graph.nodes} - reached
        for k, x in results.items():
            if self._primals[k].is_parameter:
                _widen_sums_behind(x, seen)
        pending = {x: Residual.PENDING for k, x in results.items() if k in reductions.deferred}
        graph.output(tuple(results.values()))
        graph.eliminate_dead_code(_has_effect)
        saved = {x for x in given if not x.name.startswith(("primals", "tangents"))}
        names = {f"primals_{k}" for k, x in enumerate(self._primals, 1) if x.is_parameter}
        weights = (k for k, x in enumerate(given) if x.name in names)
        program = FxProgram(
            self._module,
            [*results.values()],
            pending,
            graph=graph,
            saved=saved,
            weights=weights,
            cuda_graphs=self._cuda_graphs,
        )
        return _Variant(program, [*results])

    def _add_reduction(
        self, graph: fx.Graph, k: int, gradient: fx.Node | None, reductions: _Reductions
    ) -> fx.Node:
        """Adds the node that reduces input k's gradient, with any partial sum of earlier passes.

        The node comes right after the gradient, so that its collective overlaps the rest of the
        pass.
        """
        primal = self._primals[k]
        x: Tensor = example(gradient) if gradient else primal.example
        own = primal.example.dtype
        has_earlier, is_deferred = k in reductions.earlier, k in reductions.deferred
        # A rank's terms may overflow float16 where their sum does not.
        dtype = torch.float32 if own is torch.float16 else own if primal.is_parameter else None
        if primal.is_parameter and reductions.dtype and own.is_floating_point:
            dtype = reductions.dtype
        elif own is torch.float16 and not (is_deferred or has_earlier):
            dtype = None  # mesh/accumulate.py widens only the sums that need it.
        terms = torch.empty(x.shape, dtype=dtype or own, device=x.device)
        addends = [gradient] if gradient else []
        if has_earlier:
            first = next((n for n in graph.nodes if n.op != "placeholder"), None)
            with graph.inserting_before(first):
                addends.append(graph.placeholder(f"earlier_{k}"))
            addends[-1].meta["val"] = terms
        reshards = () if is_deferred else (*filter(None, [primal.packed]), reductions.shardings[k])
        node = graph.call_function(reduce_gradient, (addends, dtype, *reshards))  # type: ignore[arg-type]
        node.meta["val"] = terms if is_deferred else terms.to(own)
        node.meta["origin"] = Origin(f"the gradient of {primal.name}")
        if gradient and gradient.op != "placeholder":
            gradient.append(node)
        return node


def _widen_sums_behind(reduction: fx.Node, seen: set[fx.Node]) -> None:
    """Makes the ranks sum in the reduction's type where they have to sum ahead of it.

    They do if the model computes with a function of the weight, such as `weight * mask`: a partial
    sum passes only through linear operators. The search skips the `seen` nodes, and adds to them.
    """
    addends: Any = reduction.args[0]
    dtype: Any = reduction.args[1]
    shape = [*map(hint, example(reduction).shape)]
    pending = [*addends] if dtype and dtype.is_floating_point else []
    while pending:
        if (node := pending.pop()) in seen or node.op == "placeholder":
            continue
        seen.add(node)
        x = example(node)
        if viewed(node) or is_pointwise(node) or node.target is aten._to_copy.default:
            pending += node.all_input_nodes
        elif isinstance(x, Tensor) and x.is_floating_point() and x.itemsize < dtype.itemsize:
            with node.graph.inserting_after(node):
                wide = node.graph.call_function(summed_in, (node, dtype))
            wide.meta.update(val=x, origin=reduction.meta["origin"])
            node.replace_all_uses_with(wide, lambda user: user.target is not summed_in)
        else:  # A fused operator, such as weight normalisation's, reads a gradient of that shape.
            pending += (
                y
                for y in node.all_input_nodes
                if any([*map(hint, z.shape)] == shape for z in tensors_of(y))
            )


def _has_effect(node: fx.Node) -> bool:
    effects = (aten.copy_.default, aten._assert_async.msg)
    return node.op in ("placeholder", "output") or node.target in effects
