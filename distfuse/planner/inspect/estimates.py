"""What a host program would cost one rank, by the cost model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from distfuse.ir.graph import Node, Value
from distfuse.ir.op import Evaluate
from distfuse.ir.ops.collectives import Coalesced, Collective, Communication
from distfuse.ir.ops.library import Library
from distfuse.mesh import costs
from distfuse.planner import host_ir as h

_Variable = tuple[Value, int | None]  # with its chunk


@dataclass(frozen=True, slots=True)
class Traffic:
    nbytes: int  # that the rank sends or receives, whichever is more
    link: costs.Link


class Estimates:
    """Times are in femtoseconds. Waiting for a peer that is late is not counted."""

    def __init__(self, program: h.Program, evaluate: Evaluate, rank: int) -> None:
        self._program, self._evaluate, self._rank = program, evaluate, rank

    def size(self, values: Iterable[Value]) -> int:
        return sum(self._evaluate(value.type.nbytes) for value in values)

    def payload(self, node: Node) -> int:
        """The larger of what goes in and what comes out."""
        return max(map(self.size, (node.args, node.results)))

    def traffic(self, node: Node) -> Traffic:
        op = node.op
        assert isinstance(op, Communication)
        link = costs.link_among(group_ranks := op.group_ranks(self._rank))
        members = op.members if isinstance(op, Coalesced) else [op]
        received = [
            self._evaluate(costs.received_bytes(type(member), len(group_ranks), x.type.nbytes))
            for member, x in zip(members, node.args)
            if isinstance(member, Collective)
        ]
        return Traffic(sum(received or [self.payload(node)]), link)

    def time(self, step: h.Work) -> int:
        if isinstance(step, h.Communicate):
            traffic = self.traffic(step.node)
            return self._evaluate(traffic.link.time(traffic.nbytes))
        memory = costs.memory_time(self.size(h.touched(step)))
        arithmetic = sum(
            costs.arithmetic_time(node.op, [x.type for x in node.args])
            for node in ([step.node] if isinstance(step, h.LibraryCall) else step.segment.nodes)
            if isinstance(node.op, Library)
        )
        return costs.LAUNCH + max(map(self._evaluate, (memory, arithmetic)))

    def durations(self) -> tuple[int, int]:
        """Of the whole, and of its waits. One thing computes at a time, and one communicates."""
        clock = network = waited = 0
        ends: dict[tuple[Node, int | None], int] = {}
        for step, chunk in self._program.executed():
            if isinstance(step, h.Communicate):
                network = ends[step.node, chunk] = max(clock, network) + self.time(step)
            elif isinstance(step, h.Wait):
                delay = max(ends.pop((step.node, chunk)) - clock, 0)
                clock, waited = clock + delay, waited + delay
            elif isinstance(step, h.Work):
                clock += self.time(step)
        return clock, waited

    def peak_bytes(self) -> int:
        """Of the buffers that the program makes, outputs included."""
        buffers: dict[_Variable, _Variable] = {}  # each variable's, named by the one that made it
        holders = Counter[_Variable]()
        held = peak = 0
        for step, chunk in self._program.executed():
            named: dict[_Variable, _Variable] = {}
            match step:
                case h.Allocate(value):
                    named = {(value, chunk): (value, chunk)}
                case h.LibraryCall(node, allocates=True):
                    named = {(x, chunk): (x, chunk) for x in node.results}
                case h.Launch(kernel=kernel):
                    scratch = (x.size * x.dtype.itemsize for x, _ in kernel.scratch)
                    peak = max(peak, held + sum(map(self._evaluate, scratch)))
                case h.Alias(value, base) if (base, chunk) in buffers:
                    named = {(value, chunk): buffers[base, chunk]}
                case h.Free(value) if buffer := buffers.pop((value, chunk), None):
                    holders[buffer] -= 1
                    held -= 0 if holders[buffer] else self.size(buffer[:1])
            for variable, buffer in named.items():
                held += 0 if holders[buffer] else self.size(buffer[:1])
                buffers[variable] = buffer
                holders[buffer] += 1
            peak = max(peak, held)
        return peak
