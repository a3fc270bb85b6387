"""The passes over a joint or an inference graph that concern attention."""

from __future__ import annotations

import math
import operator

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from distfuse.pytorch.fx.attention import fused, operators
from distfuse.pytorch.fx.attention.nodes import NodeMaker
from distfuse.pytorch.fx.fx_meta import (
    aten,
    erase_unused,
    example,
    hint,
    operator_of,
    tensors_of,
    viewed,
)

# Beside views and pointwise operators, these are what lowering can see through.
_TRANSPARENT = {
    *(aten._to_copy, aten.cat, aten.clone, aten.constant_pad_nd, aten.index, aten.repeat),
    *(aten.arange, aten.full, aten.full_like, aten.new_full, aten.scalar_tensor),
    *(aten.ones, aten.ones_like, aten.new_ones, aten.zeros, aten.zeros_like, aten.new_zeros),
}


def unify(graph: fx.Graph) -> None:
    """Puts our operators in place of every form of attention that they can compute."""
    if fused.replace_kernels(graph, NodeMaker()):
        erase_unused(graph)
    # Even a checkpoint keeps attention's results, which are small for the time that they take.
    for call in graph.find_nodes(op="call_function", target=operators.FORWARD):
        for node in (call, *call.users) if "recompute" in call.meta else ():
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def recompute_masks(graph: fx.Graph) -> None:
    """Makes the backward pass derive each bias again, from the small tensors that it comes from.

    Then no S x S tensor is saved, and both passes can prove the same of the mask.
    """
    calls = graph.find_nodes(op="call_function", target=operators.BACKWARD)
    biases = {x.args[operators.BIAS]: x for x in calls if x.args[operators.BIAS] and not x.args[-1]}
    constants = _constants(graph) if biases else set()
    for bias, call in biases.items():
        q, k = (example(x) for x in call.args[:2])
        for node in _derivation(bias, hint(q.shape[2]) * hint(k.shape[2]), constants):
            if node.meta.get("recompute") is not CheckpointPolicy.MUST_SAVE:
                node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)


def _derivation(bias: fx.Node, large: int, constants: set[fx.Node]) -> list[fx.Node]:
    """Returns the cheap nodes that lead to the bias, or none if they combine large tensors."""

    def is_large(node: fx.Node) -> bool:
        return math.prod(map(hint, example(node).shape)) >= large

    found, sources, pending = dict[fx.Node, None](), set[fx.Node](), [bias]
    while pending:
        if (node := pending.pop()) in found:
            continue
        is_wanted = is_large(node) or not example(node).is_floating_point()
        if (is_wanted and _is_transparent(node)) or node in constants:
            found[node] = None
            pending += _tensor_operands(node)
        else:
            sources.add(node)
    return [*found] if sum(map(is_large, sources)) <= 1 else []


def _constants(graph: fx.Graph) -> set[fx.Node]:
    """Returns the cheap tensors that depend on sizes alone, such as positions."""
    found = set[fx.Node]()
    for node in graph.nodes:
        is_cheap = _is_transparent(node) or node.target is aten.cumsum.default
        if is_cheap and tensors_of(node) and found.issuperset(_tensor_operands(node)):
            found.add(node)
    return found


def _is_transparent(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags or isinstance(example(node), list | tuple):
        return False
    is_view = node.target is not operator.getitem and viewed(node) is not None
    return is_view or torch.Tag.pointwise in tags or operator_of(node) in _TRANSPARENT


def _tensor_operands(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if tensors_of(x)]
