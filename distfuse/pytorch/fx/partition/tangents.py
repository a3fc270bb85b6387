"""Specialises a backward graph for the tangents (output gradients) that really arrive.

A model often has outputs that the loss ignores, such as the logits. Autograd would fill a tensor
with zeros for each of their tangents. Instead they arrive as None, and `BackwardPrograms` builds
one program for each set of absent tangents, in which those zeros are constants and never stored.
Both backend.py and autograd/backward.py run their backward passes through it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, Generic, TypeVar

from torch import fx

from distfuse import _torch
from distfuse.pytorch.fx.fx_meta import aten, example
from distfuse.pytorch.fx.nodes import duplicate

P = TypeVar("P")


class BackwardPrograms(Generic[P]):
    """The programs that have been built from one backward graph, by the tangents that they lack."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._programs: dict[Hashable, P] = {}

    def get(self, absent: frozenset[str], build: Callable[..., P], *options: Hashable) -> P:
        """Returns the program for a pass without the tangents named in `absent`.

        A new one is `build(graph, *options)`, where `graph` is a private copy of the backward graph
        with zeros in place of those placeholders.
        """
        key = absent, options
        if key not in self._programs:
            self._programs[key] = build(_with_zeros_for(absent, self._graph), *options)
        return self._programs[key]


def _with_zeros_for(absent: Set[str], original: fx.Graph) -> fx.Graph:
    graph = duplicate(original)
    for node in graph.find_nodes(op="placeholder"):
        if node.name not in absent:
            continue
        if node.users:
            with graph.inserting_before(min(node.users)):
                zeros = graph.call_function(aten.zeros.default, ([],))
            zeros.meta["val"] = example(node)  # Lowering takes the shape from here.
            node.replace_all_uses_with(zeros)
        graph.erase_node(node)
    return graph


def positions(graph: fx.Graph) -> dict[str, int]:
    """Returns the position of each tangent among a backward graph's placeholders, by its name."""
    placeholders = enumerate(graph.find_nodes(op="placeholder"))
    return {node.name: k for k, node in placeholders if node.name.startswith("tangents")}


def remove_absent(arguments: list[Any], tangents: Mapping[str, int]) -> frozenset[str]:
    """Takes the tangents that are None out of the arguments, and returns their names."""
    absent = [name for name, k in tangents.items() if arguments[k] is None]
    for name in reversed(absent):
        del arguments[tangents[name]]
    return frozenset(absent)


def leaving_them_absent(compiled: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """Wraps a function from AOTAutograd, so that its backward pass gets None instead of zeros."""

    def run(*arguments: Any) -> Sequence[Any]:
        first = _torch.next_sequence_nr()
        outputs = compiled(*arguments)
        if (node := node_behind(outputs, first)) is not None:
            node.set_materialize_grads(False)
        return outputs

    return run


def node_behind(outputs: Iterable[Any], first: int) -> Any:
    """Returns AOTAutograd's node, from among those whose sequence numbers start at `first`.

    An output that is a view has nodes of its own before that. A function of DTensors gives None,
    since AOTAutograd cannot take an absent tangent apart.
    """
    nodes = [getattr(x, "grad_fn", None) for x in outputs]
    for node in nodes:
        if node is not None and _torch.sequence_nr(node) >= first:
            if _torch.is_aot_node_of_plain_tensors(node):
                return node
            nodes += (earlier for earlier, _ in node.next_functions)
    return None
