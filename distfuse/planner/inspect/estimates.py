"""Estimates the time and memory that a host program takes on one rank, for `explain` and `plan`.

It takes a finished program and one call's sizes, and prices each step by `cost_model.py` and
`work.py`.
`report.py` and `dot.py` print the figures. No decision depends on them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Container, Iterable
from fractions import Fraction

from distfuse.cost_model import Time, transfer_time
from distfuse.hardware import H100_CLUSTER, Hardware, Link
from distfuse.ir.graph import Node, Value
from distfuse.ir.op import Evaluate
from distfuse.ir.ops.collectives import Collective, Communication, members_of
from distfuse.ir.ops.peer import PeerExchange, is_pulled
from distfuse.ir.ops.ragged import ReadSplits
from distfuse.planner import host_ir as h
from distfuse.planner.inspect.memory import Buffer, follow
from distfuse.planner.inspect.work import Work, host_time, work_of

_link_among = functools.lru_cache(maxsize=256)(Hardware.link_among)


class Estimates:
    """Times are in microseconds. Waiting for a peer that is late is not counted."""

    def __init__(
        self, program: h.Program, evaluate: Evaluate, rank: int, hardware: Hardware = H100_CLUSTER
    ) -> None:
        self.program, self.evaluate, self._rank = program, functools.cache(evaluate), rank
        self.hardware, self._overlapped = hardware, _overlapped_exchanges(program)
        self._work: dict[int, Work] = {}  # by the id of a step
        self._hidden = {x for exchanges in self._overlapped.values() for x in exchanges}

    def size(self, values: Iterable[Value]) -> int:
        return sum(self.evaluate(value.type.nbytes) for value in values)

    def payload(self, node: Node) -> int:
        """The bytes of a communication's operands or of its results, whichever are more."""
        return max(map(self.size, (node.args, node.results)))

    def link(self, node: Node) -> Link:
        assert isinstance(node.op, Communication)
        return _link_among(self.hardware, node.op.group_ranks(self._rank))

    def work(self, step: h.Launch | h.LibraryCall) -> Work:
        if id(step) not in self._work:
            self._work[id(step)] = work_of(step, self.evaluate, self.hardware.gpu)
        return self._work[id(step)]

    def bytes_sent(self, node: Node) -> Fraction:
        """What this rank sends in a communication, if each collective runs on a ring."""
        op = node.op
        assert isinstance(op, Communication)
        ranks = op.group_ranks(self._rank)
        shares = (x.traffic(len(ranks)) if isinstance(x, Collective) else 1 for x in members_of(op))
        operands = zip(itertools.cycle(shares), node.args)
        return Fraction(sum(share * self.size([x]) for share, x in operands))

    def time(self, step: h.Work) -> float:
        if isinstance(step, h.Communicate):
            return self._communication_time(step.node).microseconds(self.evaluate)
        return max([self.work(step).time, *self.transfers_within(step).values()])

    def transfers_within(self, step: h.Step) -> dict[Node, float]:
        """The exchanges whose data a kernel moves during its matmul, and how long each takes."""
        exchanges = self._overlapped.get(id(step), ())
        return {x: self._transfer_time(x).microseconds(self.evaluate) for x in exchanges}

    def _communication_time(self, node: Node) -> Time:
        is_hidden = node in self._hidden
        return Time(self.link(node).latency) + (Time() if is_hidden else self._transfer_time(node))

    def _transfer_time(self, node: Node) -> Time:
        op, link = node.op, self.link(node)
        assert isinstance(op, Communication)
        transfers = [
            transfer_time(link, type(member), len(op.group_ranks(self._rank)), x.type.nbytes)
            for member, x in zip(members_of(op), node.args)
            if isinstance(member, Collective)
        ]
        return sum(transfers or [Time(self.payload(node), link.bandwidth)], Time())

    @functools.cached_property
    def timeline(self) -> list[tuple[float, float]]:
        """When each executed step starts and ends, with a queue for the GPU and one for each link.

        A `Wait` lasts for as long as the GPU stands idle. The host is taken to be ahead, until it
        reads a result. From then on, no step starts before the host has come to it.
        """
        clock, host, times = 0.0, -math.inf, []
        links: dict[str, float] = {}  # when each is free again
        ends: dict[tuple[Node, int | None], float] = {}
        for step, chunk in self.program.executed():
            host += host_time(step)
            start = end = clock = max(clock, host)
            if isinstance(step, h.Communicate):
                link = self.link(step.node).name
                start = max(clock, links.get(link, 0))
                end = links[link] = ends[step.node, chunk] = start + self.time(step)
            elif isinstance(step, h.Wait):
                end = clock = max(ends.pop((step.node, chunk)), clock)
            elif isinstance(step, h.Work):
                end = clock = clock + self.time(step)
            op = step.node.op if isinstance(step, h.LibraryCall) else None
            if isinstance(op, ReadSplits) and not op.is_saved:
                host = clock
            times.append((start, end))
        return times

    def durations(self) -> tuple[float, float]:
        """The program's time, and the part of it spent waiting for communication."""
        steps = zip(self.program.executed(), self.timeline)
        waits = (end - start for (step, _), (start, end) in steps if isinstance(step, h.Wait))
        return max((end for _, end in self.timeline), default=0.0), sum(waits, 0.0)

    def memory(self, donated: Container[int] = ()) -> tuple[int, int]:
        """By how many bytes the memory in use has grown at the peak, and at the end.

        It falls when one of the inputs at the positions `donated` is freed.
        """
        inputs = enumerate(self.program.inputs)
        given = [Buffer(self.size([x]), holders=int(k not in donated)) for k, x in inputs]
        changes, _ = follow(self.program, self.evaluate, given)
        held = [0, *itertools.accumulate(x.sign * x.buffer.nbytes for x in changes)]
        return max(held), held[-1]


def _overlapped_exchanges(program: h.Program) -> dict[int, list[Node]]:
    """Maps the id of a launch to the exchanges whose data it moves during its matmul."""
    carried: dict[Value, Node] = {}
    for node in (step.node for step in program.steps if isinstance(step, h.Communicate)):
        if isinstance(node.op, PeerExchange) and (op := node.op.members[0]).with_matmul:
            carried[(node.results if is_pulled(op) else node.args)[0]] = node
    launches = (x for x in program.steps if isinstance(x, h.Launch) and carried)
    return {
        id(step): [carried[x] for x in h.touched(step) if x in carried]
        for step in launches
        if step.kernel.schedule.scheduler == "matmul"
    }
