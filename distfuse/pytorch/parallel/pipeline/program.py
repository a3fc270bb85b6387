"""Compiles a piece of Dynamo's graph for the sizes at hand, as backend.py does a whole graph.

A rank compiles only its own stages. The sizes are constants until they change, so a microbatch gets
the kernels that a batch of its size would.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from distfuse import _torch
from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch.autograd.sharded_graph import ShardedGraph
from distfuse.pytorch.backend import compile_graph
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import order_of
from distfuse.pytorch.fx.symbolic import SymbolicTraces
from distfuse.pytorch.parallel import capture
from distfuse.pytorch.parallel.pipeline.dataflow import Dataflow
from distfuse.pytorch.parallel.pipeline.sizes import Sizes, evaluate, size_of, value_of
from distfuse.pytorch.parallel.pipeline.split import Piece
from distfuse.pytorch.stand_ins.call import ModelCall

_SENT = Origin("what a stage sends to another")


class Program:
    """It takes the piece's inputs, and returns what it sends and then its results.

    `shardings` are those in which values go from stage to stage.
    """

    def __init__(
        self,
        flow: Dataflow,
        piece: Piece,
        shardings: Mapping[fx.Node, Sharding],
        names: Mapping[fx.Node, str],
    ) -> None:
        self._flow, self.piece, self._shardings = flow, piece, shardings
        self._names = [names.get(x, "a value from an earlier stage") for x in piece.inputs]
        self._traces = SymbolicTraces[Callable[..., Sequence[Any]]]()

    def __call__(
        self,
        call: ModelCall,
        symbols: Sequence[Sequence[sympy.Symbol]],
        sizes: Sequence[int],
        inputs: Sequence[Any],
    ) -> Sequence[Any]:
        """Each of the `sizes` is the value of one list of `symbols`."""
        compiled = functools.partial(self._compiled, call, symbols, inputs)
        return self._traces.get(sizes, compiled)(sizes, inputs)

    def _compiled(
        self,
        call: ModelCall,
        symbols: Sequence[Sequence[sympy.Symbol]],
        inputs: Sequence[Any],
        mode: Any,
        sizes: list[Any],
    ) -> Callable[..., Sequence[Any]]:
        free = [k for k, n in enumerate(sizes) if isinstance(n, torch.SymInt)]
        values = {symbol: n for alike, n in zip(symbols, sizes) for symbol in alike}
        module = self.module(values, [symbols[k] for k in free])
        with mode:
            fakes = [fake_like(value_of(x), values) for x in self.piece.inputs]
        given = [*(sizes[k] for k in free), *call.model.stand_ins(call.called, inputs)]
        names = [*("a size" for _ in free), *self._names]
        with _torch.DisableTorchFunctionSubclass():
            ranks, cuda_graphs = call.ranks_per_sample(), call.model.cuda_graphs
            graph = ShardedGraph(
                module, given, names, ranks, (), is_whole=False, cuda_graphs=cuda_graphs
            )
        with _torch.compiling_without_dynamo(mode):
            function = compile_graph(module, [*given[: len(free)], *fakes], graph, capture.op_by_op)
        return lambda sizes, inputs: function(*(sizes[k] for k in free), *inputs)

    def module(self, values: Sizes, free: Sequence[Sequence[sympy.Symbol]]) -> fx.GraphModule:
        """Returns the piece as a graph that takes a size for each list of `free` symbols first."""
        flow, piece, graph = self._flow, self.piece, fx.Graph()
        variables = [graph.placeholder(f"size_{k}") for k in range(len(free))]
        copies: dict[fx.Node, Any] = {x: graph.placeholder(x.name) for x in piece.inputs}
        for x, copy in copies.items():
            copy.meta = {k: v for k, v in x.meta.items() if k in ("example_value", "tensor_dict")}

        @functools.cache
        def size(formula: Any) -> Any:
            if isinstance(formula, tuple):
                return tuple(map(size, formula))
            if not isinstance(value := evaluate(formula, values), torch.SymInt | torch.SymFloat):
                return value

            def compute(*sizes: Any) -> Any:
                return evaluate(
                    formula, {**values, **{s: n for x, n in zip(free, sizes) for s in x}}
                )

            made = graph.call_function(compute, tuple(variables))
            made.meta["example_value"] = value
            return made

        nodes = sorted([*piece.nodes, *flow.switches], key=flow.order.__getitem__)
        for x in (x for node in nodes for x in node.all_input_nodes if size_of(x) is not None):
            copies[x] = size(size_of(x))
        for x in piece.inputs:
            if x in self._shardings and (flow.writers(x) or not _is_contiguous(value_of(x))):
                meta, order = copies[x].meta, order_of(value_of(x))
                copies[x] = graph.call_function(_copy_in, (copies[x], order))
                copies[x].meta = meta.copy()
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        sent = []
        for x in piece.sent:
            op = Reshard(self._shardings[x])
            spec = markers.id_of(markers.AnnotationSpec(op, _SENT, for_gradient=op))
            sent.append(graph.call_function(markers.ANNOTATE, (copies[x], spec)))
            sent[-1].meta["example_value"] = value_of(x)
        graph.output((*sent, *map(copies.__getitem__, piece.results)))
        return _torch.as_if_from_dynamo(fx.GraphModule(flow.module, graph))


def _is_contiguous(x: Tensor) -> bool:
    return order_of(x) == tuple(range(x.ndim))


def _copy_in(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Returns a copy that may be written to, in the layout that the model's views expect."""
    inverse = sorted(range(x.ndim), key=order.__getitem__)
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse)


def fake_like(x: Tensor, values: Sizes) -> Tensor:
    made = torch.empty_permuted(
        evaluate(x.shape, values), order_of(x), dtype=x.dtype, device=x.device
    )
    return made.requires_grad_(x.requires_grad)
