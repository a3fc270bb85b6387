"""Recognises the keys that a layer of experts sorts, and the offsets of their groups.

Models cast, reshape and clamp the chosen experts on the way, and count them in several ways.
routing.py changes a layer only if these tests prove that its offsets belong to its sort.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from distfuse.pytorch.fx.experts.rows import FILLS
from distfuse.pytorch.fx.fx_meta import argument, aten, example, hint, operator_of

_KEEP_ORDER = (aten.view, aten._unsafe_view, aten.alias, aten.detach, aten.clone, aten._to_copy)


def sorts_keys(sort: fx.Node) -> bool:
    keys, is_descending = example(sort.all_input_nodes[0]), argument(sort, "descending")
    is_integer = not (keys.is_floating_point() or keys.dtype is torch.bool)
    return keys.ndim == 1 and hint(keys.shape[0]) > 1 and is_integer and not is_descending


def is_choice(keys: fx.Node, count: float = math.inf) -> bool:
    """Whether the keys are the positions that top-k chose among at most `count`."""
    keys = source_of(keys)
    if keys.target is not operator.getitem or keys.args[1] != 1:
        return False
    call = keys.all_input_nodes[0]
    is_top = call.target is aten.topk.default
    return is_top and hint(example(call.all_input_nodes[0]).shape[argument(call, "dim")]) <= count


def ends_groups(offsets: fx.Node, keys: fx.Node) -> bool:
    """Whether entry i of the offsets is the number of keys from 0 to i."""

    def uncast(node: fx.Node) -> fx.Node:
        while operator_of(node) in _KEEP_ORDER and example(node).itemsize >= 4:
            node = node.all_input_nodes[0]
        return node

    if (sums := uncast(offsets)).target is not aten.cumsum.default or example(sums).ndim != 1:
        return False
    counts = uncast(sums.all_input_nodes[0])
    args: Any = counts.args
    bins = hint(example(offsets).shape[0])
    if counts.target is aten.histc.default:
        # A last bin that ends at `bins` would take that key too, if there were one.
        source = source_of(keys)
        is_exact = [*args[2:]] == [0, bins - 1] or (
            [*args[2:]] == [0, bins] and is_choice(source, bins)
        )
        return bins > 1 and is_exact and source_of(args[0]) is source
    if operator_of(counts) in (aten.scatter_add, aten.index_add) and not counts.kwargs:
        is_count = _fill_of(args[0]) == 0 and _fill_of(args[3]) == 1
        return is_count and source_of(args[2]) is source_of(keys)
    return False


def source_of(node: fx.Node) -> fx.Node:
    """The node that has the same small integers in the same order, before reshapes and casts."""
    exact = (torch.int32, torch.int64, torch.float32, torch.float64)
    while operator_of(node) in _KEEP_ORDER and example(node).dtype in exact:
        if example(node.all_input_nodes[0]).is_floating_point() > example(node).is_floating_point():
            break
        node = node.all_input_nodes[0]
    return node


def is_same_vector(node: fx.Node) -> bool:
    """Whether the node keeps the integers of a vector."""
    is_exact = getattr(example(node), "dtype", None) in (torch.int32, torch.int64)
    return operator_of(node) in _KEEP_ORDER and is_exact and example(node).ndim == 1


def clamped(node: fx.Node) -> tuple[Any, float]:
    """Returns x and c if the node is `x.clamp(max=c)`, which for integers is traced as a choice."""
    args: Any = node.args
    if is_same_vector(node):
        return args[0], math.inf
    if node.target is not aten.where.self or args[2].target is not aten.scalar_tensor.default:
        return None, 0
    condition, x, limit = args[0], args[1], args[2].args[0]
    tests = condition.all_input_nodes if condition.target is aten.bitwise_or.Tensor else [condition]
    found = {(test.target, *test.args) for test in tests} - {(aten.isnan.default, x)}
    return (x, limit) if found == {(aten.le.Scalar, x, limit)} else (None, 0)


def _fill_of(node: fx.Node) -> int | None:
    name = getattr(operator_of(node), "__name__", "") if operator_of(node) in FILLS else ""
    return 0 if "zeros" in name else 1 if "ones" in name else None
