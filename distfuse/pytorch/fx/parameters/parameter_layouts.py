"""Tells a joint or an inference graph how its parameters are stored, sharded and cast.

autograd/sharded_graph.py calls it before the partition, and so does planning/, without any ranks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import fx

from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx.experts import routing
from distfuse.pytorch.fx.parameters import (
    fsdp_gathers,
    packed_qkv,
    parameter_casts,
    partial_sums,
    side_weights,
)


def apply(
    graph: fx.Graph,
    names: Sequence[str],
    stored: dict[int, Sharding | None],
    in_use: dict[int, Sharding],
    cast_from: Mapping[int, torch.dtype],
    *,
    is_whole: bool,
) -> dict[int, Sharding]:
    """Adds the reshards and casts, and returns the result of `packed_qkv.shard_within_parts`.

    The keys are the positions of inputs. `in_use` has only the parameters that FSDP gathers.
    """
    routing.route_locally(graph, stored | in_use)
    partial_sums.group(graph, stored | in_use)
    side_weights.shard_alike(graph, stored | in_use)
    # If each of many graphs kept its last weights, they would add up to the whole model.
    fsdp_gathers.insert(graph, {k: (names[k], s) for k, s in in_use.items()}, keeps_last=is_whole)
    packed = packed_qkv.shard_within_parts(graph, stored)
    parameter_casts.insert(graph, cast_from)
    return packed
