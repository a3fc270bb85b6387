"""Cuts a joint graph into a forward and a backward pass, saving as few bytes as it can."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import detect_fake_mode
from torch.utils.checkpoint import CheckpointPolicy

from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import (
    device_of,
    example,
    operator_of,
    tensors_of,
    viewed,
    views_under,
)
from distfuse.pytorch.lower.lowering import aten

_IS_NORMAL = {
    aten.rand.default: False,
    aten.rand_like.default: False,
    aten.randn.default: True,
    aten.randn_like.default: True,
}
_COMPARISONS = {op.Tensor for op in (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)}
# Each element of the result is one of the first operand's, but for its type or sign.
_PASSING_ON = {aten._to_copy, aten.abs, aten.clone, aten.gather, markers.ANNOTATE.overloadpacket}
_PICKING = {
    *(aten.amax, aten.amin, aten.max, aten.min, aten.median, aten.nanmedian, aten.kthvalue),
    *(aten.topk, aten.sort, aten.scatter_reduce, aten.index_reduce),
}


def cut(joint: fx.GraphModule, inputs: Any, **options: Any) -> tuple[fx.GraphModule, ...]:
    """The forward pass gives `num_fwd_outputs` results, and then what it saves."""
    draw_from_one_generator(joint.graph)
    _mark_recomputation(joint.graph)
    _merge_repeats(joint.graph)
    _save_what_is_searched(joint.graph)
    _assert_once(joint.graph)
    with config.patch(cse=False):  # its own way imports all of Inductor, which takes a second
        return min_cut_rematerialization_partition(joint, inputs, **options)


def _assert_once(graph: fx.Graph) -> None:
    """The partitioner would put an assertion into each pass that has its operands."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_async.msg):
        is_late = node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
        node.meta["partitioner_tag"] = "must_be_in_backward" if is_late else "must_be_in_forward"
        node.meta.pop("recompute", None)


def _merge_repeats(graph: fx.Graph) -> None:
    """So that nothing is saved twice. Outputs keep their own memory."""
    returned = {views_under(x)[0] for x in graph.output_node().all_input_nodes}
    first: dict[tuple[object, bool, str], fx.Node] = {}
    for node in [*graph.nodes]:
        schema, tags = getattr(node.target, "_schema", None), getattr(node.target, "tags", ())
        if schema and schema.is_mutable:
            first.clear()
        elif node.op == "call_function" and views_under(node)[0] not in returned:
            if torch.Tag.nondeterministic_seeded in tags or not (
                schema or node.target is operator.getitem
            ):
                continue
            # What a checkpoint computes again is a repeat on purpose.
            is_late = node.meta.get("partitioner_tag") == "must_be_in_backward"
            twin = first.setdefault((node.target, is_late, repr((node.args, node.kwargs))), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


def _save_what_is_searched(graph: fx.Graph) -> None:
    """The gradient of `x.amax()` looks for the result in `x`. Computed again, `x` might round
    otherwise, and hold it nowhere."""

    def source(node: fx.Node) -> fx.Node:
        while viewed(node) or operator_of(node) in _PASSING_ON:
            node = viewed(node) or node.all_input_nodes[0]
        return node

    def candidates(result: fx.Node) -> Iterable[fx.Node]:
        call = result.all_input_nodes[0] if result.target is operator.getitem else result
        return map(source, call.all_input_nodes) if operator_of(call) in _PICKING else ()

    for node in graph.nodes:
        if node.target not in _COMPARISONS:
            continue
        for x, result in itertools.permutations(map(source, node.all_input_nodes), 2):
            is_in_forward = x.meta.get("partitioner_tag") != "must_be_in_backward"
            if x in candidates(result) and is_in_forward and example(x).is_floating_point():
                x.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def draw_from_one_generator(graph: fx.Graph) -> None:
    """Random numbers become functions of a seed."""
    device = device_of(graph)
    draws = [node for node in graph.nodes if node.target in _IS_NORMAL and _can_draw(node, device)]
    if not draws:
        return
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        state = graph.call_function(markers.GENERATOR, (len(draws),), {"device": device})
        words = [graph.call_function(operator.getitem, (state, k)) for k in range(2)]
    with detect_fake_mode(example(draws[0])):  # type: ignore[union-attr]
        state.meta["val"] = markers.GENERATOR(len(draws), device=device)
    for word, fake in zip(words, example(state)):
        word.meta["val"] = fake
    for step, node in enumerate(draws):
        size = node.args[0] if isinstance(node.args[0], list | tuple) else example(node).shape
        node.args = (*words, step, _IS_NORMAL[node.target], list(size), example(node).dtype)
        node.target, node.kwargs = markers.DRAW, {}


def _can_draw(node: fx.Node, device: torch.device) -> bool:
    x = example(node)
    has_sizes = isinstance(node.args[0], list | tuple) or all(type(n) is int for n in x.shape)
    return has_sizes and x.device == device and x.dtype in (torch.float32, torch.float64)


def _mark_recomputation(graph: fx.Graph) -> None:
    """Masks and gathered weights are made again, as is what follows from them alone and cheaply."""
    transient: set[fx.Node] = set()
    for node in graph.nodes:
        tags = getattr(node.target, "tags", ())
        is_cheap = (
            viewed(node) or torch.Tag.pointwise in tags or node.target is aten._to_copy.default
        )
        operands = [x for x in node.all_input_nodes if tensors_of(x)]
        if (
            node.target is markers.DRAW
            or markers.is_transient(node)
            or (is_cheap and operands and transient.issuperset(operands))
        ):
            transient.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta.setdefault("ac_graph_id", 0)
        elif torch.Tag.nondeterministic_seeded in tags and "recompute" in node.meta:
            # PyTorch's own draws cannot be repeated from our seed.
            for result in (node, *(x for x in node.users if x.target is operator.getitem)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
