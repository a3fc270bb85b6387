"""Tells whether an ATen operator treats each row of its operands alone, for routing.py."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from torch import fx

from distfuse.pytorch.fx.fx_meta import (
    argument,
    aten,
    example,
    is_pointwise,
    is_random,
    operator_of,
    same,
    tensors_of,
    viewed,
)

# These give one value throughout, and read at most the shape and type of an operand.
FILLS = {
    *(aten.zeros, aten.ones, aten.full, aten.empty, aten.scalar_tensor),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
}
_ELEMENTWISE = {aten._to_copy, aten.alias, aten.detach, aten.clone, aten.masked_fill, aten.copy}
# These keep the first axis, if their result's is as long.
SLICES = {aten.slice, aten.slice_backward, aten.slice_scatter}
_RESHAPES = {*SLICES, aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.expand}
# These work along other axes, which the argument at this position names.
_ALONG = {
    **dict.fromkeys([aten.sum, aten.mean, aten.amax, aten.amin, aten.var, aten.var_mean], 1),
    **dict.fromkeys([aten.select, aten.unbind, aten.cat, aten.stack], 1),
    **dict.fromkeys([aten.split, aten.split_with_sizes, aten.unsafe_split], 2),
    **dict.fromkeys([aten.select_backward, aten.select_scatter], 2),
}


def row_axis(node: fx.Node, rows: Mapping[fx.Node, int], count: Any) -> int | None:
    """The axis of the node's results along which row i depends only on its operands' row i.

    `rows` has that axis of some operands, whose length is `count`. All rows of the others must be
    alike. It returns None if there is no such axis, or if the operator is not known to have one.
    """
    operands = [x for x in node.all_input_nodes if tensors_of(x)]
    first = next(x for x in operands if x in rows)
    op, axis, results = operator_of(node), rows[first], tensors_of(node)
    if node.target is operator.getitem:
        return axis
    if not results or node.target is aten.view.dtype:
        return None
    if op in (aten.t, aten.transpose, aten.permute):
        return _permutation(node).index(axis)
    if op in _ELEMENTWISE or (is_pointwise(node) and not is_random(node)):
        back = axis - example(first).ndim  # Broadcasting aligns the last axes.
        aligned = {x: example(x).ndim + back for x in operands}
        agree = (rows[x] == d if x in rows else is_uniform(x, d) for x, d in aligned.items())
        return results[0].ndim + back if all(agree) else None
    is_known = op in _RESHAPES or (op in _ALONG and 0 not in axes_of(node))
    keeps_rows = all(x.ndim and same(x.shape[0], count) for x in results)
    if op in SLICES and argument(node, "dim") % results[0].ndim == 0:  # It must take every row.
        keeps_rows = keeps_rows and all(same(example(x).shape[0], count) for x in operands)
    is_first = all(rows[x] == 0 if x in rows else is_uniform(x, 0) for x in operands)
    is_wider = op is aten.expand and results[0].ndim > example(first).ndim
    return 0 if is_known and keeps_rows and is_first and not is_wider else None


def axes_of(node: fx.Node) -> list[int]:
    """The axes that a reduction or another operator of `_ALONG` works on."""
    op, position = operator_of(node), _ALONG[operator_of(node)]
    given: Any = node.args[position] if position < len(node.args) else node.kwargs.get("dim")
    ndim = max(x.ndim for x in (*tensors_of(node), example(node.all_input_nodes[0])))
    if isinstance(given, int) and not isinstance(given, bool):
        return [given % ndim]
    has_list = isinstance(given, list | tuple) and given and op is not aten.split
    return [d % ndim for d in given] if has_list else [*range(ndim)]


def is_uniform(node: fx.Node, axis: int) -> bool:
    """Whether all entries along an axis are alike. A negative one is an axis that it lacks."""
    if axis < 0 or same(example(node).shape[axis], 1):
        return True
    if operator_of(node) is aten.expand:
        (x,) = (x for x in node.all_input_nodes if tensors_of(x))
        return is_uniform(x, axis - example(node).ndim + example(x).ndim)
    while base := viewed(node):
        node = base
    return operator_of(node) in FILLS


def _permutation(node: fx.Node) -> list[int]:
    ndim, args = example(node).ndim, [*node.args[1:]]
    if operator_of(node) is aten.permute:
        return [d % ndim for d in args[0]]  # type: ignore[union-attr]
    order = [*range(ndim)]
    a, b = args or (0, -1)
    order[a], order[b] = order[b], order[a]  # type: ignore[index]
    return order
