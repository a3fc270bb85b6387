"""Splits a joint graph into a forward and a backward graph, given the values that are saved.

min_cut.py calls it. The graphs follow AOTAutograd's convention: the forward one returns its
results, the saved tensors and the saved sizes, and the backward one takes those sizes, those
tensors and the tangents.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import find_symbol_binding_fx_nodes, free_symbols

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx.fx_meta import example
from distfuse.pytorch.fx.nodes import copy_into
from distfuse.pytorch.fx.sizes import SYMBOLIC

# This marks a tensor that an `autograd.Function` keeps without `save_for_backward`.
UNCHECKED = "saved_tensor_with_no_vc_check"


class Passes:
    """Tells which pass can compute each node of a joint graph. The lists keep its order."""

    def __init__(self, joint: fx.Graph, num_fwd_outputs: int) -> None:
        outputs = pytree.tree_leaves(joint.output_node().args)
        self.results, self.gradients = outputs[:num_fwd_outputs], outputs[num_fwd_outputs:]
        inputs = joint.find_nodes(op="placeholder")
        self.tangents = [x for x in inputs if x.name.startswith("tangents")]
        self.primals = [x for x in inputs if not x.name.startswith("tangents")]
        self.order = {x: k for k, x in enumerate(joint.nodes) if x.op != "output"}
        late = {*self.tangents}
        for node in self.order:
            if node in late or node.meta.get("partitioner_tag") == "must_be_in_backward":
                late.update((node, *node.users))
        self.late = [x for x in self.order if x in late]  # Only the backward pass can.
        self.early = [x for x in self.order if x not in late]
        self.early_effects, self.late_effects = map(_with_effects, (self.early, self.late))
        self.forward = self.needed_for([*self.primals, *self.results, *self.early_effects])

    def needed_for(self, roots: Iterable[Any], given: Container[fx.Node] = ()) -> list[fx.Node]:
        """Returns the nodes that compute the roots from the `given` ones."""
        found, pending = set[fx.Node](), [x for x in roots if isinstance(x, fx.Node)]
        while pending:
            if (node := pending.pop()) not in found and node not in given:
                found.add(node)
                pending += node.all_input_nodes
        return sorted(found, key=self.order.__getitem__)


def _with_effects(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Returns the calls that must run even if nothing reads them, such as writes and assertions."""
    calls = [x for x in nodes if x.op == "call_function"]
    samples = {x.target: x for x in calls}
    impure = {target for target, x in samples.items() if x.is_impure()}
    return [x for x in calls if x.target in impure]


def split(
    joint: fx.GraphModule, passes: Passes, saved: Collection[fx.Node]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Returns both graphs. The backward one recomputes whatever it needs that is not saved."""
    roots = [*passes.gradients, *passes.late_effects]
    backward = passes.needed_for(roots, {*saved, *passes.tangents})
    read = {*roots, *(x for node in backward for x in node.all_input_nodes)}
    values = sorted(read.intersection(saved), key=passes.order.__getitem__)
    tensors = [x for x in values if not isinstance(example(x), SYMBOLIC)]
    tensors.sort(key=lambda x: x.meta.get(UNCHECKED, False))
    sizes = _sizes(joint.graph, [*values, *passes.tangents])
    results = [*passes.results, *tensors, *sizes]
    forward = passes.needed_for([*results, *passes.early_effects], {*passes.primals})
    backward = _recomputing_late(passes, [x for x in backward if x not in sizes])
    descriptions = pytree.tree_leaves(joint.graph.output_node().meta.get("desc", []))
    count = len(passes.results)
    inputs = [*sizes, *tensors, *passes.tangents]
    return (
        _module(joint, passes.primals, forward, results, descriptions[:count]),
        _module(joint, inputs, backward, passes.gradients, descriptions[count:]),
    )


def _sizes(joint: fx.Graph, inputs: Sequence[fx.Node]) -> list[fx.Node]:
    """Returns the sizes among the backward pass's inputs, after all symbols that those mention."""
    values = {id(example(x)): example(x) for x in inputs if example(x) is not None}
    symbols = free_symbols([*values.values()])
    bindings = find_symbol_binding_fx_nodes(joint) if symbols else {}
    bound = [node for symbol, node in bindings.items() if symbol in symbols]
    return [*dict.fromkeys([*bound, *(x for x in inputs if isinstance(example(x), SYMBOLIC))])]


def _recomputing_late(passes: Passes, nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Moves each recomputed node down to its first use, so that its value is short-lived."""
    users = {x for tangent in passes.tangents for x in tangent.users}
    first = next((k for k, x in enumerate(nodes) if x in users), 0)
    ordered = dict.fromkeys(passes.order.keys() - nodes)
    start = len(ordered)
    for node in (*nodes[first:], *nodes[:first]):
        ordered.update(dict.fromkeys(passes.needed_for([node], ordered)))
    return [*ordered][start:]


def _module(
    joint: fx.GraphModule,
    inputs: Sequence[fx.Node],
    nodes: Sequence[fx.Node],
    outputs: Sequence[Any],
    descriptions: Sequence[Any],
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {x: graph.placeholder(x.name) for x in inputs}
    for node, copy in copies.items():
        copy.meta = node.meta
    for node in nodes:
        copies[node] = copy_into(graph, node, copies)
    graph.output(fx.map_arg(tuple(outputs), copies.__getitem__)).meta["desc"] = descriptions
    return _torch.module_without_code(joint, graph)
