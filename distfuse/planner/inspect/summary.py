"""The totals with which `explain` opens: launches, bytes, time, memory and repeated arithmetic.

`Summary.of` adds up one host program. `then` joins two, so a model's passes have one summary too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from distfuse.ir.graph import Node, Origin
from distfuse.ir.op import Evaluate
from distfuse.ir.ops import collectives as c
from distfuse.ir.ops.peer import PeerExchange
from distfuse.ir.ops.ragged import PaddedAllToAll, RaggedAllToAll
from distfuse.mesh.partition_types import Arithmetic
from distfuse.planner import host_ir as h
from distfuse.planner.inspect.estimates import Estimates

_NAMES = {
    c.AllGather: "all-gather",
    c.AllReduce: "all-reduce",
    c.AllToAll: "all-to-all",
    PaddedAllToAll: "padded all-to-all",
    RaggedAllToAll: "ragged all-to-all",
    c.ReduceScatter: "reduce-scatter",
    c.ReduceTo: "reduce",
    c.Shift: "shift",
}
_MAX_ORIGINS = 5


class _Repeat(NamedTuple):
    origin: Origin
    ranks: int
    axes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.origin} runs alike on the {self.ranks} ranks along {' and '.join(self.axes)}"


@dataclass(frozen=True)
class Flops:
    """The FLOPs of all ranks together, and those of them that another rank has done already."""

    total: int = 0
    repeated: Counter[_Repeat] = field(default_factory=Counter)

    @staticmethod
    def of(calls: Iterable[Arithmetic], evaluate: Evaluate) -> Flops:
        total, repeated = 0, Counter[_Repeat]()
        for call in calls:
            flops = evaluate(call.flops)
            total += flops * call.copies
            repeated[_Repeat(call.origin, call.copies, call.axes)] += flops * (call.copies - 1)
        return Flops(total, +repeated)

    def __add__(self, other: Flops) -> Flops:
        return Flops(self.total + other.total, self.repeated + other.repeated)

    @property
    def repeated_share(self) -> float:
        return self.repeated.total() / max(self.total, 1)

    def lines(self) -> Iterator[str]:
        """Leaves out what rounds to nothing, such as a table of rotary angles."""
        largest = self.repeated.most_common(_MAX_ORIGINS)
        if shown := [(x, flops / self.total) for x, flops in largest if 1000 * flops >= self.total]:
            yield f"repeated arithmetic: {self.repeated_share:.1%} of {self.total:,} FLOPs"
            yield from (f"  {share:.1%}: {repeat}" for repeat, share in shown)


@dataclass(frozen=True)
class Summary:
    """All figures but `flops` are one rank's. Times are in microseconds."""

    gpu: str = ""
    steps: Counter[type[h.Step]] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)  # by collective and mesh axis
    payloads: Counter[str] = field(default_factory=Counter)  # likewise, in bytes
    time: float = 0.0
    waiting: float = 0.0
    peak_bytes: int = 0
    kept_bytes: int = 0  # by how much the memory in use has grown at the end
    flops: Flops = Flops()

    @staticmethod
    def of(program: h.Program, estimates: Estimates, donated: Container[int] = ()) -> Summary:
        """The inputs at the positions `donated` give back their memory after their last use."""
        steps = [step for step, _ in program.executed()]
        calls, payloads = Counter[str](), Counter[str]()
        for node in (step.node for step in steps if isinstance(step, h.Communicate)):
            parts = _payloads(node, estimates)
            calls.update(parts.keys())
            payloads.update(parts)
        return Summary(
            estimates.hardware.gpu.name,
            Counter(map(type, steps)),
            calls,
            payloads,
            *estimates.durations(),
            *estimates.memory(donated),
            Flops.of(program.arithmetic, estimates.evaluate),
        )

    def then(self, later: Summary) -> Summary:
        return Summary(
            later.gpu,
            self.steps + later.steps,
            self.calls + later.calls,
            self.payloads + later.payloads,
            self.time + later.time,
            self.waiting + later.waiting,
            max(self.peak_bytes, self.kept_bytes + later.peak_bytes),
            self.kept_bytes + later.kept_bytes,
            self.flops + later.flops,
        )

    def lines(self, resident: str = "the inputs") -> list[str]:
        """`resident` names the memory that was in use at the start."""
        steps, payloads = self.steps, self.payloads
        return [
            f"kernels: {steps[h.Launch]}, library calls: {steps[h.LibraryCall]}, "
            f"collectives: {steps[h.Communicate]} on {payloads.total():,} bytes",
            *(f"  {x}: {self.calls[x]} on {payloads[x]:,} bytes" for x in sorted(self.calls)),
            f"estimate for {self.gpu}s: {self.time:,.1f} us, of which {self.waiting:,.1f} us "
            f"waiting; peak memory {self.peak_bytes:,} bytes beyond {resident}",
            *self.flops.lines(),
        ]


def _payloads(node: Node, estimates: Estimates) -> Counter[str]:
    """Returns a communication's bytes by kind. A bucket may hold several kinds."""
    if not isinstance(node.op, c.Coalesced):
        return Counter({_kind(node.op): estimates.payload(node)})
    payloads = Counter[str]()
    way = " in peer memory" * isinstance(node.op, PeerExchange)
    for op, operand, result in zip(node.op.members, node.args, node.results):
        payloads[_kind(op) + way] += max(estimates.size([operand]), estimates.size([result]))
    return payloads


def _kind(op: object) -> str:
    if isinstance(op, c.Collective):
        return f"{_NAMES[type(op)]} over {op.mesh.names[op.axis]}"
    return "between meshes"
