"""Finds the symbolic floats that kernels can take as arguments, such as `min(1, step / 100)`.

The IR's expressions are integers, so any other symbolic float is compiled in, and each new value
costs a plan.
"""

from __future__ import annotations

import torch
from torch import fx

from distfuse.pytorch.fx.fx_meta import aten, example, tensors_of

_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}


def is_operand_only(node: fx.Node) -> bool:
    """Returns whether the node is a symbolic float that tensors are only scaled or shifted by."""
    users = [x for x in node.users if x.op != "output" and tensors_of(x)]
    return isinstance(example(node), torch.SymFloat) and all(
        x.target in _ARITHMETIC and x.args[1] is node and not x.kwargs for x in users
    )


def computed_on_host(graph: fx.Graph) -> list[fx.Node]:
    """Returns such floats that a tensor operator reads, and that follow from the inputs alone."""
    known, found = set(graph.find_nodes(op="placeholder")), []
    for node in graph.nodes:
        is_number = isinstance(example(node), torch.SymInt | torch.SymFloat)
        is_of_numbers = is_number and not any(map(tensors_of, node.all_input_nodes))
        if node.op == "call_function" and is_of_numbers and known.issuperset(node.all_input_nodes):
            known.add(node)
            if any(map(tensors_of, node.users)) and is_operand_only(node):
                found.append(node)
    return found
