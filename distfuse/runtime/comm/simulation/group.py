"""A group of simulated ranks, which catches what a GPU would turn into a race."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.comm.groups import (
    DONE,
    Group,
    GroupRanks,
    InTurn,
    Pending,
    Transfers,
    as_bytes,
    check_reduction,
    combine,
)
from distfuse.runtime.comm.simulation.matching import Launch, Meeting, Meetings
from distfuse.runtime.comm.simulation.scheduler import Turns

_POISON = 0xFF  # in every byte: NaN, or -1

_Result = Callable[[dict[int, Tensor]], Tensor]  # from the operands, by rank


@dataclass(frozen=True, slots=True)
class _Part:
    """A rank's share in a meeting."""

    meeting: Meeting
    what: str
    x: Tensor | None
    out: Tensor | None
    result: _Result | None  # without one, `out` stays poisoned


class SimulatedGroup(Group):
    """Results are poisoned from the start until `wait`, and no tensor may change in between."""

    def __init__(
        self, group_ranks: GroupRanks, rank: int, turns: Turns, meetings: Meetings, kind: str
    ) -> None:
        super().__init__(group_ranks, rank)
        self._turns, self._meetings, self._channel = turns, meetings, (kind, group_ranks)
        self._stream: deque[Launch] = deque()
        self._batch: list[_Part] | None = None

    def all_gather(self, out: Tensor, x: Tensor, what: str = "") -> Pending:
        return self._collective("all-gather", what, x, out, self._stack)

    def all_reduce(self, x: Tensor, combiner: str, what: str = "") -> Pending:
        return self._collective(f"all-reduce ({combiner})", what, x, x, self._total(x, combiner))

    def reduce_scatter(self, out: Tensor, x: Tensor, combiner: str, what: str = "") -> Pending:
        check_reduction(x.dtype, combiner)
        name = f"reduce-scatter ({combiner})"
        return self._collective(name, what, x, out, lambda xs: combine(self._own(xs), combiner))

    def all_to_all(self, out: Tensor, x: Tensor, what: str = "") -> Pending:
        return self._collective("all-to-all", what, x, out, self._own)

    def broadcast(self, x: Tensor, root: int, what: str = "") -> Pending:
        self._position(root)
        out = None if root == self._rank else x
        return self._collective(f"broadcast from rank {root}", what, x, out, lambda xs: xs[root])

    def reduce(self, x: Tensor, root: int, combiner: str, what: str = "") -> Pending:
        self._position(root)
        name, total = f"reduce ({combiner}) to rank {root}", self._total(x, combiner)
        return self._collective(name, what, x, x, total if root == self._rank else None)

    def exchange(self, sends: Transfers, receives: Transfers, what: str = "") -> Pending:
        sends, receives = self._nonempty(sends), self._nonempty(receives)
        parts = [self._transfer(self._rank, peer, x, what) for x, peer in sends]
        return self._launch(
            parts + [self._transfer(peer, self._rank, x, what) for x, peer in receives]
        )

    def together(self, starts: Sequence[Callable[[], Pending]], what: str = "") -> Pending:
        outer, parts = self._batch, list[_Part]()
        self._batch = parts
        try:
            pendings = [start() for start in starts]
        finally:
            self._batch = outer
        return InTurn([self._launch(parts), *pendings])

    def _stack(self, operands: dict[int, Tensor]) -> Tensor:
        return torch.stack([operands[rank] for rank in self.group_ranks])

    def _own(self, operands: dict[int, Tensor]) -> Tensor:
        """The piece of each member's operand that is meant for this rank."""
        size, position = len(self.group_ranks), self._positions[self._rank]
        return self._stack(operands).view(size, size, -1)[:, position]

    def _total(self, x: Tensor, combiner: str) -> _Result:
        check_reduction(x.dtype, combiner)
        return lambda operands: combine(self._stack(operands), combiner)

    def _collective(
        self, name: str, what: str, x: Tensor, out: Tensor | None, result: _Result | None
    ) -> Pending:
        call, what = (
            Fingerprint.of([("the collective", name), ("the tensor", _type(x))]),
            what or name,
        )
        meeting = self._meetings.join(self._channel, self.group_ranks, self._rank, call, what)
        return self._launch([_Part(meeting, what, x, out, result)])

    def _transfer(self, source: int, target: int, x: Tensor, what: str) -> _Part:
        name, pair = f"transfer from rank {source} to rank {target}", (source, target)
        call, what = Fingerprint.of([(f"the {name}", _type(x))]), what or name
        meeting = self._meetings.join((self._channel, pair), pair, self._rank, call, what)
        if source == self._rank:
            return _Part(meeting, what, x, None, None)
        return _Part(meeting, what, None, x, lambda operands: operands[source])

    def _launch(self, parts: list[_Part]) -> Pending:
        if self._batch is not None:
            self._batch += parts
        if self._batch is not None or not parts:
            return DONE
        launch = Launch(self._rank, self._stream, [part.meeting for part in parts])
        pending = _InFlight(self._turns, launch, parts)
        launch.enqueue()
        return pending


class _InFlight:
    def __init__(self, turns: Turns, launch: Launch, parts: list[_Part]) -> None:
        self._turns, self._launch, self._parts = turns, launch, parts
        for part in parts:
            if part.x is not None:
                part.meeting.operands[launch.rank] = part.x.detach().clone()
        for part in parts:
            if part.out is not None:
                as_bytes(part.out).fill_(_POISON)
        held = [(p.what, as_bytes(x)) for p in parts for x in (p.x, p.out) if x is not None]
        self._held = [(what, data, data.clone()) for what, data in held]

    def wait(self) -> None:
        rank = self._launch.rank
        self._turns.wait(rank, self._launch)
        for what, data, before in self._held:
            if not torch.equal(data, before):
                self._turns.fail(f"Rank {rank} changed a tensor of {what} before waiting for it.")
        for part in self._parts:
            if part.out is not None and part.result and part.out.numel():
                result = part.result(part.meeting.operands).contiguous()
                if (result.numel(), result.dtype) != (part.out.numel(), part.out.dtype):
                    self._turns.fail(
                        f"Rank {rank} gave {part.what} {_type(part.out)} for a result of "
                        f"{_type(result)}."
                    )
                as_bytes(part.out).copy_(as_bytes(result))
        self._parts, self._held = [], []


def _type(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
