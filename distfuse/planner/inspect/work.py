"""Counts what a kernel or a library call does, and says how long that takes within a whole step.

The rates that choose between plans (cost_model.py) are those of a kernel on its own. In a training
run the GPU is at its power limit, and most kernels are not ideal. The shares here are fitted to
whole steps on an H200 and an H100, by kind of op, and `benchmarks/estimates.py` checks them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from distfuse.cost_model import arithmetic_time, launch_time, memory_time
from distfuse.hardware import GpuSpec
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Node, Value
from distfuse.ir.op import Evaluate, Pointwise
from distfuse.ir.ops.attention.flash import Flash
from distfuse.ir.ops.attention.library import LibraryAttention, LibraryAttentionBackward
from distfuse.ir.ops.attention.op import AttentionPass
from distfuse.ir.ops.attention.seeded import SeededPass
from distfuse.ir.ops.fallback import Fallback
from distfuse.ir.ops.indexing import Gather, Scatter
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.ragged import SetRows
from distfuse.ir.ops.random import Random
from distfuse.ir.ops.views import Permute, Reshape, Slice
from distfuse.ir.tensor_type import TensorType
from distfuse.planner import host_ir as h

MATMULS, ATTENTION, CONVOLUTIONS = "matmuls", "attention", "convolutions"
MEMORY_BOUND = "memory-bound kernels"

# The shares of the cost model's rates that a step sustains.
_ARITHMETIC, _MEMORY = 0.96, 0.85
_ATEN_MEMORY = 1 / 3  # of that, for PyTorch's kernel of an op that we have no rule for
_DRAW = 110  # the time of a random number, in float32 FLOPs

# The host's microseconds. They differ by a factor of two between machines.
_LAUNCH, _LIBRARY_CALL, _CUDNN_CALL, _COLLECTIVE, _ALLOCATION = 13, 34, 60, 40, 3
_CALL, _INPUT, _GRADIENT = 500, 7, 15  # Dynamo's guards and autograd

_ATTENTION_OPS = AttentionPass | Flash | LibraryAttention | LibraryAttentionBackward | SeededPass


class Work(NamedTuple):
    kind: str
    flops: int
    time: float  # in microseconds


def work_of(step: h.Launch | h.LibraryCall, evaluate: Evaluate, gpu: GpuSpec) -> Work:
    nodes = [step.node] if isinstance(step, h.LibraryCall) else step.segment.nodes
    if isinstance(nodes[0].op, SetRows):  # Only the host does anything.
        return Work(MEMORY_BOUND, 0, 0.0)
    kind, flops, arithmetic = MEMORY_BOUND, 0, 0.0
    for node in nodes:
        if isinstance(op := node.op, Library) and (
            count := evaluate(op.flops(*(x.shape for x in node.args)))
        ):
            kind, flops = _kind_of(op), flops + count
            arithmetic += _arithmetic_time(node, kind, evaluate, gpu) / _ARITHMETIC
    draws = sum(map(evaluate, map(_draws, nodes)))
    arithmetic += _DRAW * draws / (gpu.float32_flops * gpu.multiprocessors)
    memory = memory_time(gpu, sum(_traffic(step, evaluate))).microseconds(evaluate) / _MEMORY
    if kind == MEMORY_BOUND and isinstance(nodes[0].op, Fallback):
        memory /= _ATEN_MEMORY
    # A matmul's pipeline hides most of its memory traffic. Attention and convolutions hide little.
    overlaps = kind in (MATMULS, MEMORY_BOUND)
    busy = math.hypot(arithmetic, memory) if overlaps else arithmetic + memory
    return Work(kind, flops, launch_time(gpu, queued=True).microseconds(evaluate) + busy)


def host_time(step: h.Step) -> float:
    match step:
        case h.Launch():
            return _LAUNCH
        case h.LibraryCall(Node(op=Fallback(global_flops=flops))) if flops != 0:
            return _CUDNN_CALL
        case h.LibraryCall():
            return _LIBRARY_CALL
        case h.Communicate() if not h.is_exchange(step):
            return _COLLECTIVE
        case h.Allocate() | h.Alias():
            return _ALLOCATION
    return 0


def host_time_around(inputs: int, gradients: int) -> float:
    """The host's time in a model's call and its backward pass, outside their programs."""
    return _CALL + _INPUT * inputs + _GRADIENT * gradients


def _kind_of(op: Library) -> str:
    if isinstance(op, Fallback):
        return CONVOLUTIONS if "convolution" in op.name else ATTENTION
    return ATTENTION if isinstance(op, _ATTENTION_OPS) else MATMULS


def _arithmetic_time(node: Node, kind: str, evaluate: Evaluate, gpu: GpuSpec) -> float:
    """TF32, where PyTorch allows it, takes twice as long as 16 bits."""
    assert isinstance(node.op, Library)
    operands, slowdown = [x.type for x in node.args], 1
    backends: Any = torch.backends
    library = backends.cudnn.conv if kind == CONVOLUTIONS else backends.cuda.matmul
    if operands[0].dtype is DType.f32 and kind != ATTENTION and library.fp32_precision == "tf32":
        operands[0], slowdown = TensorType(DType.bf16, operands[0].shape), 2
    return slowdown * arithmetic_time(gpu, node.op, operands).microseconds(evaluate)


def _draws(node: Node) -> Int:
    if isinstance(node.op, Random):
        return product(node.results[0].shape)
    if isinstance(node.op, Flash) and node.op.of.dropout:
        return product(node.args[0].shape[:3]) * node.args[1].shape[2]
    return 0


def _traffic(step: h.Launch | h.LibraryCall, evaluate: Evaluate) -> Iterator[int]:
    """Yields the bytes that the step moves, for each of its tensors."""

    def size(value: Value) -> int:
        return evaluate(value.type.nbytes)

    if isinstance(step, h.LibraryCall):
        yield from map(size, h.touched(step))
        return
    segment = step.segment
    if isinstance(segment.nodes[-1].op, Scatter):  # It reads, changes and writes what it reaches.
        yield 3 * size(segment.nodes[-1].args[-1])
        return

    def count(value: Value) -> int:
        return evaluate(product(value.shape))

    # How many elements of each value are needed, which a slice or a lookup makes fewer.
    needed = Counter({x: count(x) for x in segment.outputs})
    for node in reversed(segment.nodes):
        passes_on = isinstance(node.op, Pointwise | Reshape | Permute | Slice | Gather)
        result = min(needed[node.results[0]], count(node.results[0]))
        for x in node.args:
            needed[x] += result if passes_on else count(x)
    for value, storage in segment.inputs.items():
        if storage:
            strides = zip(value.shape, storage.layout.strides)
            stored = evaluate(product(n for n, stride in strides if stride != 0))
            yield min(needed[value], stored) * value.dtype.itemsize
    yield from map(size, segment.outputs)
