"""What one rank does and holds in the course of a step. Times are in microseconds.

step.py plays programs on a `Timeline`, one after another. The report reads its spans and totals.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from distfuse.ir.graph import Node
from distfuse.ir.ops.collectives import Collective, members_of
from distfuse.planner import host_ir as h
from distfuse.planner.inspect import memory, report, work
from distfuse.planner.inspect.estimates import Estimates
from distfuse.planner.inspect.memory import Buffer

WEIGHTS, GRADIENTS, STATE = "weights", "gradients", "optimiser state"
ACTIVATIONS, BUFFERS = "saved activations", "buffers"
KINDS = WEIGHTS, STATE, GRADIENTS, ACTIVATIONS, BUFFERS
GPU, WAITING = "GPU", "waiting for "
HOST = WAITING + "the host"

_SENDING = "communication"
_BLOCK = 512  # PyTorch's allocator rounds every size up to a multiple of this.


class Span(NamedTuple):
    lane: str  # `GPU`, or the mesh axis of a communication
    kind: str
    name: str
    start: float
    end: float


class Timeline:
    def __init__(self, rank: int) -> None:
        self.rank, self.clock, self.flops = rank, 0.0, 0
        self.host_time = 0.0  # outside the programs
        self.launching_time = 0.0  # the host's time in them, which CUDA graphs save
        self.spans: list[Span] = []
        self.phases: list[Span] = []  # the passes, and the optimiser's step
        self.bytes_sent = defaultdict[str, Fraction](Fraction)  # by mesh axis
        self._changes: list[tuple[float, Buffer, int]] = []

    def allocate(self, nbytes: int, kind: str) -> Buffer:
        self._changes.append((self.clock, buffer := Buffer(nbytes, 1, kind), 1))
        return buffer

    def release(self, buffer: Buffer | None) -> None:
        if buffer:
            buffer.holders -= 1
            if not buffer.holders:
                self._changes.append((self.clock, buffer, -1))

    def add(self, name: str, kind: str, duration: float) -> None:
        span = Span(GPU, kind, name, self.clock, self.clock + duration)
        self.spans.append(span)
        self.phases.append(span)
        self.clock = span.end

    def run(
        self, name: str, estimates: Estimates, given: Sequence[Buffer | None]
    ) -> list[Buffer | None]:
        """Plays a program on the `given` inputs. The caller holds the outputs that it returns."""
        origin, times, busy_until = self.clock, estimates.timeline, 0.0
        for (step, _), (start, end) in zip(estimates.program.executed(), times):
            if described := self._count(step, estimates):
                if described[0] == GPU:
                    self._idle(origin + busy_until, origin + start)
                    busy_until = end
                self.spans += [Span(*described, origin + start, origin + end)] * (end > start)
            for node, time in estimates.transfers_within(step).items():
                axis, cause = _described(node)
                self.spans.append(
                    Span(axis, _SENDING, cause, origin + start, origin + start + time)
                )
        changes, outputs = memory.follow(estimates.program, estimates.evaluate, given)
        now = origin
        for position, buffer, sign in changes:
            now = max(now, origin + times[position][0]) if times else now
            self._changes.append((now, buffer, sign))
        self.clock += estimates.durations()[0]
        self._idle(origin + busy_until, self.clock)
        self.phases.append(Span(GPU, name, name, origin, self.clock))
        return outputs

    def _idle(self, start: float, end: float) -> None:
        if end > start:
            self.spans.append(Span(GPU, HOST, HOST, start, end))

    def _count(self, step: h.Step, estimates: Estimates) -> tuple[str, str, str] | None:
        """Adds the step to the totals, and returns its span's lane, kind and name."""
        self.launching_time += work.host_time(step)
        if isinstance(step, h.Launch | h.LibraryCall):
            self.flops += estimates.work(step).flops
            name = step.kernel.source.name if isinstance(step, h.Launch) else str(step.node.origin)
            return GPU, estimates.work(step).kind, name
        if not isinstance(step, h.Communicate | h.Wait):
            return None
        axis, name = _described(step.node)
        if isinstance(step, h.Wait):
            return GPU, WAITING + axis, name
        self.bytes_sent[axis] += estimates.bytes_sent(step.node)
        return axis, _SENDING, name

    def times(self) -> Counter[str]:
        """Returns what the GPU's time goes to."""
        totals: dict[str, float] = defaultdict(float)
        for span in self.spans:
            if span.lane == GPU:
                totals[span.kind] += span.end - span.start
        return Counter(totals)

    def memory_curve(self) -> list[tuple[float, tuple[int, ...]]]:
        """Returns the bytes of each of the `KINDS`, after every allocation and release."""
        held, curve = dict.fromkeys(KINDS, 0), []
        for time, buffer, sign in self._changes:
            held[buffer.kind or BUFFERS] += sign * -(-buffer.nbytes // _BLOCK) * _BLOCK
            curve.append((time, (*held.values(),)))
        return curve


def _described(communication: Node) -> tuple[str, str]:
    """Returns its mesh axis, and its name."""
    op = members_of(communication.op)[0]
    axis = op.mesh.names[op.axis] if isinstance(op, Collective) else "other meshes"
    return axis, f"{type(op).__name__} for {report.cause(communication)}"
