"""Inserts FSDP's all-gathers into a functional graph (parallel/fsdp.py describes the whole)."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx import markers


def insert(graph: fx.Graph, in_use: Mapping[int, tuple[str, Sharding]]) -> None:
    """Reshards the inputs at these positions, each just before its first use."""
    inputs, order = graph.find_nodes(op="placeholder"), {x: k for k, x in enumerate(graph.nodes)}
    for k, (name, sharding) in in_use.items():
        origin = Origin(f"the parameter {name}")
        spec = markers.AnnotationSpec(Reshard(sharding), origin, is_fsdp_gather=True)
        markers.annotate_readers(inputs[k], spec, order.__getitem__)
