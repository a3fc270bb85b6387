"""Sharding rules of the fallback ops: the axes along which a call can run on each shard alone.

fallback.py asks for the labels of each operand and result, and mesh/ propagates shardings through
them. A rule labels each axis with its factor, or with None if the axis must be whole. A call that
has no rule gathers its operands.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.ir.op import Labels
from distfuse.pytorch.fx.attention import operators
from distfuse.pytorch.fx.fx_meta import example, hint

_BATCH, _HEADS = 0, 1
_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_BY_SAMPLE = """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d avg_pool2d_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward reflection_pad2d
    reflection_pad2d_backward replication_pad2d replication_pad2d_backward
"""


def _operators(names: Iterable[str]) -> frozenset[Any]:
    return frozenset(getattr(torch.ops.aten, name).default for name in names)


ATTENTION = _operators(f"_scaled_dot_product_{name}" for name in _KERNELS)
ATTENTION_BACKWARD = _operators(f"_scaled_dot_product_{name}_backward" for name in _KERNELS)
CONVOLUTION = _operators(["convolution", "convolution_backward"])
BY_SAMPLE = _operators(_BY_SAMPLE.split())
RULED = ATTENTION | ATTENTION_BACKWARD | CONVOLUTION | BY_SAMPLE  # beside the pointwise operators
_WITH_HEADS = ATTENTION | ATTENTION_BACKWARD | {operators.FORWARD, operators.BACKWARD}
_GRADIENTS = {
    **dict.fromkeys(ATTENTION_BACKWARD, ("query", "key", "value", "attn_bias")),
    torch.ops.aten.convolution_backward.default: ("input", "weight", "bias"),
}


def is_pointwise(target: Any) -> bool:
    tags = getattr(target, "tags", ())
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def operand_labels(node: fx.Node, name: str, x: Tensor) -> Labels:
    """Labels the axes of the argument called `name`. An axis that only broadcasts is no factor."""
    if is_pointwise(node.target) and isinstance(result := example(node), Tensor):
        labels: Labels = tuple(range(result.ndim - x.ndim, result.ndim))
    elif name in ("attn_mask", "attn_bias"):  # these broadcast against the scores
        labels = _leading(node, 4)[4 - x.ndim :]
    elif name in ("weight", "bias"):
        labels = (None,) * x.ndim
    else:
        labels = _leading(node, x.ndim)
    return tuple(f if hint(n) > 1 else None for f, n in zip(labels, x.shape, strict=True))


def result_labels(node: fx.Node, position: int, x: Tensor) -> Labels:
    """A gradient is labelled as the operand that it belongs to."""
    names = _GRADIENTS.get(node.target)
    return operand_labels(node, names[position] if names else "", x)


def shardable(operands: Iterable[Labels], results: Sequence[Labels], *, sums: bool) -> set[int]:
    """Returns the factors that every result has, or that none has if the call `sums` over them.

    The gradient of a broadcast operand lacks a factor that the other gradients have. If that were
    sharded, each rank's term of the gradient would pass for the whole sum.
    """
    factors = {f for labels in operands for f in labels if f is not None}
    allowed = (len(results), 0) if sums else (len(results),)
    return {f for f in factors if sum(f in labels for labels in results) in allowed}


def _leading(node: fx.Node, ndim: int) -> Labels:
    factors: Labels = (_BATCH,) if node.target in RULED else ()
    if node.target in ATTENTION or node.target in ATTENTION_BACKWARD:
        factors = (_BATCH, _HEADS) if ndim >= 3 else ()  # the smaller operands are a kernel's state
    return (*factors, *[None] * ndim)[:ndim]


def note_head_ranks(graph: fx.Graph, ranks: int) -> None:
    """Records on each attention node the number of ranks over which its heads might be sharded."""
    for node in graph.nodes:
        if node.target in _WITH_HEADS:
            node.meta["head_ranks"] = ranks


def key_repeats(node: fx.Node, query: Tensor, key: Tensor) -> int:
    """Returns how often to repeat each key head, so that keys can be sharded as queries are.

    With 8 query heads, 1 key head and 4 ranks, that is 4 times: each rank gets a copy.
    """
    if "head_ranks" not in node.meta:
        return 1
    heads, key_heads = hint(query.shape[_HEADS]), hint(key.shape[_HEADS])
    return math.lcm(key_heads, math.gcd(heads, node.meta["head_ranks"])) // max(key_heads, 1)
