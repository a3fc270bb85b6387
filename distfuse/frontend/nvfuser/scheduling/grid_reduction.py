"""Splits a reduction that a schedule binds to the grid into two kernels.

No kernel waits for the whole grid. So each block of the user's kernel stores a partial result, and
a second kernel combines them. `planning.py` calls this before it makes the stages.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from distfuse.codegen.generate import generate
from distfuse.codegen.schedule import GRID, Binding
from distfuse.codegen.schedulers import can_schedule
from distfuse.codegen.segment import Segment
from distfuse.frontend.nvfuser.scheduling.scheduled_graph import ScheduledGraph
from distfuse.frontend.nvfuser.scheduling.tensor_view import TensorView
from distfuse.hardware import GpuSpec
from distfuse.ir.errors import ScheduleError
from distfuse.ir.graph import Node, Value, upstream
from distfuse.ir.ops.reduce import Partials, Reduce
from distfuse.planner import host_ir as h


def split_grid_reductions(graph: ScheduledGraph, outputs: Iterable[Value]) -> list[Value]:
    """Rewrites each grid reduction to go through partial results, and returns those."""
    found = (graph.tensor_of(node.results[0]) for node in upstream(outputs))
    tensors = [x for x in found if x and x.reduction and _on_grid(x)]
    partials = [_split(x) for x in tensors]
    for tensor, value in zip(tensors, partials):
        if follows_partials(value):
            raise ScheduleError(f"{tensor} cannot wait for another reduction across the grid")
    return partials


def follows_partials(value: Value) -> bool:
    return any(isinstance(node.op, Partials) for node in upstream(value.node.args))


def combine_kernel(segment: Segment, gpu: GpuSpec) -> h.Launch:
    """Generates the second kernel, which is scheduled automatically."""
    reductions = [node for node in segment.nodes if isinstance(node.op, Reduce)]
    only_combines = all(isinstance(node.args[0].node.op, Partials) for node in reductions)
    if not only_combines or not can_schedule(segment, gpu):
        raise ScheduleError(
            "only pointwise work on its results can follow a reduction across the grid, and "
            "several of those must be of one size"
        )
    return h.Launch(segment, generate(segment, gpu, follows=True))


def _on_grid(tensor: TensorView) -> Mapping[Binding, int]:
    loops = tensor.whole_nest().items()
    return {b: x.extent for x, b in loops if x.reduced and b in GRID and x.extent > 1}


def _split(tensor: TensorView) -> Value:
    assert tensor.reduction
    node, (parts, *others) = tensor.reduction.node, _on_grid(tensor).values()
    assert isinstance(node.op, Reduce)
    if others:
        raise ScheduleError(f"{tensor} reduces along several axes of the grid: merge them")
    first = Partials(node.op.combiner, node.op.dims, parts)
    (value,) = Node(first, node.args, node.origin, first.types(node.args[0].type)).results
    node.op, node.args = Reduce(first.combiner, (0,)), (value,)
    tensor.reduction = value
    return value
