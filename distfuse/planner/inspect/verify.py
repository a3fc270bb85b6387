"""Checks that the ranks' programs match, and cannot deadlock.

It plays them under the strictest rule: a rank stays at each communication until its peers are
there too. A real rank starts one and goes on, so what ends here ends there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from distfuse.ir.errors import CommunicatorError
from distfuse.ir.graph import Node
from distfuse.ir.op import Evaluate
from distfuse.ir.ops.collectives import BroadcastFrom, Communication, SendRecv
from distfuse.ir.tensor_type import TensorType
from distfuse.planner import host_ir as h
from distfuse.planner.inspect.report import cause

Meeting = tuple[tuple[int, ...], tuple[int, ...]]  # a group's team, and who of it meets


@dataclass
class _Stop:
    node: Node
    meetings: dict[Meeting, str]  # each that has yet to happen, with what this rank brings


def verify(programs: Mapping[int, tuple[h.Program, Evaluate]]) -> None:
    """Takes each rank's program, with the values of its sizes."""
    journeys = {rank: _stops(rank, *pair) for rank, pair in programs.items()}
    standing: dict[int, _Stop] = {}
    arrived: dict[Meeting, list[int]] = {}
    ready = deque(journeys)
    while ready:
        rank = ready.popleft()
        if not (stop := next(journeys[rank], None)):
            continue
        standing[rank] = stop
        for meeting in list(stop.meetings):
            arrived.setdefault(meeting, []).append(rank)
            if len(arrived[meeting]) < len(meeting[1]):
                continue
            expected = stop.meetings[meeting]
            for member in arrived.pop(meeting):
                if (own := standing[member].meetings.pop(meeting)) != expected:
                    raise CommunicatorError(
                        f"Rank {rank} has {expected} for {cause(stop.node)}, where rank {member} "
                        f"has {own} for {cause(standing[member].node)}."
                    )
                if not standing[member].meetings:
                    del standing[member]
                    ready.append(member)
    if standing:
        stuck = [
            f"rank {r} at {x.node.op} for {cause(x.node)}" for r, x in sorted(standing.items())
        ]
        raise CommunicatorError(f"The ranks would wait for ever: {'; '.join(stuck[:8])}.")


def _stops(rank: int, program: h.Program, evaluate: Evaluate) -> Iterator[_Stop]:
    def shown(tensor: TensorType) -> str:
        return str(TensorType(tensor.dtype, tuple(map(evaluate, tensor.shape))))

    for step, _ in program.executed():
        if not isinstance(step, h.Communicate):
            continue
        node, op = step.node, step.node.op
        assert isinstance(op, Communication)
        group_ranks, types = op.group_ranks(rank), [x.type for x in node.args]
        meetings: dict[Meeting, str]
        if isinstance(op, SendRecv):
            pairs = [(rank, peer) for peer in op.sends] + [(peer, rank) for peer, _ in op.receives]
            types += (tensor for _, tensor in op.receives)
            meetings = {
                (group_ranks, pair): f"a transfer of {shown(x)}" for pair, x in zip(pairs, types)
            }
        else:
            types = types or ([op.type] if isinstance(op, BroadcastFrom) else [])
            meetings = {(group_ranks, group_ranks): f"{op} of {', '.join(map(shown, types))}"}
        if meetings:
            yield _Stop(node, meetings)
