"""The `Group` of simulated ranks. It computes each collective from copies of all members' operands.

It also raises where a GPU would have a race: on a tensor that changes while it is being sent.
"""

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
    Transfers,
    Work,
    WorkList,
    as_bytes,
    check_reduction,
    combine,
)
from distfuse.runtime.comm.simulation.matching import (
    CollectiveMatcher,
    GroupLaunch,
    MatchedCollective,
)
from distfuse.runtime.comm.simulation.scheduler import CooperativeScheduler

_POISON = 0xFF  # in every byte: NaN, or -1

_Result = Callable[[dict[int, Tensor]], Tensor]  # from the operands, by rank


@dataclass(frozen=True, slots=True)
class _Participation:
    """One rank's operand and result in a matched collective."""

    collective: MatchedCollective
    what: str
    x: Tensor | None
    out: Tensor | None
    result: _Result | None  # without one, `out` stays poisoned


class SimulatedGroup(Group):
    """A group whose results hold NaN until `wait`, and whose tensors may not change until then."""

    def __init__(
        self,
        group_ranks: GroupRanks,
        rank: int,
        scheduler: CooperativeScheduler,
        matcher: CollectiveMatcher,
        kind: str,
    ) -> None:
        super().__init__(group_ranks, rank)
        self._scheduler, self._matcher, self._channel = scheduler, matcher, (kind, group_ranks)
        self._stream: deque[GroupLaunch] = deque()
        self._batch: list[_Participation] | None = None

    def all_gather(self, out: Tensor, x: Tensor, what: str = "") -> Work:
        return self._collective("all-gather", what, x, out, self._stack)

    def all_reduce(self, x: Tensor, combiner: str, what: str = "") -> Work:
        return self._collective(f"all-reduce ({combiner})", what, x, x, self._total(x, combiner))

    def reduce_scatter(self, out: Tensor, x: Tensor, combiner: str, what: str = "") -> Work:
        check_reduction(x.dtype, combiner)
        name = f"reduce-scatter ({combiner})"
        return self._collective(name, what, x, out, lambda xs: combine(self._own(xs), combiner))

    def all_to_all(self, out: Tensor, x: Tensor, what: str = "") -> Work:
        return self._collective("all-to-all", what, x, out, self._own)

    def broadcast(self, x: Tensor, root: int, what: str = "") -> Work:
        self._position(root)
        out = None if root == self._rank else x
        return self._collective(f"broadcast from rank {root}", what, x, out, lambda xs: xs[root])

    def reduce(self, x: Tensor, root: int, combiner: str, what: str = "") -> Work:
        self._position(root)
        name, total = f"reduce ({combiner}) to rank {root}", self._total(x, combiner)
        return self._collective(name, what, x, x, total if root == self._rank else None)

    def exchange(self, sends: Transfers, receives: Transfers, what: str = "") -> Work:
        sends, receives = self._nonempty(sends), self._nonempty(receives)
        parts = [self._transfer(self._rank, peer, x, what) for x, peer in sends]
        return self._launch(
            parts + [self._transfer(peer, self._rank, x, what) for x, peer in receives]
        )

    def together(self, starts: Sequence[Callable[[], Work]], what: str = "") -> Work:
        outer, parts = self._batch, list[_Participation]()
        self._batch = parts
        try:
            pendings = [start() for start in starts]
        finally:
            self._batch = outer
        return WorkList([self._launch(parts), *pendings])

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
    ) -> Work:
        call = Fingerprint.of([("the collective", name), ("the tensor", _type(x))])
        what = what or name
        collective = self._matcher.join(self._channel, self.group_ranks, self._rank, call, what)
        return self._launch([_Participation(collective, what, x, out, result)])

    def _transfer(self, source: int, target: int, x: Tensor, what: str) -> _Participation:
        name, pair = f"transfer from rank {source} to rank {target}", (source, target)
        call, what = Fingerprint.of([(f"the {name}", _type(x))]), what or name
        collective = self._matcher.join((self._channel, pair), pair, self._rank, call, what)
        if source == self._rank:
            return _Participation(collective, what, x, None, None)
        return _Participation(collective, what, None, x, lambda operands: operands[source])

    def _launch(self, parts: list[_Participation]) -> Work:
        if self._batch is not None:
            self._batch += parts
        if self._batch is not None or not parts:
            return DONE
        launch = GroupLaunch(self._rank, self._stream, [part.collective for part in parts])
        pending = _SimulatedWork(self._scheduler, launch, parts)
        launch.enqueue()
        return pending


class _SimulatedWork:
    def __init__(
        self, scheduler: CooperativeScheduler, launch: GroupLaunch, parts: list[_Participation]
    ) -> None:
        self._scheduler, self._launch, self._parts = scheduler, launch, parts
        for part in parts:
            if part.x is not None:
                part.collective.operands[launch.rank] = part.x.detach().clone()
        for part in parts:
            if part.out is not None:
                as_bytes(part.out).fill_(_POISON)
        held = [(p.what, as_bytes(x)) for p in parts for x in (p.x, p.out) if x is not None]
        self._held = [(what, data, data.clone()) for what, data in held]

    def wait(self) -> None:
        rank = self._launch.rank
        self._scheduler.wait(rank, self._launch)
        for what, data, before in self._held:
            if not torch.equal(data, before):
                self._scheduler.fail(
                    f"Rank {rank} changed a tensor of {what} before waiting for it."
                )
        for part in self._parts:
            if part.out is not None and part.result and part.out.numel():
                result = part.result(part.collective.operands).contiguous()
                if (result.numel(), result.dtype) != (part.out.numel(), part.out.dtype):
                    self._scheduler.fail(
                        f"Rank {rank} gave {part.what} {_type(part.out)} for a result of "
                        f"{_type(result)}."
                    )
                as_bytes(part.out).copy_(as_bytes(result))
        self._parts, self._held = [], []


def _type(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
