"""Moves a gather of rows into the loads of the grouped matmuls that read it.

In a mixture of experts, each token is repeated for each of its experts. Read through their indices,
the repeated rows are never stored. `GroupedMatmul(Gather(tokens, index), ...)` becomes
`GatheringMatmul(tokens, ..., index)`, and likewise in the weights' gradient, where the rows are K.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir import compose
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import at_most, divides, roughly_at_most
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.grouped_matmul import GatheringMatmul, GroupedMatmul
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.views import Broadcast, Permute
from distfuse.ir.rewrite import Rewriter, rewrite

_MAX_ROWS = 2**31 - 1
# On an H200, gathering slows a matmul by about a tenth. That costs as much as storing the rows
# first if each of their elements is multiplied by this many others.
_MAX_PRODUCTS = 3072


def gather_in_loads(graph: Graph, is_generated: Callable[[Node], bool]) -> Graph:
    """Leaves a gather that anything else reads, since its rows are then in memory anyway."""
    matmuls = [x for x in graph.nodes if type(x.op) is GroupedMatmul and is_generated(x)]
    users, outputs = graph.users() if matmuls else {}, {*graph.outputs}
    found = {x: k for x in matmuls for k in range(2) if _gather_under(x, k)}
    products = defaultdict[Node | None, Int](int)
    for node, k in found.items():
        products[_gather_under(node, k)] += node.results[0].shape[-1 - k]

    def only_feeds_matmuls(value: Value) -> bool:
        return value not in outputs and all(
            only_feeds_matmuls(x.results[0])
            if isinstance(x.op, Permute)
            else x in found and x.args.count(value) == 1 and x.args[found[x]] is value
            for x in users[value]
        )

    def rule(b: Rewriter, node: Node) -> Sequence[Value] | None:
        gather = _gather_under(node, found[node]) if node in found else None
        if gather is None or not only_feeds_matmuls(gather.results[0]):
            return None
        pays = roughly_at_most(products[gather], _MAX_PRODUCTS)
        return [_gathering(b, node, found[node], gather)] if pays else None

    return rewrite(graph, rule) if found else graph


def _gather_under(matmul: Node, operand: int) -> Node | None:
    """Returns the gather of whole rows that gives the operand its cut axis, if there is one."""
    assert isinstance(matmul.op, GroupedMatmul)
    node = matmul.args[operand].node
    if matmul.op.cuts == "m" and operand == 1:
        return None
    if matmul.op.cuts == "k" and matmul.args[operand].dtype.itemsize == 1:  # K must be contiguous.
        return None
    if matmul.op.cuts == "k" and operand == 0:
        if node.op != Permute((1, 0)):
            return None
        node = node.args[0].node
    match node:
        case Node(op=Gather(0), args=(table, Value(node=Node(op=Broadcast(dims=(0,)))))):
            has_vectors = divides(MAX_ACCESS_BYTES // table.dtype.itemsize, table.shape[1])
            return node if has_vectors and at_most(table.shape[0], _MAX_ROWS) else None
    return None


def _gathering(b: Rewriter, matmul: Node, operand: int, gather: Node) -> Value:
    op, args = matmul.op, [b.new[x] for x in matmul.args]
    assert isinstance(op, GroupedMatmul)
    table, index = b.new[gather.args[0]], b.new[gather.args[1].node.args[0]]
    if index.dtype is DType.i64:  # An index that is out of range must stay so.
        index = compose.apply(b, fn.MINIMUM, compose.apply(b, fn.MAXIMUM, index, -1), _MAX_ROWS)
    args[operand] = b.add(Permute((1, 0)), table) if (op.cuts, operand) == ("k", 0) else table
    gathering = GatheringMatmul(op.cuts, op.to, op.fast_accum, operand, padding=op.padding)
    return b.add(gathering, *args, compose.cast(b, index, DType.i32))
