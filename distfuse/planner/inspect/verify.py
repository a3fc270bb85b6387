"""Checks that the host programs of all ranks communicate alike, and cannot deadlock.

It simulates them with blocking communication: a rank stays at each call until its peers have
reached the matching one. Real calls are asynchronous, so programs that finish here finish there
too. The check shares no logic with the partitioner, whose output it verifies.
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

# What identifies matching calls: the ranks of a process group, and those of them that take part.
_Match = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass
class _BlockingCall:
    node: Node
    unmatched: dict[_Match, str]  # what this rank contributes to each match that it still waits for


def verify(programs: Mapping[int, tuple[h.Program, Evaluate]]) -> None:
    """Raises `CommunicatorError` on a fault. It takes each rank's program and size evaluator."""
    remaining = {rank: _calls_of(rank, *pair) for rank, pair in programs.items()}
    blocked: dict[int, _BlockingCall] = {}
    arrived: dict[_Match, list[int]] = {}
    ready = deque(remaining)
    while ready:
        rank = ready.popleft()
        if not (call := next(remaining[rank], None)):
            continue
        blocked[rank] = call
        for match in list(call.unmatched):
            arrived.setdefault(match, []).append(rank)
            if len(arrived[match]) < len(match[1]):
                continue
            expected = call.unmatched[match]
            for member in arrived.pop(match):
                if (own := blocked[member].unmatched.pop(match)) != expected:
                    raise CommunicatorError(
                        f"Rank {rank} has {expected} for {cause(call.node)}, where rank {member} "
                        f"has {own} for {cause(blocked[member].node)}."
                    )
                if not blocked[member].unmatched:
                    del blocked[member]
                    ready.append(member)
    if blocked:
        stuck = [f"rank {r} at {x.node.op} for {cause(x.node)}" for r, x in sorted(blocked.items())]
        raise CommunicatorError(f"The ranks would wait for ever: {'; '.join(stuck[:8])}.")


def _calls_of(rank: int, program: h.Program, evaluate: Evaluate) -> Iterator[_BlockingCall]:
    def shown(tensor: TensorType) -> str:
        return str(TensorType(tensor.dtype, tuple(map(evaluate, tensor.shape))))

    for step, _ in program.executed():
        if not isinstance(step, h.Communicate):
            continue
        node, op = step.node, step.node.op
        assert isinstance(op, Communication)
        group_ranks, types = op.group_ranks(rank), [x.type for x in node.args]
        unmatched: dict[_Match, str]
        if isinstance(op, SendRecv):
            pairs = [(rank, peer) for peer in op.sends] + [(peer, rank) for peer, _ in op.receives]
            types += (tensor for _, tensor in op.receives)
            unmatched = {
                (group_ranks, pair): f"a transfer of {shown(x)}" for pair, x in zip(pairs, types)
            }
        else:
            types = types or ([op.type] if isinstance(op, BroadcastFrom) else [])
            unmatched = {(group_ranks, group_ranks): f"{op} of {', '.join(map(shown, types))}"}
        if unmatched:
            yield _BlockingCall(node, unmatched)
