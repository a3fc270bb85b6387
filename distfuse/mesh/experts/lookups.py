"""Makes a lookup with sharded indices into a sharded table move rows, and not the table.

Each rank's part of the table acts as an expert. The indices are dispatched to the ranks that hold
their rows, and the rows are combined. The gradient, which adds rows into a table, dispatches both.

`partition.py` shows this pass a first SPMD program, which tells what is sharded, and builds another
if the graph has changed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from distfuse.ir import compose
from distfuse.ir.calling_convention import CallingConvention
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import ceildiv
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import at_most, divides, less, specialise
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.ops.experts import AddRows, Combine, Dispatch, Route, Routing, TakeRows
from distfuse.ir.ops.indexing import Gather, Scatter
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Cast
from distfuse.ir.ops.views import Broadcast, Reshape
from distfuse.ir.placement import Shard
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.simplify import constant_in
from distfuse.mesh.shards import in_blocks, shards_on
from distfuse.mesh.spmd import ComputeStep, ShardedValue, SpmdProgram

_PADDED_BYTES = 1 << 20  # Up to here, sending padding costs less than a wait of the host.


def route_lookups(graph: Graph, program: SpmdProgram, convention: CallingConvention) -> Graph:
    """Returns the graph itself if it has no such lookup."""
    if not (nodes := [*filter(_indexes_rows, graph.nodes)]):
        return graph
    computed = (step for step in program.steps if isinstance(step, ComputeStep))
    own = {**program.inputs, **{x.value: x for step in computed for x in step.writes}}
    users, by_fsdp = graph.users(), _axes_of_fsdp(graph, own, convention)
    is_captured = convention.cuda_graphs or convention.in_callers_graph
    chosen: dict[Node, Routing] = {}
    for node in nodes:
        is_sum = isinstance(node.op, Scatter)
        table = own.get(_destination(node, users) if is_sum else node.args[0])
        index = own.get(node.args[1].node.args[0])
        routing = table and index and _routing(table, index, is_padded=is_captured)
        # FSDP sums an embedding's gradient as it does the others, with no wait of the host.
        if routing and not (is_sum and by_fsdp.intersection(routing.expert_axes)):
            chosen[node] = routing

    def rule(b: Rewriter, node: Node) -> Sequence[Value] | None:
        return [_routed(b, node, chosen[node])] if node in chosen else None

    return rewrite(graph, rule) if chosen else graph


def _indexes_rows(node: Node) -> bool:
    """Whether the node reads or adds to whole rows of a table, by a vector of indices."""
    if node.op not in (Gather(0), Scatter((0,), adds=True)):
        return False
    table, index = node.args[:2]
    spread = index.node.op
    is_vector = isinstance(spread, Broadcast) and spread.dims == (0,)
    return is_vector and table.shape[1:] == index.shape[1:]


def _destination(scatter: Node, users: Mapping[Value, list[Node]]) -> Value:
    """The value that tells how a scatter's table is sharded. A gradient's comes after it."""
    if constant_in(scatter.args[0]) is None:
        return scatter.args[0]
    (x,) = scatter.results
    while len(users[x]) == 1 and isinstance(users[x][0].op, Cast | Reshard):
        (x,) = users[x][0].results
        if isinstance(x.node.op, Reshard):
            break
    return x


def _axes_of_fsdp(
    graph: Graph, own: Mapping[Value, ShardedValue], convention: CallingConvention
) -> set[int]:
    """The mesh axes along which the graph asks for a weight to be gathered."""
    axes: set[int] = set()
    for node in (node for node in graph.nodes if isinstance(node.op, Reshard)):
        (x,) = node.args
        x = x.node.args[0] if isinstance(x.node.op, Cast) else x
        if isinstance(op := x.node.op, Input) and op.position in convention.weights and x in own:
            pairs = enumerate(zip(own[x].placements, own[node.results[0]].placements))
            axes.update(axis for axis, (stored, used) in pairs if stored != used)
    return axes


def _routing(table: ShardedValue, index: ShardedValue, *, is_padded: bool) -> Routing | None:
    """How to route the lookup, if one mesh axis shards both and the rows are fewer."""
    mesh, (length, *rest), (count,) = table.mesh, table.value.shape, index.value.shape
    if index.mesh != mesh:
        return None
    axes, senders = ([a for a, _ in shards_on(mesh, x.placements, 0)] for x in (table, index))
    if not {*axes} & {*senders} or not in_blocks(mesh, table.placements, 0):
        return None
    ranks = math.prod(mesh.shape[axis] for axis in axes)
    if not (less(1, count) and less(0, table.value.type.nbytes)):
        return None
    if axes[1:] and not divides(ranks, length):
        return None
    row_bytes = table.value.type._replace(shape=tuple(rest)).nbytes
    rows = count // math.prod(mesh.shape[axis] for axis in senders if axis not in axes)
    is_padded = is_padded or at_most(rows * row_bytes, _PADDED_BYTES)
    if not at_most(rows, length if is_padded else ranks * length):
        return None
    widest = max(specialise(row_bytes), DType.i64.itemsize)
    features = (a for a, p in enumerate(table.placements) if isinstance(p, Shard) and p.dim)
    return Routing(mesh, ranks, 1, (*axes,), (*features,), widest, is_padded)


def _routed(b: Rewriter, node: Node, routing: Routing) -> Value:
    table = b.new[node.args[0]]
    index = compose.cast(b, b.new[node.args[1].node.args[0]], DType.i64)
    keys = compose.apply(b, fn.DIV, index, ceildiv(table.shape[0], routing.experts))
    order, inverse, bounds = b.add_all(Route(routing), b.add(Reshape((*keys.shape, 1)), keys))

    def dispatched(x: Value) -> Value:
        return b.add(Dispatch(routing, by_row=False), x, order, bounds)

    # Rows that only fill up a buffer are zeros, and so get the index -1.
    index = compose.apply(b, fn.SUB, dispatched(compose.apply(b, fn.ADD, index, 1)), 1)
    if isinstance(node.op, Gather):
        rows = b.add(TakeRows(routing), table, index, order, bounds)
        return b.add(Reshape(node.results[0].shape), b.add(Combine(routing), rows, inverse, bounds))
    values = b.new[node.args[2]]
    is_widened = type(values.node.op) is Cast and values.node.args[0].dtype.itemsize < 4
    rows = dispatched(values.node.args[0] if is_widened else values)
    rows = compose.cast(b, rows, values.dtype)
    sums = b.add(AddRows(routing, table.shape[0]), rows, index, order, bounds)
    return sums if constant_in(table) == 0 else b.add(fn.ADD, table, sums)
