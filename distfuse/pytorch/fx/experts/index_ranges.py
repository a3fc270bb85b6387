"""Finds the integer tensors whose range is known, and removes the tests that they cannot fail.

The indices that `topk` or `sort` gives lie within the axis, and so do their views and quotients. An
operator that takes such indices is marked, so that lower/ adds no check for it. A comparison whose
outcome is known, such as a search for sentinels among the chosen experts, is folded into the
`where` or the assertion that reads it.

This runs on the joint graph, since the backward pass alone knows nothing about a saved tensor.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import (
    are_alike,
    argument,
    aten,
    example,
    operator_of,
    viewed,
    views_under,
)

_IN_RANGE = "in_range"
_GATHERS = (aten.index, aten.index_select, aten.gather)
_ALONG_A_DIM = (aten.index_select, aten.index_copy, aten.gather, aten.scatter, aten.scatter_add)
_COMPARISONS: dict[Any, Any] = {
    getattr(aten, name).Scalar: getattr(operator, name) for name in ("lt", "le", "gt", "ge")
}


def is_in_range(node: fx.Node) -> bool:
    """Returns whether all indices that the node takes are known to lie within their axes."""
    return _IN_RANGE in node.meta


def divisor_of(node: fx.Node) -> int | None:
    """Returns k if the node is the integer quotient `x // k`, for a positive constant."""
    divides = operator_of(node) is aten.floor_divide or (
        operator_of(node) is aten.div and node.kwargs.get("rounding_mode")
    )
    k = node.args[1] if divides else None
    return k if type(k) is int and k > 0 else None


def modulus_of(node: fx.Node) -> Any:
    """Returns n if the node is `x % n`, for a positive constant or size, and otherwise None."""
    n = node.args[1] if operator_of(node) in (aten.remainder, aten.fmod) else None
    n = example(n) if isinstance(n, fx.Node) else n
    return n if isinstance(n, int | torch.SymInt) and statically_known_true(n > 0) else None


def simplify(graph: fx.Graph) -> None:
    bounds: dict[fx.Node, Any] = {}  # Every element is at least 0, and less than the bound.
    outcomes: dict[fx.Node, bool] = {}
    returned = {views_under(x)[0] for x in graph.output_node().all_input_nodes}
    for node in graph.nodes:
        if (bound := _bound(node, bounds)) is not None:
            bounds[node] = bound
            if divisor_of(node):  # With no negative numbers, the cheaper rounding will do.
                node.target, node.kwargs = aten.div.Tensor_mode, {"rounding_mode": "trunc"}
        elif (outcome := _outcome(node, bounds, outcomes)) is not None:
            outcomes[node] = outcome
        elif node.target is aten.where.self and node.args[0] in outcomes:
            chosen = node.args[1 if outcomes[node.args[0]] else 2]
            if node not in returned and are_alike(node, chosen):
                node.replace_all_uses_with(chosen)
        elif node.target is aten._assert_async.msg and outcomes.get(node.all_input_nodes[0]):
            graph.erase_node(node)  # such as that of `index_add`, which would read a sort's order
            continue
        indexed = _indexed(node) if not bounds.keys().isdisjoint(node.all_input_nodes) else ()
        if indexed and all(
            i in bounds and statically_known_true(bounds[i] <= n) for i, n in indexed
        ):
            node.meta[_IN_RANGE] = True


def _indexed(node: fx.Node) -> list[tuple[fx.Node, Any]]:
    """Returns each tensor of indices that the node takes, with the extent of its axis."""
    args: Any = node.args
    if operator_of(node) in (aten.index, aten.index_put):
        return [(i, n) for i, n in zip(args[1], example(args[0]).shape) if i is not None]
    if operator_of(node) in _ALONG_A_DIM and example(args[0]).ndim:
        return [(args[2], example(args[0]).shape[args[1]])]
    return []


def _bound(node: fx.Node, bounds: dict[fx.Node, Any]) -> Any:
    value, args = example(node), list[Any](node.args)
    if not args or not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        return None
    if node.target is operator.getitem and operator_of(args[0]) in (aten.topk, aten.sort):
        x = args[0].args[0]
        if args[1] == 0:
            return bounds.get(x)
        return example(x).shape[argument(args[0], "dim")] if example(x).ndim else None
    if node.target is markers.INVERT_PERMUTATION:
        return value.shape[args[1]]
    source = viewed(node) or args[0]
    if not isinstance(source, fx.Node) or (bound := bounds.get(source)) is None:
        return None
    if k := divisor_of(node):
        return bound // k if statically_known_true(bound % k == 0) else bound // k + 1
    if (modulus := modulus_of(node)) is not None:
        return modulus
    if operator_of(node) is aten._to_copy:
        return bound if statically_known_true(bound <= torch.iinfo(value.dtype).max) else None
    moves = viewed(node) or operator_of(node) in (aten.clone, *_GATHERS)
    return bound if moves and value.dtype is example(source).dtype else None


def _outcome(node: fx.Node, bounds: dict[fx.Node, Any], outcomes: dict[fx.Node, bool]) -> Any:
    """Returns what every element of a boolean tensor is, or None if that is not known."""
    if getattr(example(node), "dtype", None) is not torch.bool:
        return None
    if source := viewed(node):
        return outcomes.get(source)
    if node.target is aten.bitwise_or.Tensor:  # as in the decomposition of `clamp`
        return any(map(outcomes.get, node.all_input_nodes)) or None
    if node.target in (aten.all.default, aten.bitwise_and.Tensor):
        return all(map(outcomes.get, node.all_input_nodes)) or None
    compare = _COMPARISONS.get(node.target)
    if (
        not compare
        or (x := node.all_input_nodes[0]) not in bounds
        or type(number := node.args[1]) is not int
    ):
        return None
    flip = number + (compare in (operator.le, operator.gt))  # the least with the other outcome
    if statically_known_true(bounds[x] <= flip):
        return compare(flip - 1, number)
    return compare(flip, number) if flip <= 0 else None
