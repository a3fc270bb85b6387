"""Casts an input before it is resharded, if the result is only ever read in a narrower type.

`partition.py` runs it first. Under autocast, FSDP's weights are stored in float32 and computed with
in bfloat16, so this halves their all-gathers, and changes no bit of any result:

    Cast[bf16](Permute(Reshard(w)))   becomes   Permute(Reshard(Cast[bf16](w)))

Each pass is a graph of its own. So a weight that the forward pass reads in two types, as a tied
embedding and output layer is, travels once in float32 there, and in bfloat16 in the backward pass.
"""

from __future__ import annotations

from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.op import View
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.ops.leaves import Input
from distfuse.ir.ops.pointwise import Cast
from distfuse.ir.placement import Partial
from distfuse.ir.rewrite import Rewriter, rewrite


def narrow_gathers(graph: Graph) -> Graph:
    read_as = _types_read(graph)
    narrowed = {
        node: dtype
        for node in filter(_reshards_an_input, graph.nodes)
        if (dtype := read_as[node.results[0]]).itemsize < node.args[0].dtype.itemsize
    }

    def cast_first(b: Rewriter, node: Node) -> list[Value] | None:
        if node not in narrowed:
            return None
        return [b.add(node.op, b.add(Cast(narrowed[node]), b.new[node.args[0]]))]

    return rewrite(graph, cast_first) if narrowed else graph


def _types_read(graph: Graph) -> dict[Value, DType]:
    """The type to which all readers cast each value, after any views, or else its own."""
    types = {x: x.dtype for x in graph.outputs}
    for node in reversed(graph.nodes):
        op, result = node.op, node.results[0]
        wanted = types.setdefault(result, result.dtype)
        for x in node.args:
            passes_on = isinstance(op, View | Reshard) and len(node.args) == 1
            dtype = wanted if passes_on else op.to if type(op) is Cast else x.dtype
            if types.setdefault(x, dtype) is not dtype:
                types[x] = x.dtype
    return types


def _reshards_an_input(node: Node) -> bool:
    """A partial sum does not count, since a cast would round its terms."""
    if not isinstance(node.op, Reshard) or not isinstance(op := node.args[0].node.op, Input):
        return False
    return op.sharding is not None and Partial not in map(type, op.sharding.placements)
