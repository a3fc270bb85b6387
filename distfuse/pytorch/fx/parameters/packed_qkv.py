"""Shards by heads a weight that packs several projections side by side, such as GPT-2's qkv.

Contiguous shards of [q | k | v] would give the first rank all of q and none of v. So this pass,
which runs on the joint graph, finds a matmul whose result is split into equal parts, and
reshards its weight so that each rank has the same share of every part. That costs an all-to-all.
The parameter itself keeps contiguous shards, which checkpoints and optimisers understand.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import fx

from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Shard, Sharding
from distfuse.ir.shapes import Shape
from distfuse.mesh.shards import is_even
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import MATMULS, RESHAPES, aten, example
from distfuse.pytorch.fx.parameters.partial_sums import weight_of

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)


def shard_within_parts(
    graph: fx.Graph, shardings: Mapping[int, Sharding | None]
) -> dict[int, Sharding]:
    """Inserts a reshard after each packed weight. `shardings` are those of the graph's inputs.

    Returns, by input position, the sharding in which such a weight's gradient is summed before it
    goes back to the parameter's own.
    """
    positions = {node: k for k, node in enumerate(graph.find_nodes(op="placeholder"))}
    for_gradients = {}
    for split in [node for node in graph.nodes if node.target in _SPLITS]:
        if not (packed := _packed_weight(split)):
            continue
        weight, dim = packed
        spec = markers.spec_of(weight.args[1]) if weight.target is markers.ANNOTATE else None
        position = positions.get(weight.all_input_nodes[0] if spec else weight)
        if position is None or not (stored := shardings.get(position)):
            continue
        in_use = spec.op.sharding if spec and isinstance(spec.op, Reshard) else stored
        shard, shape = Shard(dim, len(example(split))), example(weight).shape
        if within := _with_shard(in_use, shard, shape):
            origin = Origin("the packed weight", split.meta.get("origin", Origin("")).location)
            is_fsdp_gather = bool(spec and spec.is_fsdp_gather)
            markers.annotate_readers(
                weight,
                markers.AnnotationSpec(Reshard(within), origin, is_fsdp_gather=is_fsdp_gather),
            )
            for_gradients[position] = _with_shard(stored, shard, shape) or within
    return for_gradients


def _with_shard(sharding: Sharding, shard: Shard, shape: Shape) -> Sharding | None:
    """Returns the sharding with `shard` in place of a contiguous one of that axis, if possible."""
    if any(isinstance(p, Shard) and p.outer != 1 for p in sharding.placements):
        return None
    placements = tuple(shard if p == Shard(shard.dim) else p for p in sharding.placements)
    is_possible = shard in placements and is_even(sharding.mesh, shape, placements, shard.dim)
    return replace(sharding, placements=placements) if is_possible else None


def _packed_weight(split: fx.Node) -> tuple[fx.Node, int] | None:
    """Matches `split(matmul(x, weight))` into equal parts along the last axis.

    Returns the weight and its axis that is split, or None.
    """
    x, parts = split.all_input_nodes[0], example(split)
    width = example(x).shape[-1]
    if not isinstance(width, int) or any(part.shape[-1] * len(parts) != width for part in parts):
        return None
    while x.target in RESHAPES:
        x = x.all_input_nodes[0]
    if x.target not in MATMULS or example(x).shape[-1] != width:
        return None
    weight, contracted = weight_of(x)
    return weight, 1 - contracted
