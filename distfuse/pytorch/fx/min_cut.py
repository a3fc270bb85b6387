"""Cuts a joint graph into a forward and a backward pass, saving as few bytes as it can."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from distfuse import _torch
from distfuse._torch import functorch_config, min_cut_partition
from distfuse.pytorch.fx import markers, rng
from distfuse.pytorch.fx.fx_meta import (
    aten,
    example,
    operator_of,
    tensors_of,
    viewed,
    views_under,
)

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
    """The forward pass gives `num_fwd_outputs` results, and then what it saves."""
    rng.functionalise(joint.graph)
    _mark_recomputation(joint.graph)
    _eliminate_common_subexpressions(joint.graph)
    _save_inputs_of_selections(joint.graph)
    _assert_once(joint.graph)
    with functorch_config.patch(
        cse=False
    ):  # its own way imports all of Inductor, which takes a second
        return tuple(min_cut_partition(joint, inputs, **options))


def _assert_once(graph: fx.Graph) -> None:
    """The partitioner would put an assertion into each pass that has its operands."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_async.msg):
        is_late = node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
        node.meta["partitioner_tag"] = "must_be_in_backward" if is_late else "must_be_in_forward"
        node.meta.pop("recompute", None)


def _eliminate_common_subexpressions(graph: fx.Graph) -> None:
    """So that nothing is saved twice. Outputs keep their own memory."""
    returned = {views_under(x)[0] for x in graph.output_node().all_input_nodes}
    first: dict[tuple[object, bool, str], fx.Node] = {}
    for node in [*graph.nodes]:
        schema, tags = _torch.schema_of(node.target), getattr(node.target, "tags", ())
        if schema and schema.is_mutable:
            first.clear()
        elif node.op == "call_function" and views_under(node)[0] not in returned:
            if torch.Tag.nondeterministic_seeded in tags or not (
                schema or node.target is operator.getitem
            ):
                continue
            # What a checkpoint computes again is a repeat on purpose.
            is_late = node.meta.get("partitioner_tag") == "must_be_in_backward"
            earlier = first.setdefault((node.target, is_late, repr((node.args, node.kwargs))), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)


def _save_inputs_of_selections(graph: fx.Graph) -> None:
    """The gradient of `x.amax()` looks for the result in `x`. Computed again, `x` might round
    otherwise, and hold it nowhere."""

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
    """Masks and gathered weights are made again, as is what follows from them alone and cheaply."""
    recomputed: set[fx.Node] = set()
    for node in graph.nodes:
        tags = getattr(node.target, "tags", ())
        is_cheap = (
            viewed(node) or torch.Tag.pointwise in tags or node.target is aten._to_copy.default
        )
        operands = [x for x in node.all_input_nodes if tensors_of(x)]
        if (
            node.target is markers.DRAW
            or markers.is_fsdp_gather(node)
            or (is_cheap and operands and recomputed.issuperset(operands))
        ):
            recomputed.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta.setdefault("ac_graph_id", 0)
        elif torch.Tag.nondeterministic_seeded in tags and "recompute" in node.meta:
            # PyTorch's own draws cannot be repeated from our seed.
            for result in (node, *(x for x in node.users if x.target is operator.getitem)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
