"""Replays an IR graph as PyTorch calls, so that AOTAutograd can derive its gradients.

frontend/gradient_traces.py hands a `Replay`'s module to the backend. Most ops run their reference
implementation, with a `SymInt` for each of the graph's symbolic sizes. Annotations and random
numbers become the custom operators of markers.py, so that they survive the round trip to the IR.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.traceback import annotate

from distfuse.ir.expr import Atom, Expr, Int, Symbol, terms
from distfuse.ir.graph import Graph, Node, Origin, Value
from distfuse.ir.guards import Guards
from distfuse.ir.op import Op, Opaque
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import Annotation, InChunks
from distfuse.ir.ops.attention.op import Attention, AttentionPass
from distfuse.ir.ops.attention.seeded import SeededPass
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.grouped_matmul import GroupedMatmul
from distfuse.ir.ops.leaves import OFFSET, SEED, Constant, Input, Iota
from distfuse.ir.ops.random import Normal, Random
from distfuse.ir.shapes import Layout, inverse
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.attention import operators
from distfuse.pytorch.fx.experts.grouped_matmul import GROUPED_MM
from distfuse.pytorch.fx.fx_meta import aten, outputs_of
from distfuse.pytorch.fx.sizes import SymbolicSizes

_ORIGIN = "distfuse_origin"
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def _with_number_bound(clamp: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Gives a clamp by a tensor the gradient of a clamp by a number.

    The IR holds its bounds, which are numbers, in tensors. From PyTorch 2.14, an element at a bound
    gets no gradient if the bound is a number, but half of it if the bound is a tensor.
    """
    if fn.CLAMP_TIES_GET_GRADIENT:
        return clamp
    return lambda x, bound: torch.where(x == bound, x.detach(), clamp(x, bound))


# These ops' references handle special cases in ways that would give autograd the wrong gradient.
_DIFFERENTIABLE: dict[Op, Callable[..., Tensor]] = {
    fn.MAXIMUM: torch.maximum,
    fn.MINIMUM: torch.minimum,
    fn.RELU: lambda x, zero: torch.relu(x),
    fn.CLAMP_MIN: _with_number_bound(torch.clamp_min),
    fn.CLAMP_MAX: _with_number_bound(torch.clamp_max),
}


def _scaled_product(
    cuts: str, left: Tensor, right: Tensor, offsets: Tensor, of_rows: Tensor, of_columns: Tensor
) -> Any:
    if cuts == "k":
        product = GROUPED_MM(left.float(), right.float(), offsets)
        return product * of_rows[:, :, None] * of_columns[:, None]
    return GROUPED_MM(left.float() * of_rows[:, None], right.float() * of_columns[:, None], offsets)


class Replay:
    """An IR graph as a function of its fake `inputs`: the sizes of `guards`, then the arguments.

    `draws` is the graph's number of random ops.
    """

    def __init__(
        self, graph: Graph, guards: Guards, inputs: Sequence[Any], draws: int, device: torch.device
    ) -> None:
        self._graph, self._guards, self._draws, self._device = graph, guards, draws, device
        self.inputs, self.symbols = inputs, guards.sizes
        self.updated = {node.op.position for node in graph.nodes if isinstance(node.op, Update)}
        self.differentiable: list[int] = []  # the outputs that have gradients, once it has run
        self._sizes: dict[Symbol, Any] = {}

    def module(self) -> fx.GraphModule:
        def replay(*inputs: Any) -> list[Tensor]:
            return self._run(inputs)

        graph = fx.Graph()
        inputs = tuple(graph.placeholder(f"input_{k}") for k in range(len(self.inputs)))
        results = graph.call_function(replay, inputs)
        positions = range(len(self._graph.outputs))
        graph.output(tuple(graph.call_function(operator.getitem, (results, k)) for k in positions))
        return fx.GraphModule(torch.nn.Module(), graph)

    def tidy(self, traced: fx.Graph) -> None:
        """Gives the traced nodes their origins, and takes the copies of the outputs away again."""
        for node in traced.nodes:
            if origin := node.meta.get("custom", {}).get(_ORIGIN):
                is_late = node.meta.get("partitioner_tag") == "is_backward"
                call = f"the backward pass of {origin.call}" if is_late else origin.call
                node.meta["origin"] = Origin(call, origin.location)
        outputs = outputs_of(traced)
        for copy in outputs[: len(self._graph.outputs)]:
            assert copy.target is aten.clone.default
            if copy.args[0].op != "placeholder":
                copy.replace_all_uses_with(copy.args[0])
                traced.erase_node(copy)

    def _run(self, inputs: Sequence[Any]) -> list[Tensor]:
        self._sizes = dict(zip(self.symbols, inputs))
        self._impose_guards()
        given = dict(enumerate(inputs[len(self.symbols) :]))
        if self._draws:
            given[SEED], given[OFFSET] = markers.GENERATOR(self._draws, device=self._device)
        tensors: dict[Value, Tensor] = {}
        for value in self._graph.inputs:
            op = value.node.op
            assert isinstance(op, Input)
            x = given[op.position]
            tensors[value] = x.clone() if op.position in self.updated else x
        for node in self._graph.nodes:
            with annotate({_ORIGIN: node.origin}):
                results = self._results(node, tensors)
            tensors.update(zip(node.results, [results] if isinstance(results, Tensor) else results))
            if isinstance(node.op, Update):
                given[node.op.position].copy_(results.detach())
        # AOTAutograd would treat an output apart if it were a view, an input or another output.
        outputs = [tensors[value].clone() for value in self._graph.outputs]
        self.differentiable = [k for k, x in enumerate(outputs) if x.requires_grad]
        return outputs

    def _impose_guards(self) -> None:
        """Asks PyTorch about each of the IR's conditions, which makes it one of its own guards."""
        for condition in self._guards.conditions:
            x = self._evaluate(condition.expr)
            holds = bool(x == 0 if condition.equality else x >= 0)
            assert holds == condition.wanted

    def _evaluate(self, x: Int) -> Any:
        """Returns the expression as a `SymInt`, or as a number if it is constant."""

        def atom(x: Atom) -> Any:
            if isinstance(x, Symbol):
                return self._sizes[x]
            return _BINARY[x.kind](self._evaluate(x.left), self._evaluate(x.right))

        return sum(math.prod(map(atom, monomial), start=c) for monomial, c in terms(x).items())

    def _results(self, node: Node, tensors: dict[Value, Tensor]) -> Any:
        op, args, result = node.op, [tensors[arg] for arg in node.args], node.results[0]
        match op:
            case Constant(value):
                number = self._evaluate(value) if isinstance(value, Expr) else value
                return torch.full((), number, dtype=result.dtype.torch, device=self._device)
            case Iota(length):
                return torch.arange(self._evaluate(length), device=self._device)
            case Random():
                seed, offset = (tensors[x if not x.ndim else x.node.args[0]] for x in node.args[2:])
                shape = [*map(self._evaluate, result.shape)]
                return markers.DRAW(seed, offset, 0, isinstance(op, Normal), shape, op.of.torch)
            case Annotation():
                for_gradient = op if isinstance(op, InChunks) else None
                return markers.annotated(
                    args[0], markers.AnnotationSpec(op, node.origin, for_gradient)
                )
            case fn.Function() if op in _DIFFERENTIABLE and args[0].is_floating_point():
                return replace(op, torch_form=_DIFFERENTIABLE[op]).reference(self._evaluate, *args)
            case AttentionPass():  # `fd.ops` has no mask but the causal one.
                q, k, v = args[:3]
                shared = operators.Arguments(q, k, v, causal=op.mask is not None, scale=op.scale)
                if isinstance(op, Attention):
                    return operators.FORWARD(*shared)
                return operators.BACKWARD(*shared, *args[-3:])
            case GroupedMatmul(cuts):  # PyTorch differentiates no float8 matmul, so ours is wide.
                left, right, offsets, *scales = args
                if not scales:
                    return GROUPED_MM(left, right, offsets)
                return _scaled_product(cuts, left, right, offsets, *scales).to(op.to.torch)
            case SeededPass():
                args = [self._accepted(op, k, x) for k, x in enumerate(args)]
        return op.reference(self._evaluate, *args)

    def _accepted(self, op: Opaque, operand: int, x: Tensor) -> Tensor:
        """Returns `x` in a layout that attention's kernels take. Some misread others silently."""
        in_ir = SymbolicSizes()
        for symbol, size in self._sizes.items():
            in_ir.bind(size, symbol.expr)
        layout = Layout(tuple(map(in_ir, x.stride())), in_ir(x.storage_offset()))
        is_accepted = op.accepts(operand, tuple(map(in_ir, x.shape)), layout)
        self._impose_guards()  # Converting an expression that the IR lacks adds some.
        if is_accepted:
            return x
        order = op.operand_order(operand, x.ndim)
        return x.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order))
