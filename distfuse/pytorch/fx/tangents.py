"""Gradients that never arrive, as for the logits beside a loss. Zeros for them are never stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from distfuse.pytorch.fx.fx_meta import example
from distfuse.pytorch.lower.lowering import aten


def replace_by_zeros(node: fx.Node) -> None:
    """The placeholder stays, unread."""
    if node.users:
        with node.graph.inserting_before(min(node.users)):
            zeros = node.graph.call_function(aten.zeros.default, ([],))  # its example has the shape
        zeros.meta["val"] = example(node)
        node.replace_all_uses_with(zeros)


def leaving_them_absent(compiled: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """The backward pass of a function of AOTAutograd's then gets None for them."""

    def run(*arguments: Any) -> Sequence[Any]:
        first = torch._C._autograd._get_sequence_nr()
        outputs = compiled(*arguments)
        for step in (getattr(x, "grad_fn", None) for x in outputs):
            if step is not None and step._sequence_nr() >= first and _takes_plain_tensors(step):
                step.set_materialize_grads(False)
                break
        return outputs

    return run


def _takes_plain_tensors(step: Any) -> bool:
    """AOTAutograd cannot take an absent DTensor apart."""
    return getattr(getattr(step, "_forward_cls", None), "maybe_subclass_metadata", True) is None


def for_any_absent(module: fx.GraphModule, build: Callable[[fx.GraphModule], Any]) -> Any:
    """A backward pass that builds a program for each set of tangents that are None."""
    placeholders = module.graph.find_nodes(op="placeholder")
    tangents = [k for k, node in enumerate(placeholders) if node.name.startswith("tangents")]
    programs: dict[tuple[int, ...], Any] = {}

    def without(absent: Sequence[int]) -> fx.GraphModule:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.output(graph.graph_copy(module.graph, copies))
        for k in absent:
            replace_by_zeros(copies[placeholders[k]])
        return fx.GraphModule(module, graph)

    def run(arguments: list[Any]) -> Any:
        absent = tuple(k for k in tangents if arguments[k] is None)
        if absent not in programs:
            programs[absent] = build(without(absent) if absent else module)
        return programs[absent](arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
