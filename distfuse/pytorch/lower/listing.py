"""Prints an FX graph as text that is equal on all ranks that run the same program.

program.py makes a definition's digest from it, which the desync check compares. That takes far less
time than lowering the graph, and needs no values for its symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx import markers

_PRINTABLE = (int, float, complex, str, torch.dtype, torch.memory_format, Sharding)


def listing(graph: fx.Graph, known: Mapping[fx.Node, Any], results: list[fx.Node]) -> str:
    """The `known` nodes are attributes that never change.

    It leaves out what may differ between ranks: names, addresses, and the indices of devices.
    """
    numbers = {node: k for k, node in enumerate(graph.nodes)}

    def show(x: Any) -> str:
        if isinstance(x, fx.Node):
            return f"%{numbers[x]}"
        if isinstance(x, torch.device):
            return x.type
        if isinstance(x, torch.Tensor):
            return str(x.item())
        return str(x) if isinstance(x, _PRINTABLE) else type(x).__name__

    def line(node: fx.Node) -> str:
        if node.op != "call_function":
            return show(known.get(node))
        args: Any = node.args
        if node.target is markers.ANNOTATE:
            args = args[0], str(markers.spec_of(args[1]).op)
        name = getattr(node.target, "__name__", type(node.target).__name__)
        return f"{name}{fx.node.map_aggregate((args, node.kwargs), show)}"

    return "\n".join([*map(line, graph.nodes), *map(show, results)])
