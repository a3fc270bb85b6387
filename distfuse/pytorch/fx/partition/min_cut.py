"""Partitions a joint graph into a forward and a backward graph, saving as few bytes as it can.

backend.py calls it. saved_values.py chooses which values are saved and which are
recomputed, and halves.py builds the graphs. The passes here first constrain that choice: dropout
masks and FSDP's all-gathers must be recomputed, and the inputs of selections such as `amax` must be
saved.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from types import NoneType
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from distfuse import _torch
from distfuse._torch import functorch_config, min_cut_partition
from distfuse.pytorch.fx import markers, rng
from distfuse.pytorch.fx.attention import passes as attention
from distfuse.pytorch.fx.experts import grouped_matmul
from distfuse.pytorch.fx.fx_meta import (
    aten,
    example,
    is_pointwise,
    is_random,
    operator_of,
    tensors_of,
    viewed,
    views_under,
)
from distfuse.pytorch.fx.nodes import erase_unused, recompute
from distfuse.pytorch.fx.partition import float8, halves, saved_values
from distfuse.pytorch.fx.sizes import SYMBOLIC

_COMPARISONS = {op.Tensor for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)}
# Each element of the result is one of the first operand's, but for its type or sign.
_VALUE_PRESERVING = {
    aten._to_copy,
    aten.abs,
    aten.clone,
    aten.gather,
    markers.ANNOTATE.overloadpacket,
}
_SELECTIONS = {
    *(aten.amax, aten.amin, aten.max, aten.min, aten.median, aten.nanmedian, aten.kthvalue),
    *(aten.topk, aten.sort, aten.scatter_reduce, aten.index_reduce),
}


def partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, ...]:
    """Returns both graphs. The forward one gives `num_fwd_outputs` results, then what it saves."""
    rng.functionalise(joint.graph)
    float8.share_casts(joint.graph)
    _save_between_checkpoints(joint.graph)
    _mark_recomputation(joint.graph)
    grouped_matmul.recompute_gathers(joint.graph)
    _eliminate_common_subexpressions(joint.graph)
    attention.recompute_masks(joint.graph)
    _save_inputs_of_selections(joint.graph)
    float8.save_casts(joint.graph)
    _assert_once(joint.graph)
    if needs_pytorchs_partitioner(joint.graph):
        with functorch_config.patch(cse=False):  # Its CSE imports Inductor, which takes a second.
            return tuple(min_cut_partition(joint, inputs, **options))
    erase_unused(joint.graph)
    passes = halves.Passes(joint.graph, options["num_fwd_outputs"])
    free = {passes.primals[k] for k in options.get("static_lifetime_input_indices") or ()}
    return halves.split(joint, passes, saved_values.choose(passes, free))


def needs_pytorchs_partitioner(graph: fx.Graph) -> bool:
    """Returns whether the user set a memory budget, or the graph is more than tensors' arithmetic.

    Ours knows nothing of objects, effect tokens, subgraphs or writes in the backward pass.
    """

    def is_special(node: fx.Node) -> bool:
        if node.op == "placeholder":
            return not isinstance(example(node), (torch.Tensor, int, NoneType, *SYMBOLIC))
        if node.target is aten.copy_.default:
            return markers.is_in_backward(node)
        is_annotated = "custom" in node.meta or "memory_budget" in node.meta
        return is_annotated or isinstance(node.target, _torch.HigherOrderOperator)

    return functorch_config.activation_memory_budget != 1 or any(map(is_special, graph.nodes))


def _save_between_checkpoints(graph: fx.Graph) -> None:
    """Saves what one checkpoint hands to a later one, which would otherwise recompute both."""
    numbers = {x: x.meta["ac_graph_id"] for x in graph.nodes if "ac_graph_id" in x.meta}
    recomputed = {x for x in numbers if saved_values.is_recomputed(x)}
    for node, number in numbers.items():
        if node in recomputed and any(x in recomputed and numbers[x] > number for x in node.users):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        node.meta["ac_graph_id"] = 0  # Or PyTorch would do the same to FSDP's all-gathers.


def _assert_once(graph: fx.Graph) -> None:
    """Pins each assertion to one pass. The partitioner would copy it to each that has its input."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_async.msg):
        is_late = markers.is_in_backward(node)
        node.meta["partitioner_tag"] = "must_be_in_backward" if is_late else "must_be_in_forward"
        node.meta.pop("recompute", None)


def _eliminate_common_subexpressions(graph: fx.Graph) -> None:
    """Merges equal nodes, so that no value is saved twice. Outputs keep their own memory."""
    returned = {views_under(x)[0] for x in graph.output_node().all_input_nodes}
    first: dict[tuple[object, bool, str], fx.Node] = {}
    for node in [*graph.nodes]:
        schema = _torch.schema_of(node.target)
        if schema and schema.is_mutable:
            first.clear()
        elif node.op == "call_function" and views_under(node)[0] not in returned:
            if is_random(node) or not (schema or node.target is operator.getitem):
                continue
            # A checkpoint repeats forward nodes on purpose, so the passes are kept apart.
            is_late = node.meta.get("partitioner_tag") == "must_be_in_backward"
            earlier = first.setdefault((node.target, is_late, repr((node.args, node.kwargs))), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _save_inputs_of_selections(graph: fx.Graph) -> None:
    """Forces the input of `amax`, `median` and the like to be saved, not recomputed.

    The gradient of `x.amax()` compares `x` with the result. A recomputed `x` might be rounded
    differently, and then no element would be equal to it.
    """

    def source(node: fx.Node) -> fx.Node:
        while viewed(node) or operator_of(node) in _VALUE_PRESERVING:
            node = viewed(node) or node.all_input_nodes[0]
        return node

    def candidates(result: fx.Node) -> Iterable[fx.Node]:
        call = result.all_input_nodes[0] if result.target is operator.getitem else result
        return map(source, call.all_input_nodes) if operator_of(call) in _SELECTIONS else ()

    for node in graph.nodes:
        if node.target not in _COMPARISONS:
            continue
        for x, result in itertools.permutations(map(source, node.all_input_nodes), 2):
            is_in_forward = x.meta.get("partitioner_tag") != "must_be_in_backward"
            if x in candidates(result) and is_in_forward and example(x).is_floating_point():
                x.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _mark_recomputation(graph: fx.Graph) -> None:
    """Makes the backward pass redo FSDP's all-gathers and random draws, instead of saving them.

    The same goes for views, casts and pointwise results of such values alone. Saving one of those
    would keep a whole weight, or a whole dropout mask, in memory until the backward pass. A
    cast to float8 also reads a scale, which comes from the weight's maximum and may be saved.
    """
    recomputed: set[fx.Node] = set()
    scales: set[fx.Node] = set()
    for node in graph.nodes:
        is_cheap = viewed(node) or is_pointwise(node) or node.target is aten._to_copy.default
        operands = [x for x in node.all_input_nodes if tensors_of(x)]
        others = [x for x in operands if x not in scales]
        is_maximum = node.target in (aten.max.default, aten.amax.default)
        if operands and (
            recomputed.issuperset(operands) if is_maximum else is_cheap and not others
        ):
            scales.add(node)
        elif (
            node.target is markers.DRAW
            or markers.is_fsdp_gather(node)
            or (is_cheap and any(map(markers.is_fsdp_gather, node.users)))  # a shard's cast
            or (is_cheap and others and recomputed.issuperset(others))
        ):
            recomputed.add(recompute(node))
        elif is_random(node) and "recompute" in node.meta:
            # PyTorch's own draws cannot be repeated from our seed.
            for result in (node, *(x for x in node.users if x.target is operator.getitem)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
