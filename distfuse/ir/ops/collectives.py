"""Collectives and point-to-point transfers, on the local tensors of one rank.

The partitioner inserts them. Each becomes a `Communicate` and a `Wait` in the host IR.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Origin
from distfuse.ir.op import Combiner, Evaluate, Factors, Op, Opaque
from distfuse.ir.placement import Mesh
from distfuse.ir.shapes import Shape
from distfuse.ir.tensor_type import TensorType

NOTHING = TensorType(DType.u8, (0,))  # the result of a node that has only effects

_MAX_NAMED = 3


@dataclass(frozen=True)
class Effect(Opaque):
    """An op on local tensors that the host program runs, in order with the other effects."""

    @property
    def has_effects(self) -> bool:
        return True

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.local(shapes)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        raise AssertionError("it needs other ranks")


@dataclass(frozen=True)
class Fence(Effect):
    """No kernel or call moves across it, so the steps of a pipeline stay apart. It is no work."""

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (NOTHING,)


@dataclass(frozen=True)
class Communication(Effect):
    @abstractmethod
    def group_ranks(self, rank: int) -> tuple[int, ...]:
        """Returns the ranks of the process group through which `rank` takes part."""

    @property
    def name(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class Collective(Communication):
    """A collective among the ranks along one mesh axis, whose operands have the same shape."""

    mesh: Mesh
    axis: int
    with_matmul: bool = field(default=False, kw_only=True)  # see mesh/overlap/peer_matmuls.py
    has_slack: bool = field(default=False, kw_only=True)  # see mesh/overlap/slack.py

    @property
    def ranks(self) -> int:
        return self.mesh.shape[self.axis]

    def group_ranks(self, rank: int) -> tuple[int, ...]:
        return self.mesh.group_ranks(rank, self.axis)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands

    @staticmethod
    def traffic(ranks: int) -> Fraction:
        """Returns the bytes that each rank receives per byte of its operand, on a ring."""
        return Fraction(ranks - 1, ranks)

    def __str__(self) -> str:
        return f"{self.name}[{self.mesh.names[self.axis]}]"


@dataclass(frozen=True)
class AllGather(Collective):
    """Stacks the ranks' tensors along a new first axis."""

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        return (TensorType(x.dtype, (self.ranks, *x.shape)),)

    @staticmethod
    def traffic(ranks: int) -> Fraction:
        return Fraction(ranks - 1)


@dataclass(frozen=True)
class AllToAll(Collective):
    """Sends entry i of the first axis to the i-th rank, and receives that entry from it."""


@dataclass(frozen=True)
class Shift(Collective):
    """Sends to the rank `by` places further along the axis. A rank with no sender gets zeros."""

    by: int

    def peers(self, rank: int) -> list[int]:
        """Returns the ranks that `rank` receives from and sends to, where there are any."""
        here = self.mesh.coordinates(rank)[self.axis]
        return [x for k, x in enumerate(self.group_ranks(rank)) if abs(k - here) == abs(self.by)]

    @staticmethod
    def traffic(ranks: int) -> Fraction:
        return Fraction(1)

    def __str__(self) -> str:
        return f"{self.name}[{self.mesh.names[self.axis]}, {self.by:+}]"


@dataclass(frozen=True)
class Combining(Collective):
    combiner: Combiner

    def __str__(self) -> str:
        return f"{self.name}[{self.mesh.names[self.axis]}, {self.combiner}]"


@dataclass(frozen=True)
class AllReduce(Combining):
    """Reduces the ranks' tensors in place, and gives every rank the result."""

    def overwrites(self, k: int) -> bool:
        return True

    @staticmethod
    def traffic(ranks: int) -> Fraction:
        return Fraction(2 * (ranks - 1), ranks)


@dataclass(frozen=True)
class ReduceScatter(Combining):
    """Reduces the ranks' tensors, and gives each rank its own entry of the first axis."""

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        return (TensorType(x.dtype, x.shape[1:]),)


@dataclass(frozen=True)
class ReduceTo(Combining):
    """Reduces the ranks' tensors in place, for the rank at coordinate `root` alone."""

    root: int

    def overwrites(self, k: int) -> bool:
        return True

    @staticmethod
    def traffic(ranks: int) -> Fraction:
        return Fraction(1)


@dataclass(frozen=True)
class Coalesced(Communication):
    """A bucket of collectives of one group, launched as one. Each has an operand and a result."""

    members: tuple[Collective, ...]
    origins: tuple[Origin, ...]
    of_weights: bool = False  # or of their gradients. Its place in the program bounds their memory.

    @property
    def shared(self) -> Collective | None:
        """The collective that every member is, if they are alike."""
        return self.members[0] if len(set(self.members)) == 1 else None

    @property
    def cause(self) -> str:
        """Names the members' origins, or of many only the first and the last."""
        names = [*dict.fromkeys(map(str, self.origins))]
        if len(names) > _MAX_NAMED:
            return f"{names[0]}, {len(names) - 2} more and {names[-1]}"
        return " and ".join(names)

    def group_ranks(self, rank: int) -> tuple[int, ...]:
        return self.members[0].group_ranks(rank)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(op.types(x)[0] for op, x in zip(self.members, operands, strict=True))

    def overwrites(self, k: int) -> bool:
        return self.members[k].overwrites(0)

    def __str__(self) -> str:
        if self.shared:
            count = len(self.members)
            return f"Coalesced[{count} x {self.shared}]" if count > 1 else str(self.shared)
        return f"Coalesced[{', '.join(map(str, self.members))}]"


def members_of(op: Op) -> Sequence[Op]:
    """Returns the collectives in a bucket, or else the op alone."""
    return op.members if isinstance(op, Coalesced) else [op]


@dataclass(frozen=True)
class SendRecv(Communication):
    """One rank's share of the sends and receives that take a tensor to another mesh.

    Each operand goes to a rank in `sends`; each result comes from one in `receives`.
    """

    pattern: str  # what the ranks do together: Scatter, Gather or SendReceive
    ranks: tuple[int, ...]
    sends: tuple[int, ...]
    receives: tuple[tuple[int, TensorType], ...]

    def group_ranks(self, rank: int) -> tuple[int, ...]:
        return self.ranks

    @property
    def name(self) -> str:
        return self.pattern

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(type_ for _, type_ in self.receives) or (NOTHING,)

    def __str__(self) -> str:
        peers = {"to": list(self.sends), "from": [peer for peer, _ in self.receives]}
        return (
            f"{self.name}[{', '.join(f'{way} {ranks}' for way, ranks in peers.items() if ranks)}]"
        )


@dataclass(frozen=True)
class BroadcastFrom(Communication):
    """Broadcasts from the first of the `ranks`, which alone has an operand, to the others."""

    ranks: tuple[int, ...]
    type: TensorType

    def group_ranks(self, rank: int) -> tuple[int, ...]:
        return self.ranks

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (NOTHING if operands else self.type,)

    def __str__(self) -> str:
        return f"{self.name}[{self.ranks[0]}]"
