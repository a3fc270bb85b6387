"""Inserts FSDP's all-gathers into a functional graph (parallel/fsdp.py describes the whole)."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import example, hint

_EXTRA = 1 / 64  # of the largest weight: room for a norm's weight and a bias beside it


def insert(
    graph: fx.Graph, in_use: Mapping[int, tuple[str, Sharding]], *, keeps_last: bool = False
) -> None:
    """Reshards the inputs at these positions, each just before its first use.

    With `keeps_last`, the backward pass does not gather again the weights that it starts with.
    """
    inputs, order = graph.find_nodes(op="placeholder"), {x: k for k, x in enumerate(graph.nodes)}
    kept = _used_last([inputs[k] for k in in_use], order) if keeps_last and in_use else ()
    for k, (name, sharding) in in_use.items():
        origin = Origin(f"the parameter {name}")
        spec = markers.AnnotationSpec(
            Reshard(sharding), origin, is_fsdp_gather=inputs[k] not in kept
        )
        markers.annotate_readers(inputs[k], spec, order.__getitem__)


def _used_last(weights: list[fx.Node], order: Mapping[fx.Node, int]) -> set[fx.Node]:
    """Returns the weights that end the forward pass, up to about the size of the largest one.

    The backward pass would wait for those at once, with no work to hide their all-gather behind.
    """

    def last_use(weight: fx.Node) -> int:
        early = (x for x in weight.users if not markers.is_in_backward(x) and x.op != "output")
        return max(map(order.__getitem__, early), default=-1)

    sizes = {x: hint(example(x).numel()) for x in weights}
    room, kept = max(sizes.values()) * (1 + _EXTRA), set[fx.Node]()
    for weight in sorted(weights, key=last_use, reverse=True):
        if (room := room - sizes[weight]) < 0:
            break
        kept.add(weight)
    return kept
