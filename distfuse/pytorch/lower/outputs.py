"""Splits a graph's outputs into what a program computes and the views that are taken afterwards.

An `FxProgram` gives each result a buffer of its own, but PyTorch expects outputs to alias each
other and the inputs as they do in eager. So the program computes only the base tensors, and a small
FX graph, the epilogue, takes the views of them and works out sizes and CPU scalars.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence
from typing import Any

from torch import fx

from distfuse.pytorch.fx.fx_meta import example, tensors_of, viewed
from distfuse.pytorch.lower import scalars


class Epilogue:
    """Makes the `outputs` from the arguments at the positions `kept`, and the program's `results`.

    The program also computes the `direct` nodes, even if they are views.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        graph: fx.Graph,
        outputs: Sequence[Any],
        direct: Container[fx.Node],
    ) -> None:
        self.kept: list[int] = []
        self.results: list[fx.Node] = []
        epilogue = fx.Graph()
        given, made = epilogue.placeholder("given"), epilogue.placeholder("made")
        placeholders = {x: k for k, x in enumerate(graph.find_nodes(op="placeholder"))}
        copies: dict[fx.Node, Any] = {}
        on_cpu = {*scalars.on_cpu(graph)}

        def copied(node: fx.Node) -> Any:
            if node in copies:
                return copies[node]
            if node in placeholders:
                copies[node] = epilogue.call_function(operator.getitem, (given, len(self.kept)))
                self.kept.append(placeholders[node])
            elif example(node) is None:
                copies[node] = None
            elif node in on_cpu or (node not in direct and (viewed(node) or not tensors_of(node))):
                copies[node] = epilogue.node_copy(node, copied)
            else:
                copies[node] = epilogue.call_function(operator.getitem, (made, len(self.results)))
                self.results.append(node)
            return copies[node]

        epilogue.output(fx.map_arg(tuple(outputs), copied))
        self.finish = fx.GraphModule(module, epilogue).forward
