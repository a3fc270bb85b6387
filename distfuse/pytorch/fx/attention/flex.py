"""Replaces FlexAttention's higher-order operators by ours.

Its `score_mod` and `mask_mod` are graphs on scalars. They are copied into the main graph, on
indices that broadcast against the scores. Lowering then finds their formulas as for any mask. As
in eager PyTorch, the mask is `mask_mod`, whatever blocks the `BlockMask` lists.

A call stays a fallback op if the program reads its log-sum-exp, if a tensor that `score_mod` reads
needs a gradient, or if those functions are more than pointwise operators and indexing.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from distfuse.pytorch.fx.attention import operators
from distfuse.pytorch.fx.attention.grouping import are_operands
from distfuse.pytorch.fx.attention.operators import Arguments
from distfuse.pytorch.fx.fx_meta import (
    aten,
    example,
    is_native,
    is_pointwise,
    operator_of,
    tensors_of,
)
from distfuse.pytorch.fx.nodes import (
    NodeMaker,
    erase_unused,
    erase_with_users,
    items_of,
    readers_of,
    substitute,
)

_NARROW = (torch.float16, torch.bfloat16)
_OTHERS = {
    *(aten._to_copy, aten.alias, aten.clone, aten.floor_divide, aten.index, aten.scalar_tensor),
    *(aten.full, aten.new_full, aten.ones, aten.new_ones, aten.zeros, aten.new_zeros),
}
# What may be done to the score: each has a pointwise op in the IR, and a derivative.
_ON_SCORES = {
    *(aten._to_copy, aten.alias, aten.clone, aten.where, aten.add, aten.sub, aten.mul, aten.div),
    *(aten.neg, aten.abs, aten.reciprocal, aten.sqrt, aten.exp, aten.exp2, aten.log),
    *(aten.tanh, aten.sigmoid, aten.sin, aten.cos, aten.isnan, aten.clamp),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_not, aten.logical_not),
}


def replace_flex_attention(graph: fx.Graph, maker: NodeMaker) -> None:
    for node in [x for x in graph.nodes if _is_called(x, "flex_attention")]:
        _replace(node, maker)


def _is_called(node: fx.Node, name: str) -> bool:
    """PyTorch declares these operators only once its module for them is imported."""
    return node.op == "call_function" and node.target is getattr(torch.ops.higher_order, name, None)


def _replace(node: fx.Node, maker: NodeMaker) -> None:
    args: Any = node.args
    q, k, v, score_mod, block_mask, scale, _, of_score, of_mask = args
    modules = [_module_of(x) for x in (score_mod, block_mask[-1])]
    _keep_scores_wide(modules[0])
    functions = [_with_whole_indices(x.graph) for x in modules]
    if not (items := items_of(node)) or 0 not in items or not isinstance(scale, float):
        return
    backward = sorted({x for n, item in items.items() if n for x in readers_of(item)})
    if not all(_is_called(x, "flex_attention_backward") for x in backward):
        return
    gradients = [items_of(x) or {} for x in backward]
    if not all(x and max(x) < 3 for x in gradients) or not are_operands(*map(example, (q, k, v))):
        return
    read = (x for y in node.all_input_nodes for x in tensors_of(y))
    if not all(is_native(x, example(q).device) for x in read):
        return
    if not (_is_formula(functions[0], has_score=True) and _is_formula(functions[1])):
        return

    indices = [maker.positions(node, k if d == 3 else q, d) for d in range(4)]
    products = maker.call(node, operators.SCORES, q, k)
    scores = _inlined(functions[0], [products, *indices, *of_score], maker, node)
    mask = _inlined(functions[1], [*indices, *of_mask], maker, node)
    choices = (maker.number(node, x, example(q).dtype) for x in (0.0, -math.inf))
    bias = maker.call(node, aten.where.self, mask, *choices)
    given = Arguments(q, k, v, bias, scores=None if scores is products else scores, scale=scale)
    output, log_sum_exp = maker.results(node, operators.FORWARD, *given)
    substitute(items[0], output)
    for old, wanted in zip(backward, gradients):
        results = maker.results(old, operators.BACKWARD, *given, output, old.args[5], log_sum_exp)
        for n, item in wanted.items():
            substitute(item, results[n])
    erase_with_users(node)


def _module_of(attribute: fx.Node) -> fx.GraphModule:
    module: fx.GraphModule = operator.attrgetter(str(attribute.target))(
        attribute.graph.owning_module
    )
    return module


def _keep_scores_wide(module: fx.GraphModule) -> None:
    """A score has 32 bits, but is traced with the queries' 16, to which decompositions round it."""
    varying = {*module.graph.find_nodes(op="placeholder")[:1]}
    for node in (x for x in module.graph.nodes if not varying.isdisjoint(x.all_input_nodes)):
        varying.add(node)
        if node.target is aten._to_copy.default and node.kwargs.get("dtype") in _NARROW:
            node.update_kwarg("dtype", torch.float32)
    module.recompile()


def _with_whole_indices(function: fx.Graph) -> fx.Graph:
    """Returns a copy in which `x[b][i]` is `x[b, i]`, so that only scalars are left."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(function, {}))
    for node in copy.find_nodes(op="call_function", target=aten.index.Tensor):
        inner: Any = node.args[0]
        if inner.target is aten.index.Tensor and None not in inner.args[1]:
            node.args = inner.args[0], [*inner.args[1], *node.args[1]]
    erase_unused(copy)
    return copy


def _is_formula(function: fx.Graph, *, has_score: bool = False) -> bool:
    """Whether lowering can turn the function of scalars into a formula."""
    varying = {*function.find_nodes(op="placeholder")[: int(has_score)]}
    for node in function.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if not isinstance(x := example(node), torch.Tensor) or x.ndim:
            return False
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            is_real = x.is_floating_point() or x.dtype is torch.bool
            is_known = operator_of(node) in _ON_SCORES or node.target is aten.pow.Tensor_Scalar
            if not is_known or "rounding_mode" in node.kwargs or not is_real:
                return False
        elif not is_pointwise(node) and operator_of(node) not in _OTHERS:
            return False
    return True


def _inlined(
    function: fx.Graph, inputs: Sequence[fx.Node], maker: NodeMaker, like: fx.Node
) -> fx.Node:
    """Integers keep their types, which tensors with axes would promote differently."""
    copies = dict(zip(function.find_nodes(op="placeholder"), inputs, strict=True))
    for node in function.nodes:
        if node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = maker.call(like, node.target, *args, **kwargs)
        if (
            isinstance(x := example(node), torch.Tensor)
            and node in copies
            and not x.is_floating_point()
        ):
            copies[node] = maker.cast(like, copies[node], x.dtype)
    return copies[function.output_node().all_input_nodes[0]]
