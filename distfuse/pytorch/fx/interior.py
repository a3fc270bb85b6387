"""Finds the outputs of Dynamo's graph from which the graph computes other outputs.

The whole graph is one node for autograd. So the gradient that autograd has for such an output lacks
the part that flows through the graph, and a parallelised model refuses to show it.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from distfuse._torch import pytree
from distfuse.pytorch.fx.fx_meta import outputs_of


def interior_outputs(graph: fx.Graph) -> set[int]:
    """Returns their positions. A view of an output does not count, as autograd sees that link."""
    outputs = outputs_of(graph)
    memories = {x: _example(x).untyped_storage() for x in outputs if _is_end(x)}
    reached: dict[fx.Node, set[Any]] = {x: {memory} for x, memory in memories.items()}
    for node in reversed(graph.nodes) if len(memories) > 1 else ():
        if node in reached and _has_gradient(node):
            for operand in node.all_input_nodes:
                reached.setdefault(operand, set()).update(reached[node])
    return {k for k, x in enumerate(outputs) if x in memories and len(reached[x]) > 1}


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _has_gradient(node: fx.Node) -> bool:
    return any(
        isinstance(x, Tensor) and x.requires_grad for x in pytree.tree_leaves(_example(node))
    )


def _is_end(x: Any) -> bool:
    is_computed = isinstance(x, fx.Node) and x.op != "placeholder"
    return is_computed and isinstance(_example(x), Tensor) and _has_gradient(x)
