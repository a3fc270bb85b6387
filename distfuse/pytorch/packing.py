"""Finds weights that pack several projections side by side, such as GPT-2's qkv.

Plain blocks would give one rank all of q. So ranks trade parts of such a weight before they use it,
and each gets the same share of every projection. The parameter itself stays in plain blocks, which
checkpoints and optimisers understand.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import fx

from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Shard, Sharding
from distfuse.mesh.shards import fits
from distfuse.pytorch import markers
from distfuse.pytorch.examples import example
from distfuse.pytorch.lowering import aten

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def shard_within_parts(graph: fx.Graph, shardings: Mapping[fx.Node, Sharding | None]) -> None:
    """`shardings` are the placeholders'."""
    for split in [node for node in graph.nodes if node.target in _SPLITS]:
        if not (packed := _packed_weight(split)):
            continue
        weight, dim = packed
        note = markers.note_of(weight.args[1]) if weight.target is markers.ANNOTATE else None
        sharding = (
            note.op.sharding if note and isinstance(note.op, Reshard) else shardings.get(weight)
        )
        if not sharding or any(isinstance(p, Shard) and p.outer != 1 for p in sharding.placements):
            continue
        within = Shard(dim, len(example(split)))
        placements = tuple(within if p == Shard(dim) else p for p in sharding.placements)
        if within in placements and fits(sharding.mesh, example(weight).shape, placements):
            op = Reshard(replace(sharding, placements=placements))
            origin = Origin("the packed weight", split.meta["origin"].location)
            _annotate(weight, markers.Note(op, origin, transient=bool(note and note.transient)))


def _packed_weight(split: fx.Node) -> tuple[fx.Node, int] | None:
    """The weight, and its axis, that makes the last axis of what is split into equal parts."""
    (x,), parts = split.all_input_nodes, example(split)
    width = example(x).shape[-1]
    if any(part.shape[-1] * len(parts) != width for part in parts):
        return None
    while x.target in _RESHAPES:
        (x,) = x.all_input_nodes
    if x.target not in _PRODUCTS or example(x).shape[-1] != width:
        return None
    weight, dim = x.all_input_nodes[-1], 1
    while weight.target in (aten.t.default, aten._to_copy.default):
        dim = 1 - dim if weight.target is aten.t.default else dim
        (weight,) = weight.all_input_nodes
    return weight, dim


def _annotate(weight: fx.Node, note: markers.Note) -> None:
    readers = sorted(weight.users)
    with weight.graph.inserting_before(readers[0]):
        node = weight.graph.call_function(markers.ANNOTATE, (weight, markers.number_of(note)))
    node.meta["val"] = example(weight)
    for reader in readers:
        reader.replace_input_with(weight, node)
