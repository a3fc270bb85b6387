"""Wraps an FX graph as a `Fusion`, so that runtime/jit plans, caches and executes it.

backend.py and autograd/ make an `FxProgram` for each forward and backward graph. Its first call
describes the arguments in a `Definition`, whose IR graph comes from graphs.py.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir.calling_convention import CallingConvention, OutputLayout, Residual
from distfuse.ir.dtypes import DType, category_of, widest
from distfuse.ir.graph import Graph, Origin
from distfuse.ir.guards import Guards
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Mesh, Sharding
from distfuse.planner.inspect import report
from distfuse.planner.inspect.estimates import Estimates
from distfuse.planner.inspect.summary import Summary
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import aten, device_of, example, is_native, order_of, tensors_of
from distfuse.pytorch.lower import graphs, listing, scalars
from distfuse.pytorch.lower.dynamic import dynamic_sizes
from distfuse.pytorch.lower.lowering import Lowering
from distfuse.pytorch.lower.outputs import Epilogue
from distfuse.runtime.jit.definition import (
    Definition,
    NumberParameter,
    ObjectParameter,
    Parameter,
    TensorParameter,
    TraceInputs,
)
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.jit.plan import BoundCall
from distfuse.runtime.jit.weights import Weights
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, with_local

_STORES = (aten.index_put.default, aten.copy.default)


class Described(NamedTuple):
    definition: Definition
    examples: list[Any]  # a fake tensor or a number for each of its arguments
    places: list[int]  # of the program's `results` among its outputs


class FxProgram:
    """A callable that computes the `results` of an FX graph, which is the module's by default.

    It takes a list with an argument for each placeholder, and empties it, so that each can be freed
    after its last use. The `residuals`, which only a backward pass reads, may have any layout.
    Other results have buffers of their own, laid out as PyTorch would. On a mesh they are
    contiguous, unless `in_traced_order` is set.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        results: Sequence[fx.Node],
        residuals: Mapping[fx.Node, Residual],
        *,
        graph: fx.Graph | None = None,
        on_plan: Callable[[str], object] | None = None,
        saved: Container[fx.Node] = (),
        weights: Iterable[int] = (),
        in_traced_order: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        self._in_traced_order = in_traced_order
        self._saved = saved  # the placeholders whose values a forward pass computed
        self._weights = frozenset(weights)  # the positions of parameters that come wrapped
        self._graph, self._on_plan = graph or module.graph, on_plan
        # Residuals may share a buffer, so they get theirs before the other results.
        self._results = sorted(dict.fromkeys(results), key=lambda node: node not in residuals)
        places = {node: k for k, node in enumerate(self._results)}
        self._places, self._residuals = [places[node] for node in results], residuals
        self.device = device_of(self._graph)
        self._cuda_graphs = cuda_graphs
        found = self._graph.find_nodes(op="get_attr")
        attributes = {node: operator.attrgetter(str(node.target))(module) for node in found}
        self._known = {node: x for node, x in attributes.items() if self._is_fixed(node, x)}
        self._constants = {node: x for node, x in attributes.items() if node not in self._known}
        copies = self._graph.find_nodes(op="call_function", target=aten.copy_.default)
        on_cpu = scalars.on_cpu(self._graph)
        on_cpu = on_cpu if places.keys().isdisjoint(on_cpu) else []
        self._scalars = scalars.computed_on_host(self._graph)
        self._scalars += (x for x in on_cpu if x.op != "placeholder")
        given = enumerate([*self._graph.find_nodes(op="placeholder"), *self._scalars])
        self._on_cpu = [k for k, x in given if x in on_cpu]
        self._evaluate = self._scalars and Epilogue(module, self._graph, self._scalars, ())
        self._updated = {node.args[0] for node in copies}
        inputs = enumerate(self._graph.find_nodes(op="placeholder"))
        self._lazy = [k for k, x in inputs if _is_lazy(example(x)) and x not in self._updated]
        inputs = enumerate(self._graph.find_nodes(op="placeholder"))
        free = [k for k, x in inputs if x not in self._updated and x not in saved]
        self._realigned = [k for k in free if k not in self._weights] if cuda_graphs else []
        # A definition fixes its arguments' shardings, which the plans that made them have chosen.
        self._fusions: dict[tuple[Sharding | None, ...], Fusion] = {}
        self._latest: tuple[list[Sharding | None], Weights | None, Fusion] | None = None

    def __call__(self, arguments: list[Any], weights: Weights | None = None) -> list[Any]:
        """Runs the program. The arguments that `weights` describes are given as local tensors."""
        for k in self._lazy:
            arguments[k] = arguments[k].resolve_conj().resolve_neg()
        for k in self._realigned:
            # A shard's address may differ on one rank alone, but all must replay a graph or none.
            if (
                type(x := arguments[k]) is DistributedTensor
                and x.local.data_ptr() % MAX_ACCESS_BYTES
            ):
                arguments[k] = with_local(x, x.local.clone())
        x = None
        if evaluate := self._evaluate:
            arguments += evaluate.finish([arguments[k] for k in evaluate.kept], ())
        for k in self._on_cpu:
            arguments[k] = arguments[k].item()
        arguments += self._constants.values()
        shardings = [x.sharding if type(x) is DistributedTensor else None for x in arguments]
        if (latest := self._latest) is None or latest[0] != shardings or latest[1] is not weights:
            wrapped = weights.wrapped(arguments) if weights else arguments
            key = tuple(x.sharding if type(x) is DistributedTensor else None for x in wrapped)
            if key not in self._fusions:
                definition = self._definition(
                    wrapped, self._weights.union(weights.layouts if weights else ())
                )
                self._fusions[key] = Fusion(definition, self._note_plan)
            latest = self._latest = shardings, weights, self._fusions[key]
            del wrapped
        if weights:
            outputs = latest[2].execute_with(weights, arguments, self.device)
        else:
            outputs = latest[2].execute(arguments, self.device)
        return [outputs[k] for k in self._places]

    def described(self, shardings: Sequence[Sharding | None]) -> Described:
        """Returns what a call with these shardings would plan. The graph must have no symbols."""
        nodes = [*self._graph.find_nodes(op="placeholder"), *self._scalars, *self._constants]
        examples = [*map(example, nodes)]
        arguments = [
            DistributedTensor(x, sharding, (*x.shape,)) if sharding else x
            for x, sharding in itertools.zip_longest(examples, shardings)
        ]
        return Described(self._definition(arguments, self._weights), examples, self._places)

    def _note_plan(self, planned: BoundCall) -> None:
        if self._on_plan:
            self._on_plan(explained(planned))

    def explain(self) -> str:
        """Returns the text of the plan that ran last."""
        latest = self._latest and self._latest[2].last_call
        return explained(latest) if latest else "It has not run yet."

    def summary(self) -> Summary:
        """Returns the totals of the plan that ran last. It frees the saved values that it reads."""
        if not (call := self._latest and self._latest[2].last_call):
            return Summary()
        inputs = enumerate(self._graph.find_nodes(op="placeholder"))
        saved = {k for k, x in inputs if x in self._saved}
        return Summary.of(call.program, Estimates(call.program, call.evaluate, call.rank), saved)

    def _is_fixed(self, node: fx.Node, x: Any) -> bool:
        """Returns whether an attribute is compiled into the graph, and not passed on each call."""
        if not isinstance(x, torch.Tensor):
            return True
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        # The number in `x[index] = 7` is traced as a tensor on the CPU, wherever `x` is.
        # Copying it to a GPU would make the host wait.
        is_stored = all(
            reader.target in _STORES and reader.args[0] is not user
            for user in node.users
            for reader in user.users
        )
        device = x.device if is_stored else self.device
        return is_literal and x.ndim == 0 and is_native(x, device)

    def _definition(self, arguments: Sequence[Any], weights: frozenset[int]) -> Definition:
        graph = self._graph
        nodes = [*graph.find_nodes(op="placeholder"), *self._scalars, *self._constants]
        parameters = {
            node: self._parameter(node, x, updated=node in self._updated)
            for node, x in zip(nodes, arguments, strict=True)
        }
        meshes = _meshes(graph, arguments)

        def trace(given: TraceInputs) -> Graph:
            b = Lowering(meshes)
            return graphs.lower(
                graph, parameters, self._known, self._results, given, b, self.device
            )

        def trace_abstract() -> list[str]:
            return [*listing.of(graph, parameters, self._known, self._results), str(output_layouts)]

        generators = graph.find_nodes(op="call_function", target=markers.GENERATOR)
        output_layouts = tuple(
            self._output_layout(node, sharded=bool(meshes)) for node in self._results
        )
        draws = sum(node.args[0] for node in generators)
        graphed = self._cuda_graphs
        convention = CallingConvention(output_layouts, True, weights, graphed, graphed)
        sizes = dynamic_sizes(graph, nodes)
        return Definition(
            tuple(parameters.values()), (), meshes, trace_abstract, draws, trace, convention, sizes
        )

    def _parameter(self, node: fx.Node, argument: Any, *, updated: bool) -> Parameter:
        origin, fake = Origin(node.name), example(node)
        is_distributed = isinstance(argument, DistributedTensor)
        local = argument.local if is_distributed else argument
        if isinstance(argument, bool | int | float | complex):
            is_needed = node not in self._scalars and any(not tensors_of(x) for x in node.users)
            is_operand = scalars.is_operand_only(node) and not is_needed
            shapes_graph = not (isinstance(fake, torch.Tensor) or is_operand)
            return NumberParameter(origin, widest(category_of(argument)), shapes_graph)
        if not (is_native(fake, self.device) and is_native(local, self.device)) or (
            (local.dtype, len(argument.shape)) != (fake.dtype, fake.ndim)
        ):
            return ObjectParameter(origin)
        shape = tuple(n if isinstance(n, int) else Guards().size(None).expr for n in fake.shape)
        sharding = argument.sharding if is_distributed else None
        return TensorParameter(
            origin,
            DType(fake.dtype),
            shape,
            sharding,
            updated=updated,
            same_layout_on_all_ranks=node in self._saved,
        )

    def _output_layout(self, node: fx.Node, *, sharded: bool) -> OutputLayout:
        if node in self._residuals or not is_native(x := example(node), self.device):
            return self._residuals.get(node, Residual.SAVED)
        return tuple(range(x.ndim)) if sharded and not self._in_traced_order else order_of(x)


def explained(call: BoundCall) -> str:
    return report.explain(call.program, Estimates(call.program, call.evaluate, call.rank))


def _is_lazy(x: object) -> bool:
    """Returns whether `x` is lazily conjugated or negated, so that its memory lacks its values.

    A call resolves such an input into a copy, unless the graph writes to it: that write would be
    lost.
    """
    return isinstance(x, torch.Tensor) and (x.is_conj() or x.is_neg())


def _meshes(graph: fx.Graph, arguments: Sequence[Any]) -> tuple[Mesh, ...]:
    shardings = [x.sharding for x in arguments if isinstance(x, DistributedTensor)]
    for node in graph.nodes:
        if node.target is markers.ANNOTATE and isinstance(
            op := markers.spec_of(node.args[1]).op, Reshard
        ):
            shardings.append(op.sharding)
        shardings += (x for x in node.args if isinstance(x, Sharding))
    return tuple(dict.fromkeys(sharding.mesh for sharding in shardings))
