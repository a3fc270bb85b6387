"""Checks that the host programs of all ranks communicate alike, and cannot deadlock.

It simulates them with blocking communication: a rank stays at each call until its peers have
reached the matching one. Real calls are asynchronous, so programs that finish here finish there
too. The check shares no logic with the partitioner, whose output it verifies.

In peer memory, the blocking call is the kernel that sets the flags. The check also follows each
rank's kernels, to see that they use a symmetric buffer only while its exchange owns it.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from distfuse.ir.errors import CommunicatorError
from distfuse.ir.graph import Node, Value
from distfuse.ir.op import Evaluate
from distfuse.ir.ops.collectives import BroadcastFrom, Communication, SendRecv
from distfuse.ir.ops.peer import PeerExchange, Send
from distfuse.ir.ops.ragged import RaggedAllToAll
from distfuse.ir.placement import Mesh
from distfuse.ir.tensor_type import TensorType
from distfuse.planner import host_ir as h
from distfuse.planner.inspect.report import cause

# What identifies matching calls: the ranks of a process group, and those of them that take part.
_Match = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass
class _BlockingCall:
    node: Node
    unmatched: dict[_Match, str]  # what this rank contributes to each match that it still waits for


def verify(
    programs: Mapping[int, tuple[h.Program, Evaluate]], represented: Container[int] = ()
) -> None:
    """Raises `CommunicatorError` on a fault. It takes each rank's program and size evaluator.

    Collectives leave out the ranks that are `represented` by others: see `representatives`.
    """
    remaining = {rank: _calls_of(rank, *pair, represented) for rank, pair in programs.items()}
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


def representatives(mesh: Mesh, behaviours: Sequence[Hashable]) -> list[int]:
    """Returns a small grid of ranks whose programs can be verified in place of all the mesh's.

    Ranks with equal `behaviours`, which are in mesh order, run the same collectives along the same
    axes, on the same shapes. Where two slices of the mesh behave alike throughout, each rank of the
    second can keep in step with its counterpart in the first, and so adds neither a mismatch nor a
    wait.
    """
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(x, len(numbers)) for x in behaviours]
    grids = torch.tensor([kinds, mesh.ranks], device="cpu").view(2, *mesh.shape)
    for axis in range(len(mesh.shape)):
        firsts: dict[tuple[int, ...], int] = {}
        for k, part in enumerate(grids[0].unbind(axis)):
            firsts.setdefault((*part.flatten().tolist(),), k)
        grids = grids.index_select(axis + 1, torch.tensor([*firsts.values()], device="cpu"))
    return grids[1].flatten().tolist()


def _communications(rank: int, program: h.Program) -> Iterator[Node]:
    """Yields the communications in the order in which they block, and checks those of kernels."""
    started = (step.node for step in program.steps if isinstance(step, h.Communicate))
    exchange_of = {x: node for node in started if _is_exchange(node) for x in node.args}
    signalled: dict[tuple[int, ...], Node] = {}  # by group, the last exchange
    sent: dict[tuple[int, ...], set[Value]] = defaultdict(set)  # since then

    def group_of(exchange: Node) -> tuple[int, ...]:
        assert isinstance(exchange.op, PeerExchange)
        return exchange.op.group_ranks(rank)

    def require(holds: bool, fault: str, exchange: Node) -> None:
        if not holds:
            raise CommunicatorError(f"Rank {rank} {fault} {exchange.op} for {cause(exchange)}.")

    for step, _ in program.executed():
        if isinstance(step, h.Communicate) and _is_exchange(node := step.node):
            require(signalled.get(group_of(node)) is node, "has set no flag for", node)
        elif isinstance(step, h.Communicate):
            yield step.node
        elif isinstance(step, h.Launch):
            for node in (x.node for x in step.segment.inputs if _is_exchange(x.node)):
                is_current = signalled.get(group_of(node)) is node
                require(is_current, "reads too early or too late the buffer of", node)
            sends = {x: exchange_of[x] for x in step.segment.outputs if x in exchange_of}
            for value, node in sends.items():
                sent[group_of(node)].add(value)
            for node in (n for x, n in sends.items() if _signals(x)):
                is_complete = sent.pop(group_of(node)) == set(node.args)
                require(is_complete, "sets its flags without having stored just the data of", node)
                signalled[group_of(node)] = node
                yield node


def _is_exchange(node: Node) -> bool:
    return isinstance(node.op, PeerExchange)


def _signals(value: Value) -> bool:
    return isinstance(op := value.node.op, Send) and op.signals


def _calls_of(
    rank: int, program: h.Program, evaluate: Evaluate, represented: Container[int]
) -> Iterator[_BlockingCall]:
    def shown(tensor: TensorType) -> str:
        return str(TensorType(tensor.dtype, tuple(map(evaluate, tensor.shape))))

    for node in _communications(rank, program):
        op = node.op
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
            if isinstance(op, RaggedAllToAll):  # Only its rows are alike.
                types = [TensorType(types[0].dtype, types[0].shape[1:])]
            text = f"{op} of {', '.join(map(shown, types))}"
            if sends := [x.node.op for x in node.args if isinstance(x.node.op, Send)]:
                text += f" at offsets {[evaluate(send.offset) for send in sends]}"
            members = tuple(x for x in group_ranks if x not in represented)
            unmatched = {(group_ranks, members): text}
        if unmatched:
            yield _BlockingCall(node, unmatched)
