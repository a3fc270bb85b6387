"""The passes over a joint or an inference graph that concern attention."""

from __future__ import annotations

import functools
import operator

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from distfuse.pytorch.fx.attention import flex, fused, operators, written_out
from distfuse.pytorch.fx.fx_meta import (
    aten,
    elements_of,
    example,
    hint,
    is_pointwise,
    is_random,
    operator_of,
    tensors_of,
    viewed,
)
from distfuse.pytorch.fx.nodes import NodeMaker, erase_unused, recompute

# Beside views and pointwise operators, these are what lowering can see through.
_TRANSPARENT = {
    *(aten._to_copy, aten.cat, aten.clone, aten.constant_pad_nd, aten.index, aten.repeat),
    *(aten.arange, aten.full, aten.full_like, aten.new_full, aten.scalar_tensor),
    *(aten.ones, aten.ones_like, aten.new_ones, aten.zeros, aten.zeros_like, aten.new_zeros),
}


def unify(graph: fx.Graph) -> None:
    """Puts our operators in place of every form of attention that they can compute."""
    maker = NodeMaker()
    fused.replace_kernels(graph, maker)
    flex.replace_flex_attention(graph, maker)
    written_out.replace_matmuls(graph, maker, functools.cache(lambda: _constants(graph)))
    if graph.find_nodes(op="call_function", target=operators.FORWARD):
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
    constants = _constants(graph) if calls else set()
    for given in dict.fromkeys(operators.Arguments(*x.args[: operators.COUNT]) for x in calls):
        large = hint(example(given.q).shape[2]) * hint(example(given.k).shape[2])
        nodes = _derivation(given.scores, large, constants)[0] if given.scores else []
        for bias in filter(None, (given.bias, given.learned)):
            derived, sources = _derivation(bias, large, constants)
            # Saving the bias is cheaper than saving several tensors of its size.
            if sum(elements_of(x) >= large for x in sources) <= 1:
                nodes += (
                    x for x in derived if x.meta.get("recompute") is not CheckpointPolicy.MUST_SAVE
                )
        for node in nodes:
            recompute(node)


def _derivation(
    result: fx.Node, large: int, constants: set[fx.Node]
) -> tuple[list[fx.Node], set[fx.Node]]:
    """Returns the cheap nodes that lead to the result, and the others that those read."""
    found, sources, pending = dict[fx.Node, None](), set[fx.Node](), [result]
    while pending:
        if (node := pending.pop()) in found:
            continue
        is_wanted = elements_of(node) >= large or not example(node).is_floating_point()
        if node.target is operators.SCORES:
            found[node] = None
        elif (is_wanted and _is_transparent(node)) or node in constants:
            found[node] = None
            pending += _tensor_operands(node)
        else:
            sources.add(node)
    return [*found], sources


def _constants(graph: fx.Graph) -> set[fx.Node]:
    """Returns the cheap tensors that depend on sizes alone, such as positions."""
    found = set[fx.Node]()
    for node in graph.nodes:
        is_cheap = _is_transparent(node) or node.target is aten.cumsum.default
        operands = (x for x in node.all_input_nodes if tensors_of(x))
        if is_cheap and tensors_of(node) and found.issuperset(operands):
            found.add(node)
    return found


def _is_transparent(node: fx.Node) -> bool:
    if is_random(node) or isinstance(example(node), list | tuple):
        return False
    is_view = node.target is not operator.getitem and viewed(node) is not None
    return is_view or is_pointwise(node) or operator_of(node) in _TRANSPARENT


def _tensor_operands(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if isinstance(example(x), torch.Tensor)]
