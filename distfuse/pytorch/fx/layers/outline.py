"""Finds equal layers in Dynamo's graph, and replaces each by a call of one shared `Layer`.

A candidate is the run of nodes that one call of a module made, or a checkpoint. Two runs are equal
if they apply the same operators, constants and source lines to inputs of the same shapes. Runs
without an equal are split into the calls of their submodules, which become candidates in turn.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from distfuse import _torch
from distfuse.pytorch.fx.fx_meta import graphs_in, is_dense
from distfuse.pytorch.fx.layers.layer import Layer, call, kind_of

_MIN_NODES = 6  # Fewer are traced as quickly as an opaque call.
_LITERALS = (bool, int, float, complex, str, NoneType, EllipsisType, torch.dtype, torch.device)


def outline(module: fx.GraphModule) -> None:
    """Changes the module in place. It can still be run in eager PyTorch."""
    graph = module.graph
    graphs = (x.graph for x in graphs_in(module))
    if any(_sees_into_layers(node) for x in graphs for node in x.nodes):
        return
    groups = [group for nodes in _stretches(graph) for group in _equal_runs(module, nodes)]
    for number, runs in enumerate(groups):
        # Replacing a run changes the inputs of later ones, so those are read at the last moment.
        module.add_module(name := f"outlined_layer_{number}", _Run(module, runs[0]).as_layer())
        for nodes in runs:
            _Run(module, nodes).replace_by_call(name)
    if groups:
        module.recompile()


def _sees_into_layers(node: fx.Node) -> bool:
    """Returns whether the call depends on how its operands were made, or on memory around them."""
    name = getattr(node.target, "__name__", node.target)
    is_strided = node.op.startswith("call") and "as_strided" in str(name)
    return is_strided or node.target in _torch.ops_that_reach_into_autograd()


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _stretches(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Splits the graph's calls where it switches a global setting that tracing.py does not know."""
    calls = (x for x in graph.nodes if x.op.startswith("call") and x.target is not _torch.log_usage)
    return (list(nodes) for between, nodes in itertools.groupby(calls, _is_switch) if not between)


def _is_switch(node: fx.Node) -> bool:
    """Returns whether the node is there for its effect on anything but tensors and `Modes`."""
    if _value(node) is not None or node.target in _torch.grad_and_autocast_switches():
        return False
    return all(_value(x) is None for x in node.all_input_nodes)


def _equal_runs(module: fx.GraphModule, nodes: list[fx.Node]) -> Iterator[list[list[fx.Node]]]:
    """Yields groups of equal runs, with those of the outermost modules first."""
    runs, depth = [nodes], 0
    while runs:
        lengths = collections.Counter(map(len, runs))
        groups = collections.defaultdict[Hashable, list[list[fx.Node]]](list)
        for run in runs:
            key = _Run(module, run).key() if lengths[len(run)] > 1 else None
            groups[key or run[0]].append(run)
        yield from (group for group in groups.values() if len(group) > 1)
        rest = (group[0] for group in groups.values() if len(group) == 1)
        runs, depth = [part for run in rest for part in _parts(run, depth)], depth + 1


def _parts(run: list[fx.Node], depth: int) -> Iterator[list[fx.Node]]:
    """Yields the runs that the module calls at this depth made, and the checkpoints beside them."""

    def maker(node: fx.Node) -> Hashable:
        calls = [*node.meta.get("nn_module_stack", ())]
        if node.target is _torch.tag_activation_checkpoint:
            calls.append(node)
        return calls[depth] if depth < len(calls) else None

    return (list(part) for name, part in itertools.groupby(run, maker) if name is not None)


class _Run:
    """Consecutive calls in a graph, with the values that enter and leave them."""

    def __init__(self, module: fx.GraphModule, nodes: list[fx.Node]) -> None:
        self._module = module
        # A tuple cannot leave a layer, so the nodes that take it apart belong to the run.
        items = (x for node in nodes if _is_sequence(node) for x in node.users)
        inside = dict.fromkeys([*nodes, *(x for x in items if x.target is operator.getitem)])
        self._nodes, self._last = [*inside], nodes[-1]
        operands = dict.fromkeys(x for y in inside for x in y.all_input_nodes if x not in inside)
        self._bodies = {x: body for x in operands if (body := _body(module, x))}
        inputs = (x for x in operands if x not in self._bodies)
        self._inputs = sorted(inputs, key=lambda x: not isinstance(_value(x), Tensor))
        self._outputs = [x for x in inside if any(user not in inside for user in x.users)]

    def key(self) -> Hashable | None:
        """Returns what equal runs have in common, or None if this one must stay in the graph."""
        size = len(self._nodes) + sum(len(x.graph.nodes) for x in self._bodies.values())
        inputs = [*map(_value, self._inputs)]
        if (
            size < _MIN_NODES
            or not any(map(_is_strided, inputs))
            or not all(_is_strided(x) or isinstance(x, torch.SymInt) for x in inputs)
            or not self._outputs
            or has_free_unbacked_symbols(
                [*inputs, *filter(_is_strided, map(_value, self._outputs))]
            )
            or not all(map(_can_be_output, self._outputs))
        ):
            return None
        code = _code(self._module, [*self._inputs, *self._bodies, *self._nodes], len(inputs))
        return code and (code, *map(kind_of, inputs), *map(self._nodes.index, self._outputs))

    def as_layer(self) -> Layer:
        graph = fx.Graph()
        copies = {x: graph.placeholder(f"input_{k}") for k, x in enumerate(self._inputs)}
        for node in (*self._bodies, *self._nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[x] for x in self._outputs))
        return Layer(fx.GraphModule(self._module, graph))

    def replace_by_call(self, name: str) -> None:
        graph = self._module.graph
        with graph.inserting_before(self._last):
            results = graph.call_function(call, (graph.get_attr(name), *self._inputs))
            results.meta["stack_trace"] = self._last.stack_trace
            for k, output in enumerate(self._outputs):
                item = graph.call_function(operator.getitem, (results, k))
                output.replace_all_uses_with(item, propagate_meta=True)
        for node in reversed(self._nodes):
            graph.erase_node(node)


def _is_sequence(node: fx.Node) -> bool:
    return isinstance(_value(node), tuple | list)


def _is_strided(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested


def _can_be_output(node: fx.Node) -> bool:
    """Returns whether later nodes trace alike if they get a new tensor with the same strides."""
    if not _is_strided(x := _value(node)):
        return False
    if getattr(x, "constant", None) is not None:  # They may read the number while tracing.
        return all(user.op == "output" for user in node.users)
    return is_dense(x) or not _torch.version_of(x)  # A write's gradient needs a dense base.


def _body(module: fx.GraphModule, node: fx.Node) -> fx.GraphModule | None:
    """Returns the graph that the node names, such as that of a checkpoint."""
    found = operator.attrgetter(str(node.target))(module) if node.op == "get_attr" else None
    return found if isinstance(found, fx.GraphModule) else None


def _code(module: fx.GraphModule, nodes: Sequence[fx.Node], inputs: int) -> Hashable | None:
    """Describes what the nodes compute from the first `inputs` of them, or None if it cannot."""
    places = {node: k for k, node in enumerate(nodes)}

    def spelled(x: Any) -> str:
        if isinstance(x, fx.Node):
            return f"%{places[x]}"
        return repr(x) if type(x) in _LITERALS else f"@{id(x)}"

    lines: list[Hashable] = []
    for node in nodes[inputs:]:
        line: Hashable | None = None
        if body := _body(module, node):
            # A selective checkpoint's policy may count its calls.
            if "_checkpoint_context_fn" not in body.meta:
                line = _code(
                    body, [*body.graph.nodes], len(body.graph.find_nodes(op="placeholder"))
                )
        elif _can_be_hidden(node):
            arguments = repr(fx.node.map_aggregate((node.args, node.kwargs), spelled))
            source = (node.stack_trace or "").rpartition('File "')[2]
            line = node.op, node.target, arguments, source, node.meta.get("recompute")
        if line is None:
            return None
        lines.append(line)
    return tuple(lines)


def _can_be_hidden(node: fx.Node) -> bool:
    """Returns False for the nodes that AOTAutograd's own passes or caches have to see."""
    if node.op == "output":
        return True
    if node.op not in ("call_function", "call_method") or _is_switch(node):
        return False
    if isinstance(node.target, _torch.HigherOrderOperator):
        return node.target in (_torch.tag_activation_checkpoint, _torch.autograd_function_apply)
    return not ("unbacked_bindings" in node.meta or isinstance(_value(node), torch.SymFloat))
