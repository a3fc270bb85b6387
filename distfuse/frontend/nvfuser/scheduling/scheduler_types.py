"""Classifies a graph by the `SchedulerType` that nvFuser would give it.

This only answers `can_schedule` and its kin in `automatic.py`. It does not choose our own
scheduler.
"""

from __future__ import annotations

from collections.abc import Callable

from distfuse.codegen.matmul_operands import suits_tensor_cores
from distfuse.frontend.nvfuser.scheduling_enums import SchedulerType
from distfuse.ir.graph import Graph, Node, Value, upstream
from distfuse.ir.op import Opaque, View
from distfuse.ir.ops.copies import Update
from distfuse.ir.ops.library import Gemm
from distfuse.ir.ops.reduce import Reduce
from distfuse.ir.ops.views import Broadcast
from distfuse.ir.simplify import is_empty
from distfuse.planner import host_ir as h


def scheduler_type_of(graph: Graph) -> tuple[SchedulerType, str]:
    """Returns the type and the reason for it, which also explains why the others do not apply."""
    ops = [node.op for node in graph.nodes]
    if all(isinstance(op, View) for op in ops) or (
        graph.outputs and all(map(is_empty, graph.outputs))
    ):
        return SchedulerType.no_op, "the fusion computes nothing"
    if any(isinstance(op, Opaque) for op in ops):
        if all(isinstance(op, Opaque | View) for op in ops):
            return SchedulerType.expr_eval, "the fusion has only library calls"
        return SchedulerType.none, "the fusion has library calls among other ops"
    reductions = [node for node in graph.nodes if isinstance(node.op, Reduce)]
    if not reductions:
        return SchedulerType.pointwise, "the fusion has no reduction"
    written = (node.results[0] for node in graph.nodes if isinstance(node.op, Update))
    outside = upstream([*graph.outputs, *written], _is_in_a_variance)
    spread = (node.args[0] for node in outside if _stretches(node))
    if not any(isinstance(node.op, Reduce) for node in upstream(spread)):
        return SchedulerType.reduction, "the fusion reduces, and broadcasts no result back"
    inner = {n.args[0].ndim - 1 in n.op.dims for n in reductions if isinstance(n.op, Reduce)}
    if inner == {True}:
        return SchedulerType.inner_persistent, "the fusion normalises along its last axis"
    if inner == {False}:
        return SchedulerType.outer_persistent, "the fusion normalises along an outer axis"
    return SchedulerType.inner_outer_persistent, "the fusion reduces inner and outer axes"


def why_no_matmul(graph: Graph, fused: Callable[[], h.Program]) -> str:
    """Returns why the matmul scheduler does not apply, or "" if it does.

    It applies if the `fused` program has exactly one matmul kernel, and no library call.
    """
    if not any(isinstance(node.op, Gemm) for node in graph.nodes):
        return "the fusion has no matmul or linear"
    for node in graph.nodes:
        if isinstance(node.op, Opaque | Reduce) and not suits_tensor_cores(node):
            return f"{node.origin} is neither pointwise nor a matmul of fp16 or bf16 matrices"
    if call := next((step for step in fused().steps if isinstance(step, h.LibraryCall)), None):
        return f"the tensor cores cannot read the operands of {call.node.origin} in their layouts"
    if len(matmul_launches(fused())) != 1:
        return "its matmuls need several kernels"
    return ""


def matmul_launches(program: h.Program) -> list[h.Launch]:
    launches = (step for step in program.steps if isinstance(step, h.Launch))
    return [x for x in launches if any(isinstance(node.op, Gemm) for node in x.segment.nodes)]


def _is_in_a_variance(value: Value) -> bool:
    """Whether it is one of a variance's two passes, which to nvFuser are a single reduction."""
    node = value.node
    return isinstance(node.op, Reduce) and node.origin.call in ("var", "var_mean", "welford")


def _stretches(node: Node) -> bool:
    return (
        isinstance(node.op, Broadcast) and node.results[0].type.nbytes != node.args[0].type.nbytes
    )
