"""Finds the floats that kernels can take as arguments, such as `min(1, step / 100)`.

The IR's expressions are integers, so any other symbolic float is compiled in, and each new value
costs a plan. A float that is itself an input comes from Dynamo as a tensor on the CPU.
"""

from __future__ import annotations

import torch
from torch import fx

from distfuse.pytorch.fx.fx_meta import (
    aten,
    device_of,
    example,
    is_native,
    is_pointwise,
    is_random,
    tensors_of,
)

_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
_CONVERSIONS = {
    aten._to_copy.default,
    aten.scalar_tensor.default,
    torch.ops.prims.convert_element_type.default,
}
_CPU = torch.device("cpu")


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


def on_cpu(graph: fx.Graph) -> list[fx.Node]:
    """Returns the CPU scalars of a GPU's graph that follow from its inputs alone.

    The host computes them, and kernels take them as numbers. It returns none if an operator needs
    one as a tensor.
    """
    if (device := device_of(graph)) == _CPU:
        return []
    known = {x for x in graph.find_nodes(op="placeholder") if not tensors_of(x)}
    found = []
    for node in graph.nodes:
        if is_native(x := example(node), _CPU) and x.ndim == 0:
            is_derived = _is_elementwise(node) and known.issuperset(node.all_input_nodes)
            if node.op == "placeholder" or is_derived:
                known.add(node)
                found.append(node)
    readers = (x for node in found for x in node.users if x not in known and x.op != "output")
    return (
        found if all(_is_elementwise(x) and is_native(example(x), device) for x in readers) else []
    )


def _is_elementwise(node: fx.Node) -> bool:
    return node.target in _CONVERSIONS or (is_pointwise(node) and not is_random(node))
