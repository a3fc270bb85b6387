"""Decides how each value would lie in memory, and which values must be there.

Library calls, collectives and the caller need whole tensors. Each gets a strided view of a buffer
where its operand is one, and otherwise a copy, which then fuses with whatever computes it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.matmul_operands import VECTOR, as_matrices, suits_tensor_cores
from distfuse.codegen.segment import Storage, Strided, strided_in
from distfuse.ir.calling_convention import (
    DEFAULT_CONVENTION,
    CallingConvention,
    OutputLayout,
    Residual,
)
from distfuse.ir.expr import ceildiv
from distfuse.ir.graph import Graph, Node, Origin, Value
from distfuse.ir.op import Op, Opaque, Pointwise
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.leaves import Constant, Input
from distfuse.ir.ops.library import Gemm, Library
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.views import Permute, Reshape, divides_indices
from distfuse.ir.shapes import Dims, Layout
from distfuse.ir.simplify import is_empty
from distfuse.ir.tensor_type import TensorType
from distfuse.planner.axis_orders import Order, orders_of
from distfuse.planner.recompute import MAX_DIVISIONS, Recipes, must_materialise


@dataclass
class MemoryPlan:
    # Numbers have no entry, and nor have values so cheap that each reader computes them again.
    storage: dict[Value, Storage] = field(default_factory=dict)
    views: dict[Value, Strided] = field(default_factory=dict)  # needed outside of kernels
    # In a loop's body, each buffer that is all of an output, with that output's position.
    loop_outputs: dict[Value, int] = field(default_factory=dict)


def lay_out(
    graph: Graph,
    convention: CallingConvention = DEFAULT_CONVENTION,
    *,
    in_loop: bool = False,
    align_matmuls: bool = False,
) -> tuple[Graph, MemoryPlan]:
    """The graph with the copies that it needs. Slots are contiguous buffers that exist already.

    If it `align_matmuls`, our own kernels can read the operands of every 16-bit matrix product.
    """
    rewrite = _Rewrite(graph, align_matmuls)
    for node in graph.nodes:
        rewrite.add_node(node)
    outputs = tuple(
        rewrite.slot(x) if in_loop else rewrite.output(x, convention.output_layout(k))
        for k, x in enumerate(graph.outputs)
    )
    return Graph(graph.inputs, (*rewrite.nodes, *rewrite.updates), outputs), rewrite.memory


def overwritten_by(value: Value) -> Value | None:
    """The operand whose buffer this result takes over."""
    node, k = value.node, value.node.results.index(value)
    return node.args[k] if isinstance(node.op, Opaque) and node.op.overwrites(k) else None


def _needed_twice(graph: Graph) -> set[Value]:
    """Values of which several rearrangements must be whole. One buffer can serve them all."""

    def source(value: Value) -> Value:
        while isinstance(value.node.op, Reshape | Permute):
            (value,) = value.node.args
        return value

    operands = {x for node in graph.nodes if isinstance(node.op, Opaque) for x in node.args}
    needs = Counter(map(source, [*operands, *graph.outputs]))
    return {x for x, count in needs.items() if count > 1 and isinstance(x.node.op, Pointwise)}


class _Rewrite:
    def __init__(self, graph: Graph, align_matmuls: bool) -> None:
        self.memory, self._aligns = MemoryPlan(), align_matmuls
        self.nodes: list[Node] = []
        self.updates: list[Node] = []  # these go last, after all reads of the old values
        self._inputs = graph.inputs
        self._updated = {
            graph.inputs[n.op.position] for n in graph.nodes if isinstance(n.op, Update)
        }
        self._users, self._outputs = graph.users(), set(graph.outputs)
        self._new = {value: value for value in graph.inputs}
        self._orders: dict[Value, Order] = {}
        self._numbers: set[Value] = set()  # computed from no tensor
        self._recipes = Recipes(self.memory.storage)
        self._copies: dict[tuple[Value, Dims], Value] = {}
        self._padded: dict[Value, Value] = {}
        self._returned: set[Value] = set()
        self._stored = _needed_twice(graph) | must_materialise(graph)
        for value in graph.inputs:
            op = value.node.op
            assert isinstance(op, Input)
            if op.layout is None:
                self._numbers.add(value)
            else:
                self.memory.storage[value] = Storage(op.layout, op.alignment)
                self._orders.update(orders_of(value.node, {}))

    def add_node(self, node: Node) -> None:
        args = [self._new[arg] for arg in node.args]
        if isinstance(node.op, Opaque):
            args = [self._operand(node, k) for k in range(len(args))]
        types = [value.type for value in node.results]
        if self._aligns and suits_tensor_cores(node):
            laid_out = Node(node.op, args, node.origin, types)
            args[:2] = (self._aligned(laid_out, k) for k in range(2))
        if args and self._needs_staging(node, args[0]):
            args = [*self._add(Copy(), args, node.origin, [args[0].type]).results]
        added = self._add(node.op, args, node.origin, types, stored=node.results[0] in self._stored)
        self._new.update(zip(node.results, added.results))

    def _needs_staging(self, node: Node, operand: Value) -> bool:
        """A copy in between is a place to cut. It costs nothing if the segmenter need not."""
        recipe = self._recipes.of(operand)
        if isinstance(node.op, Update):
            return not self._updated.isdisjoint(recipe.sources)
        return recipe.divisions >= MAX_DIVISIONS and divides_indices(node)

    def output(self, original: Value, output_layout: OutputLayout) -> Value:
        value = self._new[original]
        strided = self._strided(value)
        order = value.node.op.order if isinstance(value.node.op, Copy) else None
        if isinstance(output_layout, Residual):
            if not strided and (copy := self._copies.get((value, tuple(range(value.ndim))))):
                return copy
        elif strided and strided.base in self._returned:
            strided = None
        if isinstance(output_layout, tuple):
            order = (
                tuple(range(value.ndim)) if is_empty(value) else output_layout
            )  # or is elsewhere
            strided = strided if strided and _is_all_of_a_buffer(value, strided, order) else None
        if strided is None or strided.base in self._updated:
            return self._copy(value, order, value.node.origin)
        if not isinstance(strided.base.node.op, Input | Update):
            self._returned.add(strided.base)
        self.memory.views[value] = strided
        return value

    def slot(self, original: Value) -> Value:
        value, whole = self._new[original], self.memory.views
        strided = self._strided(value)
        buffer = strided and strided.base
        while buffer and (operand := overwritten_by(buffer)):
            buffer = whole[operand].base
        if (
            strided
            and buffer
            and strided.layout == Layout.dense(value.shape)
            and buffer.type.nbytes == value.type.nbytes
            and buffer not in self.memory.loop_outputs
            and (isinstance(op := buffer.node.op, Gemm) or not isinstance(op, Input | Library))
        ):
            whole[value] = strided
        else:
            value = buffer = self._copy(value, tuple(range(value.ndim)), value.node.origin)
        self.memory.loop_outputs[buffer] = len(self.memory.loop_outputs)
        return value

    def _operand(self, node: Node, k: int) -> Value:
        op, value = node.op, self._new[node.args[k]]
        assert isinstance(op, Opaque)
        order, strided = op.operand_order(k, value.ndim), self._strided(value)
        usable = (
            strided is not None
            and self.memory.storage[strided.base].alignment == MAX_ACCESS_BYTES
            and op.accepts(k, value.shape, strided.layout)
        )
        overwrites = op.overwrites(k)
        if strided and usable and (not overwrites or self._is_spare(node.args[k], strided)):
            self.memory.views[value] = strided
            return value
        if overwrites or (value, order) not in self._copies:
            copy = self._copy(value, order, node.origin)
            return copy if overwrites else self._copies.setdefault((value, order), copy)
        return self._copies[value, order]

    def _aligned(self, product: Node, k: int) -> Value:
        """The operand, or else a copy of it whose rows start on whole vectors."""
        value = product.args[k]
        if as_matrices(self.memory.storage, product, k):
            return value
        if value in self._padded:
            return self._padded[value]
        copy = self._padded[value] = self._copy(value, None, product.origin)
        padded = Layout.dense((*value.shape[:-1], ceildiv(value.shape[-1], VECTOR) * VECTOR))
        self.memory.storage[copy], self.memory.views[copy] = Storage(padded), Strided(copy, padded)
        return copy

    def _is_spare(self, original: Value, strided: Strided) -> bool:
        """Whether the buffer is ours, and only one operand ever reads it."""
        while len(self._users[original]) == 1 and original not in self._outputs:
            if self._new[original] is strided.base:
                return strided.layout.offset == 0 and not isinstance(original.node.op, Input)
            (original,) = original.node.args
        return False

    def _copy(self, value: Value, order: Dims | None, origin: Origin) -> Value:
        (copy,) = self._add(Copy(order), [value], origin, [value.type]).results
        self.memory.views[copy] = Strided(copy, self.memory.storage[copy].layout)
        return copy

    def _add(
        self,
        op: Op,
        args: Sequence[Value],
        origin: Origin,
        types: Sequence[TensorType],
        *,
        stored: bool = False,
    ) -> Node:
        node = Node(op, args, origin, types)
        (self.updates if isinstance(op, Update) and not op.in_order else self.nodes).append(node)
        self._orders.update(orders_of(node, self._orders))
        for value in node.results:
            on_numbers = isinstance(op, Pointwise) and self._numbers.issuperset(args)
            if isinstance(op, Update):
                storage = self.memory.storage[value] = self.memory.storage[
                    self._inputs[op.position]
                ]
                self.memory.views[value] = Strided(value, storage.layout)
            elif isinstance(op, Constant) or (on_numbers and not isinstance(op, Copy)):
                self._numbers.add(value)
            elif stored or not self._recipes.adopt(node):
                self.memory.storage[value] = Storage(Layout.dense(value.shape, self._orders[value]))
        return node

    def _strided(self, value: Value) -> Strided | None:
        return strided_in(self.memory.storage, value)


def _is_all_of_a_buffer(value: Value, strided: Strided, order: Dims) -> bool:
    return (
        not isinstance(strided.base.node.op, Input)
        and strided.base.type.nbytes == value.type.nbytes
        and strided.layout.is_dense(value.shape, order)
    )
