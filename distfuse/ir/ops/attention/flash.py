"""`Flash`: the part of an attention pass that one generated kernel computes.

The planner's `flash_attention` pass makes these from a rank's `Attention` and `AttentionBackward`,
and `codegen/lowering/attention/` lowers them. A kernel keeps a *tile* of one sequence in shared
memory, its rows, and streams *blocks* of the other sequence past it, its columns:

    part                       rows      columns   matmuls
    forward                    queries   keys      2
    dq                         queries   keys      3
    dk_dv, or dk and then dv   keys      queries   4, or 3 and 2

So one thread sums each element of a result, in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, terms
from distfuse.ir.op import Evaluate, Factors
from distfuse.ir.ops.attention.formulas import Axis, Formula, aligned
from distfuse.ir.ops.attention.masks import Band
from distfuse.ir.ops.attention.op import TOKEN_MAJOR, AttentionBackward, AttentionPass
from distfuse.ir.ops.library import Library
from distfuse.ir.shapes import Dims, Layout, Shape
from distfuse.ir.tensor_type import TensorType

T = TypeVar("T")

_VECTOR = 8  # 16-bit elements in the 16 bytes to which TMA needs its addresses aligned


class Part(Enum):
    FORWARD = "forward"
    DQ = "dq"
    DK_DV = "dk_dv"
    DK = "dk"
    DV = "dv"

    @property
    def results(self) -> tuple[int, ...]:
        """Which results of its pass it computes."""
        return {"forward": (0, 1), "dq": (0,), "dk_dv": (1, 2), "dk": (1,), "dv": (2,)}[self.value]

    @property
    def is_transposed(self) -> bool:
        """Whether its rows are keys."""
        return self not in (Part.FORWARD, Part.DQ)


@dataclass(frozen=True, slots=True)
class FlashConfig:
    """The choices that affect only a kernel's speed. `codegen/schedulers/attention.py` has them."""

    rows: int  # of a tile; each 64 have a consumer warpgroup
    columns: int  # of a block
    num_stages: tuple[int, int]  # of the pipelines for k and v, or for q and the output's gradient
    tile_stages: int = 1  # with 2, the next tile loads during this one
    ping_pong: bool = True  # whether the warpgroups take turns at the tensor cores
    l2_bytes: int = 32 << 20  # Heads whose blocks fit in this much run together.
    heads: int = 1  # query heads of one group that share a tile's rows, for short queries
    splits: int = 1  # how many tiles share a row's keys (split-KV)


@dataclass(frozen=True)
class Operands(Generic[T]):
    """The operands of a `Flash`, in their order. A group that it does not take is empty.

    `shifts` is the log-sum-exp, or +inf in a row without a key, and is in base 2 unless the scores
    are modified. `corrections` is sum(output * gradient). Their rows are padded to whole vectors.

    `block_list` is two tensors [B, H, tiles, ...]. One has each tile's blocks in the order partial,
    full, empty. The other has how many are partial, and how many are not empty. Their batch axis
    may have extent 1, and their head axis that of the queries, of the keys, or 1.
    """

    inputs: Sequence[T]  # q, k and v
    positions: Sequence[T]
    captures: Sequence[T]
    saved: Sequence[T]  # the output, its gradient and the log-sum-exp
    statistics: Sequence[T]  # shifts and corrections
    block_list: Sequence[T]


@dataclass(frozen=True)
class Flash(Library):
    """Returns its `part` of the results of the pass `of`.

    With several splits, each result is in float32, and has one partial result for each along a new
    first axis. `Part.DQ` also returns each score's term [B, H, Sq, Sk] of each capture's gradient,
    which is unspecified where the mask is false.
    """

    of: AttentionPass
    part: Part
    config: FlashConfig
    starts: tuple[Int, ...]  # the first query's and key's positions, or () if they are operands
    band: Band  # in the operands' indices
    # The mask is the band and this. If there is one, the kernel takes a block list.
    residual: Formula | None

    def unpack(self, args: Sequence[T]) -> Operands[T]:
        is_backward, groups = self.part is not Part.FORWARD, []
        counts = 3, 2 - len(self.starts), len(self.of.captures), 3 * is_backward, 2 * is_backward
        for count in counts:
            groups.append(args[:count])
            args = args[count:]
        return Operands(*groups, args)  # type: ignore[call-arg]

    @property
    def capture_terms(self) -> list[Formula]:
        if self.part is Part.DQ and isinstance(self.of, AttentionBackward):
            return [term for _, term in self.of.capture_gradients]
        return []

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.local(shapes)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        if self.part is not Part.FORWARD:
            scores = TensorType(DType.f32, (*operands[0].shape[:3], operands[1].shape[2]))
            return *(operands[n] for n in self.part.results), *[scores] * len(self.capture_terms)
        whole = self.of.types(*operands)
        parts = tuple(TensorType(DType.f32, (self.config.splits, *x.shape)) for x in whole)
        return parts if self.config.splits > 1 else whole

    def flops(self, *shapes: Shape) -> Int:
        """The backward kernels both compute the scores and their gradients."""
        matmuls = {Part.FORWARD: 5, Part.DQ: 3, Part.DK_DV: 4, Part.DK: 3, Part.DV: 2}[self.part]
        return self.of.flops(*shapes) * matmuls // 5

    def accepts(self, operand: int, shape: Shape, layout: Layout) -> bool:
        own = self.unpack(range(operand + 1))
        if operand in own.statistics:
            return layout.is_dense(shape) and layout.offset == 0
        if operand in own.captures:  # A warp reads neighbouring keys.
            axes = self.of.captures[own.captures.index(operand)]
            steps = (
                x for axis, x, n in zip(axes, layout.strides, shape) if axis is Axis.KEY and n != 1
            )
            return Axis.QUERY not in axes or all(x in (0, 1) for x in steps)
        if operand not in (*own.inputs, *own.saved[1:2]):
            return True
        strides = [stride for n, stride in zip(shape[:3], layout.strides) if n != 1]
        steps = (c for x in (*strides, layout.offset) for c in terms(x).values())
        return layout.strides[3] == 1 and 0 not in strides and not any(c % _VECTOR for c in steps)

    def operand_order(self, operand: int, ndim: int) -> Dims:
        own = self.unpack(range(operand + 1))
        if operand in own.captures:
            axes = self.of.captures[own.captures.index(operand)]
            return tuple(sorted(range(ndim), key=axes.__getitem__))
        return TOKEN_MAJOR if operand in (*own.inputs, *own.saved[:2]) else tuple(range(ndim))

    def result_order(self, result: int, ndim: int) -> Dims:
        split = int(self.config.splits > 1)
        if ndim != 4 + split or result >= len(self.part.results):
            return tuple(range(ndim))
        order = self.of.hints.orders[self.part.results[result]]
        return *range(split), *(split + d for d in (order if order[-1] == 3 else TOKEN_MAJOR))

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        """Runs the whole pass, in the first split."""
        own = self.unpack(args)
        positions = own.positions or [
            torch.arange(x.shape[2]) + evaluate(start) for x, start in zip(args, self.starts)
        ]
        # A capture's terms are its gradient if each score reads an element of its own.
        captures, axes = [*own.captures], [*self.of.captures]
        for n in self.of.differentiated if isinstance(self.of, AttentionBackward) else ():
            captures[n] = aligned(captures[n], axes[n]).expand(*args[0].shape[:3], args[1].shape[2])
            axes[n] = tuple(Axis)
        op = replace(self.of, captures=tuple(axes))
        results = op.reference(evaluate, *own.inputs, *positions, *captures, *own.saved)
        chosen = [*(results[n] for n in self.part.results), *results[3:][: len(self.capture_terms)]]
        if (splits := self.config.splits) > 1:
            return [
                torch.cat([x[None].float(), torch.full((splits - 1, *x.shape), empty)])
                for x, empty in zip(chosen, (0.0, -math.inf))
            ]
        return chosen
