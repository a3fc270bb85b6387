"""Keeps the backward pass from reading an input that has been overwritten since the forward pass.

To save memory, the partitioner may save an input and recompute from it, where eager PyTorch saves a
result: `k` in place of `rsqrt(k)`. If `k` then changes, the gradients are wrong. So backend.py
calls `mark` before the partition, which makes saving such an input cost its size, and `save_copies`
after it, which saves a copy.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import fx

from distfuse import _torch
from distfuse.pytorch.fx.fx_meta import (
    aten,
    example,
    outputs_of,
    tensors_of,
    viewed,
    views_under,
)

_MARK = "may_be_overwritten"


def written_by(graph: fx.Graph) -> set[fx.Node]:
    """Returns the inputs that the graph writes to, or that AOTAutograd writes to on its behalf."""
    outputs = map(_without_subclass, graph.output_node().meta.get("desc") or ())
    afterwards = [x.mutated_input for x in outputs if isinstance(x, _torch.InputMutationAOTOutput)]
    inputs = graph.find_nodes(op="placeholder")
    return _copied_to(graph) | {
        x for x in inputs if _without_subclass(x.meta.get("desc")) in afterwards
    }


def _copied_to(graph: fx.Graph) -> set[fx.Node]:
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {node.args[0] for node in copies}


def _without_subclass(description: Any) -> Any:
    """Unwraps AOTAutograd's descriptor of a DTensor's local tensor to that of the DTensor."""
    while hasattr(description, "attr"):
        description = description.base
    return description


def mark(
    joint: fx.Graph, static: Collection[int], num_fwd_outputs: int, checked: Collection[int] = ()
) -> list[int]:
    """Marks the inputs that may be overwritten, and returns the `static` ones that are not marked.

    The static inputs are the parameters and buffers, which cost nothing to save. An input that has
    no gradient, such as a running statistic, may also be updated after this graph. Eager PyTorch
    allows that unless its own backward pass reads the input. The `checked` inputs are exempt from
    that, because a later write to them is an error.
    """
    inputs = joint.find_nodes(op="placeholder")
    gradients = outputs_of(joint)[num_fwd_outputs:]
    buffers = [x for x, gradient in zip(inputs, gradients) if gradient is None and tensors_of(x)]
    exposed = {*buffers} - {inputs[k] for k in checked}
    for node in written_by(joint).union(x for x in exposed if not _eager_reads_again(x)):
        node.meta[_MARK] = True
    return [k for k in static if not is_marked(inputs[k])]


def _eager_reads_again(node: fx.Node) -> bool:
    return any(
        user.meta.get("partitioner_tag") == "is_backward"
        or "recompute" in user.meta  # in a checkpoint
        or (viewed(user) is node and _eager_reads_again(user))
        for user in node.users
    )


def is_marked(node: fx.Node) -> bool:
    return _MARK in node.meta


def save_copies(forward: fx.GraphModule, backward: fx.GraphModule, num_fwd_outputs: int) -> None:
    """Makes the forward graph save copies of the marked inputs and of their views.

    An input that the backward pass writes to is still saved as itself.
    """
    graph, output = forward.graph, forward.graph.output_node()
    targets = {node.name for node in _copied_to(backward.graph)}
    results = outputs_of(graph)
    first_write = min(graph.find_nodes(op="call_function", target=aten.copy_.default) or [output])
    for k, x in enumerate(results[num_fwd_outputs:], num_fwd_outputs):
        if tensors_of(x) and is_marked(views_under(x)[0]) and x.name not in targets:
            with graph.inserting_before(first_write):
                results[k] = graph.call_function(aten.clone.default, (x,))
            with _torch.detect_fake_mode(example(x)):
                results[k].meta["val"] = example(x).clone()
    output.args = (tuple(results),)
    forward.recompile()
