"""Reorders a sum so that its partial terms are added first, and so are reduced only once.

The gradient of an input that several layers read is a sum with a term for each. A column-parallel
layer's term is partial, and a sum of such terms needs one all-reduce. A whole term among them, such
as that of a LoRA matrix beside each layer, would force one all-reduce for each:

    ((q + lora_q) + k) + lora_k    becomes    (q + k) + (lora_q + lora_k)

This pass runs on the joint graph, before anything is sharded. It takes a term for partial if it is
a product with a weight that is sharded along the contracted axis. A wrong guess only costs time.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx

from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx.fx_meta import RESHAPES, are_alike, aten, example

VIEWS_AND_CASTS = (*RESHAPES, aten._to_copy.default)


def group(graph: fx.Graph, shardings: Mapping[int, Sharding | None]) -> None:
    """`shardings` are those in which the graph uses its inputs, by position."""
    weights = {x: shardings.get(k) for k, x in enumerate(graph.find_nodes(op="placeholder"))}
    sums = [x for x in graph.find_nodes(op="call_function", target=aten.add.Tensor) if _is_sum(x)]
    inner = {x for x in sums if len(x.users) == 1} & {y for x in sums for y in x.all_input_nodes}
    for root in (x for x in sums if x not in inner):
        adds = [root]
        for add in adds:
            adds += (x for x in add.all_input_nodes if x in inner)
        terms = sorted(x for add in adds for x in add.all_input_nodes if x not in inner)
        partial = [x for x in terms if _is_partial(x, weights)]
        if len(partial) < 2 or not (others := [x for x in terms if x not in partial]):
            continue
        plus = functools.partial(_add, root)
        root.args = functools.reduce(plus, partial), functools.reduce(plus, others)
        for add in adds[1:]:
            graph.erase_node(add)


def _is_sum(node: fx.Node) -> bool:
    """Returns whether it adds two tensors that are laid out like its result."""
    values = [example(x) for x in (node, *node.all_input_nodes)]
    if node.kwargs or len(values) != 3 or not all(isinstance(x, Tensor) for x in values):
        return False
    return are_alike(node, *node.all_input_nodes)


def _is_partial(term: fx.Node, weights: Mapping[fx.Node, Sharding | None]) -> bool:
    while term.target in VIEWS_AND_CASTS and len(term.users) == 1:
        term = term.all_input_nodes[0]
    if term.target is not aten.mm.default or len(term.users) != 1:
        return False
    weight, contracted = weight_of(term)
    return bool((sharding := weights.get(weight)) and sharding.axes_on(contracted))


def weight_of(matmul: fx.Node) -> tuple[fx.Node, int]:
    """Returns the second operand as it is before transposes and casts, and its contracted axis."""
    weight: Any = matmul.args[-1]
    contracted = 0
    while weight.target in (aten.t.default, aten._to_copy.default):
        contracted ^= weight.target is aten.t.default
        weight = weight.all_input_nodes[0]
    return weight, contracted


def _add(like: fx.Node, x: fx.Node, y: fx.Node) -> fx.Node:
    """Adds as early as possible, so that the terms of a long sum are not all kept."""
    after: Any = max(x, y)
    while after.next.op == "placeholder":
        after = after.next
    with like.graph.inserting_after(after):
        node = like.graph.call_function(aten.add.Tensor, (x, y))
    value = example(like)
    with value.fake_mode:
        node.meta = like.meta | {"val": value.new_empty_strided(value.shape, value.stride())}
    return node
