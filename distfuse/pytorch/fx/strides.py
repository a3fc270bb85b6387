"""Handles `as_strided` and related operators, which address a tensor's storage directly.

A plan keeps values, and lays them out as it likes. It can serve such a call only from a dense
tensor that holds every element addressed, since a copy of that has the original's layout. So before
the partition, `x[:, ::2].as_strided(...)` is rewritten to read from `x`. If that is impossible,
backend.py leaves the graph to eager PyTorch.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.pytorch.fx.fx_meta import aten, example, is_dense, operator_of, views_under
from distfuse.pytorch.fx.partition import overwritten

_READS = (aten.as_strided, aten.as_strided_copy)
_FACTORIES = (aten.empty_strided, aten.new_empty_strided)


def addresses_storage(node: fx.Node) -> bool:
    is_strided_op = operator_of(node) in (*_READS, aten.as_strided_scatter)
    return is_strided_op and not is_reshape(node)


def is_reshape(node: fx.Node) -> bool:
    """Returns whether an `as_strided` is just a reshape, as in some of PyTorch's decompositions."""
    if node.target is not aten.as_strided.default or offset_of(node) is not None:
        return False
    x, y = example(node.all_input_nodes[0]), example(node)
    if x.is_contiguous() and y.is_contiguous():
        return bool(x.numel() == y.numel())
    strides = zip(x.shape, x.stride(), y.stride())
    return bool(x.shape == y.shape) and all(n == 1 or old == new for n, old, new in strides)


def offset_of(node: fx.Node) -> Any:
    """Returns the call's `storage_offset` argument. None means the operand's own offset."""
    return next(iter(node.args[offset_position(node) :]), node.kwargs.get("storage_offset"))


def offset_position(node: fx.Node) -> int:
    return 3 if operator_of(node) in _READS else 4


def makes_gaps(node: fx.Node) -> bool:
    return operator_of(node) in _FACTORIES and not is_dense(example(node))


def may_overlap(x: Tensor) -> bool:
    """Returns whether two elements may share an address, as in the windows of `unfold`."""
    if x.layout is not torch.strided or x.is_nested:
        return False
    if not all(isinstance(n, int) for n in (*x.shape, *x.stride())):
        return False  # AOTAutograd never copies symbolic strides
    span = 0
    for step, n in sorted(zip(x.stride(), x.shape)):
        if n > 1 and step <= span:
            return True
        span += (n - 1) * step
    return False


def read_from_dense_tensors(graph: fx.Graph) -> fx.Node | None:
    """Rewrites each call that needs it. Returns one that no dense tensor can serve, if any."""
    calls: list[fx.Node] = [*filter(addresses_storage, graph.nodes)]
    if not calls:
        return None
    # Tracing replaces a write by a new tensor, which has lost the gaps and offset of the old one.
    written = [*map(example, overwritten.written_by(graph))]
    if any(map(makes_gaps, graph.nodes)) or any(
        not is_dense(x) or x.storage_offset() != 0 for x in written
    ):
        return calls[0]
    for node in calls:
        operand, position = node.all_input_nodes[0], offset_position(node)
        x, offset = example(operand), offset_of(node)
        size, stride, start = fx.map_arg((*node.args[position - 2 : position], offset), example)
        start = x.storage_offset() if offset is None else start
        if _holds(x, size, stride, start):
            if offset is not None:
                int(x.storage_offset())  # a guard, since lowering subtracts it as a constant
            continue
        owner = views_under(operand)[0]
        if not (operator_of(node) in _READS and example(owner).dtype == x.dtype):
            return node
        if not _holds(example(owner), size, stride, start):
            return node
        offset = int(x.storage_offset()) if offset is None else offset
        node.args = (owner, *node.args[1:position], offset)
        node.kwargs = {}
    return None


def _holds(x: Tensor, size: Any, stride: Any, start: Any) -> bool:
    """Returns whether `x` is dense and contains every element of this strided view.

    Comparing symbolic sizes leaves guards, so the answer holds for every call of the graph.
    """
    if math.prod(size) == 0:
        return True
    last = start + sum((n - 1) * step for n, step in zip(size, stride))
    first = x.storage_offset()
    return bool(is_dense(x) and first <= start and last < first + x.numel())


def _inputs_addressed(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Maps each call that addresses the storage of an input to that input."""
    calls = filter(addresses_storage, graph.nodes)
    owners = {node: views_under(node.all_input_nodes[0])[0] for node in calls}
    return {node: x for node, x in owners.items() if x.op == "placeholder"}


def depends_on_input_offsets(graph: fx.Graph) -> bool:
    """Returns whether the graph is right only for inputs with the traced storage offsets."""
    calls = graph.nodes if overwritten.written_by(graph) else _inputs_addressed(graph)
    return any(addresses_storage(node) and offset_of(node) is not None for node in calls)


def offsets_of(arguments: Any) -> list[int | torch.SymInt]:
    return [
        x.storage_offset() for x in arguments if isinstance(x, Tensor) and x.layout is torch.strided
    ]
