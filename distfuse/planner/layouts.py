"""Layout assignment: decides which values can be stored, with what strides, and which must be.

It takes a rank's graph after the passes, and gives the segmenter that graph with some copies added,
and a `MemoryPlan`. Library calls, collectives and the caller need their tensors in memory. Each
gets a strided view of a buffer if its operand is one that it accepts. Otherwise it gets a copy,
which then fuses with whatever computes the operand.

A scatter into an argument (`in_place.py`) overwrites it at once. Whatever would read the old values
later is copied first, and nothing else.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.matmul_operands import (
    as_matrices,
    readable_order,
)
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
from distfuse.ir.ops.copies import PartialUpdate, Update, Updated, argument_of
from distfuse.ir.ops.indexing import Scatter
from distfuse.ir.ops.leaves import Constant, Input
from distfuse.ir.ops.library import Gemm, Library
from distfuse.ir.ops.peer import PeerExchange, Send
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.ops.views import Permute, Reshape, divides_indices
from distfuse.ir.shapes import Dims, Layout, with_entry
from distfuse.ir.simplify import is_empty
from distfuse.ir.tensor_type import TensorType
from distfuse.planner.axis_orders import Order, orders_of, orders_of_tables
from distfuse.planner.in_place import as_slice, in_place_scatters
from distfuse.planner.recompute import (
    MAX_DIVISIONS,
    Recomputation,
    broadcast_trigonometry,
    must_materialise,
)


@dataclass
class MemoryPlan:
    # The layout that each value has if the segmenter stores it. There is no entry for a number,
    # or for a value so cheap that each reader recomputes it.
    storage: dict[Value, Storage] = field(default_factory=dict)
    # The values that are needed outside kernels, each as a view of a buffer that must be stored.
    views: dict[Value, Strided] = field(default_factory=dict)
    # In a loop's body, the buffers that are written straight into a result, with its position.
    loop_outputs: dict[Value, int] = field(default_factory=dict)


def lay_out(
    graph: Graph,
    convention: CallingConvention = DEFAULT_CONVENTION,
    *,
    in_loop: bool = False,
    must_align: Callable[[Node], bool] = lambda _: False,
) -> tuple[Graph, MemoryPlan]:
    """Returns the graph with the copies that it needs, and its memory plan.

    If the graph is a loop's body (`in_loop`), its outputs go into contiguous buffers that already
    exist. The operands of a matmul for which `must_align` holds are made readable by our own
    kernels.
    """
    # The caller sees the strides of these.
    free = (x for k, x in enumerate(graph.outputs) if convention.output_layout(k) is None)
    assignment = _LayoutAssignment(graph, must_align, orders_of_tables(graph, free))
    for node in graph.nodes:
        assignment.add_node(node)
    outputs = tuple(
        assignment.loop_output(x) if in_loop else assignment.output(x, convention.output_layout(k))
        for k, x in enumerate(graph.outputs)
    )
    return Graph(graph.inputs, (*assignment.nodes, *assignment.updates), outputs), assignment.memory


def overwritten_by(value: Value) -> Value | None:
    """Returns the operand whose buffer this result is written into, if there is one."""
    node, k = value.node, value.node.results.index(value)
    return node.args[k] if isinstance(node.op, Opaque) and node.op.overwrites(k) else None


def _needed_twice(graph: Graph) -> set[Value]:
    """Returns the values that are needed in memory under several reshapes or permutations.

    Storing such a value itself lets one buffer serve them all.
    """

    def source(value: Value) -> Value:
        while isinstance(value.node.op, Reshape | Permute):
            (value,) = value.node.args
        return value

    operands = {x for node in graph.nodes if isinstance(node.op, Opaque) for x in node.args}
    needs = Counter(map(source, [*operands, *graph.outputs]))
    return {x for x, count in needs.items() if count > 1 and isinstance(x.node.op, Pointwise)}


class _LayoutAssignment:
    """Visits the nodes in order, and decides the layout of each as it copies it.

    This is not a rule for `ir.rewrite`, because the memory plan describes exactly these nodes: none
    may be simplified, merged or dropped afterwards.
    """

    def __init__(
        self, graph: Graph, must_align: Callable[[Node], bool], tables: Mapping[Value, Dims]
    ) -> None:
        self.memory, self._must_align, self._tables = MemoryPlan(), must_align, tables
        self.nodes: list[Node] = []
        self.updates: list[Node] = []  # These go last, after all reads of the old values.
        self._inputs = graph.inputs
        self._in_place = in_place_scatters(graph)
        self._updated = {  # the arguments that are written to, and later their `Updated` values
            graph.inputs[n.op.position] for n in graph.nodes if isinstance(n.op, Update)
        }
        self._users, self._outputs = graph.users(), set(graph.outputs)
        self._new = {value: value for value in graph.inputs}
        self._contents: dict[int, Value] = {}  # of the arguments that are scattered into
        self._orders: dict[Value, Order] = {}
        self._numbers: set[Value] = set()  # computed from no tensor
        self._recomputation = Recomputation(self.memory.storage)
        self._copies: dict[tuple[Value, Dims], Value] = {}
        self._padded: dict[tuple[Value, Dims], Value] = {}
        self._returned: set[Value] = set()
        self._stored = (
            _needed_twice(graph) | must_materialise(graph) | broadcast_trigonometry(graph)
        )
        for value in graph.inputs:
            op = value.node.op
            assert isinstance(op, Input)
            if op.layout is None:
                self._numbers.add(value)
            else:
                self.memory.storage[value] = Storage(op.layout, op.alignment)
                self._orders.update(orders_of(value.node, {}))

    def add_node(self, node: Node) -> None:
        if node in self._in_place:
            self._new[node.results[0]] = self._scatter_in_place(node)
            return
        if (
            isinstance(node.op, Update)
            and self._in_place.get(node.args[0].node) == node.op.position
        ):
            self._new[node.results[0]] = self._contents[node.op.position]
            return
        args = [self._new[arg] for arg in node.args]
        if self._is_needless_copy(node):
            self._new[node.results[0]] = args[0]
            return
        if isinstance(node.op, Opaque):
            args = [self._operand(node, k) for k in range(len(args))]
        types = [value.type for value in node.results]
        if self._must_align(node):
            laid_out = Node(node.op, args, node.origin, types)
            args[:2] = (self._aligned(laid_out, k) for k in range(2))
        if args and self._needs_cut_point(node, args[0]):
            args = [*self._add(Copy(), args, node.origin, [args[0].type]).results]
        stored, order = node.results[0] in self._stored, self._tables.get(node.results[0])
        added = self._add(node.op, args, node.origin, types, stored=stored, order=order)
        self._new.update(zip(node.results, added.results))

    def _is_needless_copy(self, node: Node) -> bool:
        """Whether it copies a call's result into the order that it has, for matmuls to read."""
        if type(op := node.op) is not Copy or op.order is None:
            return False
        if not isinstance(node.args[0].node.op, Library):
            return False
        strided = self._strided(x := self._new[node.args[0]])
        is_in_order = strided is not None and _is_all_of_a_buffer(x, strided, op.order)
        return is_in_order and self._is_only_multiplied(node.results[0])

    def _is_only_multiplied(self, value: Value) -> bool:
        return value not in self._outputs and all(
            isinstance(x.op, Gemm)
            or (isinstance(x.op, Reshape | Permute) and self._is_only_multiplied(x.results[0]))
            for x in self._users[value]
        )

    def _scatter_in_place(self, node: Node) -> Value:
        """Adds the scatter as a `PartialUpdate`, and returns the argument's new contents."""
        op, position, (base, *indices, values) = node.op, self._in_place[node], node.args
        assert isinstance(op, Scatter)
        old = self._contents.setdefault(position, self._inputs[position])
        if is_empty(base) or is_empty(values):
            return old
        self._keep_old_values(node)
        storage = self.memory.storage[old]
        strides, offset, shape = [*storage.layout.strides], storage.layout.offset, [*values.shape]
        indexed: dict[int, Value] = {}
        for dim, index in zip(op.dims, indices):
            if window := as_slice(index, dim, base.shape[dim]):
                offset += window[0] * strides[dim]
                strides[dim] *= window[1]
            else:
                indexed[dim], shape[dim] = self._new[index], base.shape[dim]
        update = PartialUpdate(
            position=position, shape=tuple(shape), dims=tuple(indexed), adds=op.adds
        )
        write = Node(update, [self._new[values], *indexed.values()], node.origin, [values.type])
        after = Node(Updated(position), write.results, node.origin, [base.type])
        self.nodes += [write, after]
        (part,), (new,) = write.results, after.results
        self.memory.storage[part] = Storage(Layout(tuple(strides), offset), storage.alignment)
        self.memory.storage[new], self._orders[new] = storage, self._orders[old]
        self.memory.views.update(
            (x, Strided(x, self.memory.storage[x].layout)) for x in (part, new)
        )
        self._updated.add(new)
        self._contents[position] = new
        return new

    def _keep_old_values(self, scatter: Node) -> None:
        """Copies what is still to be read, and would be recomputed from the scatter's base.

        That includes the scatter's own operands. The segmenter fuses their copies with the write
        only if each thread reads just the element that it writes.
        """
        base, *operands = scatter.args
        stack, seen = [base], {base}
        while stack:
            value = stack.pop()
            readers = [x for x in self._users[value] if x is not scatter]
            done = [x.results[0] for x in readers if x.results[0] in self._new]
            recomputed = [x for x in done if self._new[x] not in self.memory.storage]
            stack += (x for x in dict.fromkeys(recomputed) if x not in seen)
            seen.update(recomputed)
            if len(done) < len(readers) or value in self._outputs or value in operands:
                copy = self._add(Copy(), [self._new[value]], scatter.origin, [value.type])
                self._new[value] = copy.results[0]

    def _needs_cut_point(self, node: Node, operand: Value) -> bool:
        """Whether to insert a copy of the operand, at which the segmenter can cut if it has to.

        That is so if an update's value is recomputed from an updated input, or if a chain of
        reshapes grows too long. Where the segmenter does not cut, the copy costs nothing.
        """
        cost = self._recomputation.cost_of(operand)
        if isinstance(node.op, Update):
            return not self._updated.isdisjoint(cost.sources)
        return cost.divisions >= MAX_DIVISIONS and divides_indices(node)

    def output(self, original: Value, output_layout: OutputLayout) -> Value:
        value = self._new[original]
        if isinstance(original.node.op, Update) and value in self._updated:
            self.memory.views[value] = Strided(value, self.memory.storage[value].layout)
            return value
        strided = self._strided(value)
        order = value.node.op.order if isinstance(value.node.op, Copy) else None
        if isinstance(output_layout, Residual):
            if not strided and (copy := self._copies.get((value, tuple(range(value.ndim))))):
                return copy
        elif strided and strided.base in self._returned:
            strided = None
        if isinstance(output_layout, tuple):
            # An output may also be empty because it lives on another mesh, with a different ndim.
            order = tuple(range(value.ndim)) if is_empty(value) else output_layout
            strided = strided if strided and _is_all_of_a_buffer(value, strided, order) else None
        if strided is None or strided.base in self._updated:
            return self._copy(value, order, value.node.origin)
        if argument_of(strided.base) is None:
            self._returned.add(strided.base)
        self.memory.views[value] = strided
        return value

    def loop_output(self, original: Value) -> Value:
        value, views = self._new[original], self.memory.views
        strided = self._strided(value)
        buffer = strided and strided.base
        while buffer and (operand := overwritten_by(buffer)):
            buffer = views[operand].base
        if (
            strided
            and buffer
            and strided.layout == Layout.dense(value.shape)
            and buffer.type.nbytes == value.type.nbytes
            and buffer not in self.memory.loop_outputs
            and (isinstance(op := buffer.node.op, Gemm) or not isinstance(op, Input | Library))
        ):
            views[value] = strided
        else:
            value = buffer = self._copy(value, tuple(range(value.ndim)), value.node.origin)
        self.memory.loop_outputs[buffer] = len(self.memory.loop_outputs)
        return value

    def _operand(self, node: Node, k: int) -> Value:
        """Returns operand `k` of an opaque node, copied unless the op can use it in place."""
        op, value = node.op, self._new[node.args[k]]
        assert isinstance(op, Opaque)
        order, strided = op.operand_order(k, value.ndim), self._strided(value)
        usable = (
            strided is not None
            and self.memory.storage[strided.base].alignment == MAX_ACCESS_BYTES
            and op.accepts(k, value.shape, strided.layout)
        )
        overwrites = op.overwrites(k)
        if strided and usable and (not overwrites or self._may_overwrite(node.args[k], strided)):
            self.memory.views[value] = strided
            return value
        if overwrites or (value, order) not in self._copies:
            copy = self._copy(value, order, node.origin)
            return copy if overwrites else self._copies.setdefault((value, order), copy)
        return self._copies[value, order]

    def _aligned(self, matmul: Node, k: int) -> Value:
        """Returns the operand, or if need be a copy of it whose rows are 16-byte aligned."""
        value = matmul.args[k]
        if as_matrices(self.memory.storage, matmul, k):
            return value
        order, vector = readable_order(matmul, k), MAX_ACCESS_BYTES // value.dtype.itemsize
        if (value, order) in self._padded:
            return self._padded[value, order]
        copy = self._padded[value, order] = self._copy(value, None, matmul.origin)
        width = ceildiv(value.shape[order[-1]], vector) * vector
        padded = Layout.dense(with_entry(value.shape, order[-1], width), order)
        self.memory.storage[copy], self.memory.views[copy] = Storage(padded), Strided(copy, padded)
        return copy

    def _may_overwrite(self, original: Value, strided: Strided) -> bool:
        """Whether the buffer is not an argument's, and nothing but this operand reads it."""
        while len(self._users[original]) == 1 and original not in self._outputs:
            if self._new[original] is strided.base:
                return strided.layout.offset == 0 and argument_of(strided.base) is None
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
        order: Order = None,
    ) -> Node:
        node = Node(op, args, origin, types)
        (self.updates if isinstance(op, Update) and not op.in_order else self.nodes).append(node)
        self._orders.update({node.results[0]: order} if order else orders_of(node, self._orders))
        for value in node.results:
            on_numbers = isinstance(op, Pointwise) and self._numbers.issuperset(args)
            if isinstance(op, Update):
                storage = self.memory.storage[self._inputs[op.position]]
                self.memory.storage[value] = storage
                self.memory.views[value] = Strided(value, storage.layout)
            elif isinstance(op, Send | PeerExchange):
                send = args[node.results.index(value)].node.op if isinstance(op, Opaque) else op
                assert isinstance(send, Send)
                storage = Storage(Layout.dense(value.shape), symmetric=send.offset)
                self.memory.storage[value] = storage
            elif isinstance(op, Constant) or (on_numbers and not isinstance(op, Copy)):
                self._numbers.add(value)
            elif stored or not self._recomputation.try_recompute(node):
                layout = Layout.dense(value.shape, self._orders[value] or None)
                self.memory.storage[value] = Storage(layout)
        return node

    def _strided(self, value: Value) -> Strided | None:
        return strided_in(self.memory.storage, value)


def _is_all_of_a_buffer(value: Value, strided: Strided, order: Dims) -> bool:
    return (
        not isinstance(strided.base.node.op, Input | Updated)
        and strided.base.type.nbytes == value.type.nbytes
        and strided.layout.is_dense(value.shape, order)
    )
