"""Uses a replicated weight in the sharding of the weight whose product its own is added to.

In `x @ W + h @ B`, as LoRA computes it, let W be sharded by columns and B be replicated. Under
sequence parallelism, propagation would compute `h @ B` by rows, as `h` arrives, and then need an
all-to-all of the wide result. So this pass has each rank take its columns of B, which sends
nothing, and only the narrow `h` is gathered. It runs on the joint graph, whose backward pass shows
the same for the LoRA matrix beside a row-parallel weight. The parameter itself stays replicated.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor, fx

from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Replicate, Shard, Sharding
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import MATMULS, aten, example
from distfuse.pytorch.fx.parameters.partial_sums import VIEWS_AND_CASTS, weight_of

_PASSING = (*VIEWS_AND_CASTS, aten.add.Tensor, aten.mul.Tensor)


def shard_alike(graph: fx.Graph, shardings: Mapping[int, Sharding | None]) -> None:
    """`shardings` are those in which the graph uses its parameters. A plain one has None."""
    inputs = graph.find_nodes(op="placeholder")
    weights = {inputs[k]: sharding for k, sharding in shardings.items()}
    whole = {x for x, s in weights.items() if not (s and Shard in map(type, s.placements))}
    chosen: dict[fx.Node, Sharding] = {}
    seen: set[fx.Node] = set()
    for add in reversed(graph.find_nodes(op="call_function", target=aten.add.Tensor)):
        terms = [(x, 1 - contracted) for x, contracted in map(weight_of, _products(add, seen))]
        leaders = ((s, dim) for x, dim in terms if (s := weights.get(x)) and s.axes_on(dim))
        if leader := next(leaders, None):
            for x, dim in terms:
                if x in whole and (weights[x] or leader[0]).mesh == leader[0].mesh:
                    chosen[x] = _like(*leader, dim)
    order = {x: k for k, x in enumerate(graph.nodes)}
    for x, sharding in chosen.items():
        spec = markers.AnnotationSpec(Reshard(sharding), Origin("a weight beside a sharded one"))
        markers.annotate_readers(x, spec, order.__getitem__)


def _products(add: fx.Node, seen: set[fx.Node]) -> Iterator[fx.Node]:
    """Yields the matmuls that only this sum reads, and whose columns are its last axis."""
    width, pending = _width(add), [add]
    for node in pending:
        if node not in seen and _width(node) == width:
            seen.add(node)
            if node.target in MATMULS:
                yield node
            elif node.target in _PASSING:
                pending += (x for x in node.all_input_nodes if len(x.users) == 1)


def _width(node: fx.Node) -> str:
    """Symbolic sizes are compared as text, which adds no guard."""
    return str(x.shape[-1:]) if isinstance(x := example(node), Tensor) else ""


def _like(leader: Sharding, columns: int, own_columns: int) -> Sharding:
    placements = (
        Shard(own_columns) if p == Shard(columns) else Replicate() for p in leader.placements
    )
    return replace(leader, placements=(*placements,))
