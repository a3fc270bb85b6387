"""Turns `bmm(weights[keys], rows)` into a grouped matmul, where the weights are sharded by expert.

transformers decodes in that form, which copies a whole matrix for each row. On a mesh it would
send those matrices. routing.py calls this first, and then finds the layer that it has written.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx

from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.experts import index_ranges
from distfuse.pytorch.fx.experts.grouped_matmul import GROUPED_MM
from distfuse.pytorch.fx.fx_meta import aten, example, hint
from distfuse.pytorch.fx.nodes import NodeMaker, substitute


def as_grouped_matmuls(graph: fx.Graph, is_by_expert: Callable[[fx.Node], bool]) -> None:
    make, routes = NodeMaker(), dict[tuple[fx.Node, int], tuple[fx.Node, ...]]()
    for bmm in graph.find_nodes(op="call_function", target=aten.bmm.default):
        for side, (copies, rows) in enumerate((bmm.args, bmm.args[::-1])):
            if not (_is_copy_for_each_row(copies) and hint(example(rows).shape[2 - side]) == 1):
                continue
            weights, keys = copies.all_input_nodes
            if not (is_by_expert(weights) and (experts := hint(example(weights).shape[0])) > 1):
                continue
            if (keys, experts) not in routes:
                routes[keys, experts] = _route(make, bmm, keys, experts)
            order, inverse, offsets = routes[keys, experts]
            if side == 0:
                weights = make.call(bmm, aten.permute.default, weights, [0, 2, 1])
            rows = make.call(bmm, aten.squeeze.dim, rows, 2 - side)
            rows = make.call(bmm, aten.index.Tensor, rows, [order])
            rows = make.call(bmm, GROUPED_MM, rows, weights, offsets)
            rows = make.call(bmm, aten.index.Tensor, rows, [inverse])
            substitute(bmm, make.call(bmm, aten.unsqueeze.default, rows, 2 - side))
            break


def _is_copy_for_each_row(node: fx.Node) -> bool:
    """Whether it is `weights[keys]`, and nothing else needs it, as a backward pass would."""
    if node.target is not aten.index.Tensor or len(node.users) > 1:
        return False
    weights, *indices = map(example, node.all_input_nodes)
    is_by_first_axis = node.args[1] == node.all_input_nodes[1:] and len(indices) == 1
    has_rows = is_by_first_axis and indices[0].ndim == 1 and hint(indices[0].shape[0]) > 1
    return has_rows and weights.ndim == 3 and index_ranges.is_in_range(node)


def _route(make: NodeMaker, like: fx.Node, keys: fx.Node, experts: int) -> tuple[fx.Node, ...]:
    """Returns the order that sorts the keys, its inverse, and the groups' offsets."""
    _, order = make.results(like, aten.sort.default, keys)
    counts = make.call(
        like, aten.histc.default, make.cast(like, keys, torch.float64), experts, 0, experts - 1
    )
    offsets = make.call(like, aten.cumsum.default, counts, 0, dtype=torch.int32)
    return order, make.call(like, markers.INVERT_PERMUTATION, order, 0), offsets
