"""Lets all matmuls that read one tensor in float8 share one maximum and one cast of it.

torchao casts an operand anew for each matmul, each time through another view: `x` in the forward
pass, and `x.view(-1, k)` in the backward pass. min_cut.py calls this pass, which moves the views
past the casts and drops those under a maximum:

    cast(view(x) * scale(max(abs(view(x)))))  ->  view(cast(x * scale(max(abs(x)))))

Common subexpression elimination then merges the copies. So one kernel writes the float8 tensor in
both layouts, and the forward pass saves the one that the backward pass needs.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from distfuse import _torch
from distfuse.pytorch.fx.fx_meta import aten, example, is_dense, is_pointwise, tensors_of
from distfuse.pytorch.fx.nodes import copy_into, erase_unused

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_REARRANGING = {
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default),
    *(aten.t.default, aten.transpose.int, aten.permute.default),
}


def share_casts(graph: fx.Graph) -> None:
    if not (casts := _casts(graph)):
        return
    for last in (*graph.find_nodes(op="call_function", target=aten.max.default), *casts):
        steps, views = _steps_to(last), list[fx.Node]()
        x = _only_operand(steps[0])
        while x and x.target in _REARRANGING and is_dense(example(x.all_input_nodes[0])):
            views.insert(0, x)
            x = x.all_input_nodes[0]
        if x and views:
            is_maximum = last.target is aten.max.default
            with graph.inserting_before(last):
                last.replace_all_uses_with(_applied(steps if is_maximum else steps + views, x))
    erase_unused(graph)


def save_casts(graph: fx.Graph) -> None:
    """Keeps the backward pass from repeating a cast, or the float64 arithmetic behind its scale.

    Checkpoints and FSDP still have theirs recomputed.
    """
    for cast in _casts(graph):
        operands = (x for step in _steps_to(cast) for x in step.all_input_nodes)
        scales = (x for x in operands if any(y.ndim == 0 for y in tensors_of(x)))
        for node in (cast, *scales):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _casts(graph: fx.Graph) -> list[fx.Node]:
    casts = graph.find_nodes(op="call_function", target=aten._to_copy.default)
    return [x for x in casts if example(x).dtype in _FLOAT8]


def _steps_to(last: fx.Node) -> list[fx.Node]:
    """Returns the chain of elementwise nodes that serve only the last, and that one."""
    steps = [last]
    while (x := _only_operand(steps[0])) and len(x.users) == 1 and _is_elementwise(x):
        steps.insert(0, x)
    return steps


def _only_operand(node: fx.Node) -> fx.Node | None:
    """Returns the node's one operand that is not a scalar, if there is just one."""
    operands = [x for x in node.all_input_nodes if any(y.ndim for y in tensors_of(x))]
    return operands[0] if len(operands) == 1 else None


def _is_elementwise(node: fx.Node) -> bool:
    keeps_layout = node.kwargs.get("memory_format", torch.preserve_format) is torch.preserve_format
    is_candidate = is_pointwise(node) or node.target is aten._to_copy.default
    return is_candidate and keeps_layout and _only_operand(node) is not None


def _applied(steps: Sequence[fx.Node], x: fx.Node) -> fx.Node:
    """Returns the result of copies of the steps, each of which takes that of the one before."""
    for step in steps:
        operands = {y: y for y in step.all_input_nodes} | {_only_operand(step) or x: x}
        source, x = example(x), copy_into(x.graph, step, operands)
        args, kwargs = fx.map_arg((x.args, x.kwargs), example)
        assert callable(x.target)
        with _torch.detect_fake_mode(source):
            x.meta["val"] = x.target(*args, **kwargs)
        x.meta.pop("tensor_meta", None)
    return x
