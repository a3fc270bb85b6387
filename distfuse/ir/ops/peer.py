"""The ops of a collective that kernels run themselves, by storing into each other's memory.

`planner/passes/peer_collectives.py` replaces a collective by three ops. The first fuses with
whatever computes the operand, and the last with whatever reads the result:

    %1: bf16[8, 64] = Send[tp, offset 0, signals](%0)          stores into every member's buffer
    %2: bf16[4, 8, 64] = PeerExchange[AllReduce[tp, sum]](%1)  this rank's buffer, once it is full
    %3: bf16[8, 64] = Receive[sum](%2)                         sums its entries in rank order

The buffers are *symmetric*: each member of the group has one at the same offset of its arena.
Exchanges take the arena's two halves in turn. All three ops have effects, so that every rank sends,
waits and receives in one order, and that is what makes reusing a half safe: a rank stores for
exchange n + 2 only after all members have signalled n + 1, which they do after reading n.

An all-gather that runs with its matmul goes the other way. Its `Send` stores the shard only in this
rank's arena, and a `Pull` in the matmul's kernel then loads each member's.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.op import Combiner, Evaluate, Factors, Op
from distfuse.ir.ops.collectives import (
    AllGather,
    AllToAll,
    Coalesced,
    Collective,
    Effect,
    ReduceScatter,
)
from distfuse.ir.ops.pointwise import Copy
from distfuse.ir.shapes import Shape
from distfuse.ir.tensor_type import TensorType


def scatters(op: Collective) -> bool:
    """Whether each member gets one part of every operand, rather than all of it."""
    return isinstance(op, ReduceScatter | AllToAll)


def is_pulled(op: Collective) -> bool:
    """Whether each member leaves its operand in its own arena, for the others to `Pull`."""
    return isinstance(op, AllGather) and op.with_matmul


@dataclass(frozen=True, eq=False, kw_only=True)
class Send(Copy):
    """A copy into this rank's entry of the symmetric buffer at byte `offset`, on every member.

    If the collective scatters, member i gets only the i-th of equal parts, in row-major order.
    The kernel with an exchange's last `Send` then `signals` the members, and waits for theirs.
    A second operand is 0 for the elements to send, and -1 for those to skip.
    """

    collective: Collective
    offset: Int
    signals: bool

    @property
    def has_effects(self) -> bool:
        return True

    def __str__(self) -> str:
        axis = self.collective.mesh.names[self.collective.axis]
        return f"Send[{axis}, offset {self.offset}{', signals' * self.signals}]"


@dataclass(frozen=True)
class PeerExchange(Coalesced):
    """Takes a `Send` for each member collective, and gives the buffers that all ranks have filled.

    It is no work, since the kernel that signalled has also waited. A buffer has the ranks' entries
    one after another. It has its operand's shape if the collective scatters.
    """

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(
            x if scatters(op) else TensorType(x.dtype, (op.ranks, *x.shape))
            for op, x in zip(self.members, operands, strict=True)
        )

    def overwrites(self, k: int) -> bool:
        return False

    def __str__(self) -> str:
        return f"PeerExchange[{', '.join(map(str, self.members))}]"


@dataclass(frozen=True)
class Receive(Op):
    """Combines the entries along axis 0 of a symmetric buffer, first to last, and rounds once.

    It fuses like a pointwise op. Without a `combiner`, that axis has one entry, which it copies.
    A second operand says which elements were skipped, as `Send`'s does. They are not read.
    """

    combiner: Combiner | None

    @property
    def has_effects(self) -> bool:
        return True

    def factors(self, *shapes: Shape) -> Factors:
        kept = tuple(range(1, len(shapes[0])))
        return Factors(((None, *kept), kept)[: len(shapes)], (kept,))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        entries = args[0]
        if self.combiner is None:
            return entries[0]
        dtype = DType(entries.dtype)
        total, *others = entries.to(dtype.arithmetic.torch)
        for entry in others:
            total = self.combiner.function.reference(evaluate, total, entry)
        return dtype.cast(total)

    def __str__(self) -> str:
        return f"Receive[{self.combiner}]" if self.combiner else "Receive"


@dataclass(frozen=True)
class Pull(Effect):
    """Copies an exchange's entries, each of which is still in its member's arena, to one tensor.

    It fuses only with a matmul that takes that tensor as its left operand.
    """

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return args[0]
