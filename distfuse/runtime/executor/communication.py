"""Writes the calls by which a host function communicates, and finds the groups that it needs.

Each communication op becomes a call of a `Group`'s method (`runtime/comm/groups.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from distfuse.ir.graph import Node, Origin, Value
from distfuse.ir.ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    BroadcastFrom,
    Coalesced,
    Collective,
    Communication,
    ReduceScatter,
    ReduceTo,
    SendRecv,
    Shift,
)
from distfuse.ir.ops.peer import PeerExchange, scatters
from distfuse.ir.ops.ragged import RaggedAllToAll
from distfuse.planner import host_ir as h


def communications_by_group(program: h.Program) -> dict[Hashable, Communication]:
    """Returns one communication for each group that the host function takes, in their order."""
    ops = (step.node.op for step in program.written() if isinstance(step, h.Communicate))
    return {group_key(op): op for op in ops if isinstance(op, Communication)}


def group_key(op: Communication) -> Hashable:
    """Names an op's group. Ranks that share a program have the same keys, not the same groups."""
    op = op.members[0] if isinstance(op, Coalesced) else op
    if isinstance(op, SendRecv | BroadcastFrom):
        return op.ranks
    assert isinstance(op, Collective)
    return op.mesh, op.axis


def start(node: Node, group: str, name: Callable[[Value], str], quote: Callable[[str], str]) -> str:
    """Writes the expression that starts a communication in `group`, and returns its `Work`.

    `name` gives a value's variable, and `quote` a variable that holds some text.
    """
    op, args, results = node.op, [*map(name, node.args)], [*map(name, node.results)]
    assert isinstance(op, Communication)

    def call(op: Communication, origin: Origin, args: list[str], results: list[str]) -> str:
        what = quote(f"{op} for {origin}")
        return f"{group}.{_method(op, group, args, results, what)}"

    if isinstance(op, PeerExchange):
        moves = ((AllToAll if scatters(x) else AllGather)(x.mesh, x.axis) for x in op.members)
        op = Coalesced(tuple(moves), op.origins)
    if not isinstance(op, Coalesced):
        return call(op, node.origin, args, results)
    if isinstance(shared := op.shared, AllGather | ReduceScatter):
        operands = [f"[{', '.join(results)}]", f"[{', '.join(args)}]"]
        what = quote(f"{op} for {op.cause}")
        if isinstance(shared, AllGather):
            return f"{group}.all_gather_coalesced({', '.join(operands)}, {what})"
        operands.append(repr(shared.combiner.name))
        return f"{group}.reduce_scatter_coalesced({', '.join(operands)}, {what})"
    parts = zip(op.members, op.origins, args, results)
    starts = (f"lambda: {call(member, origin, [x], [y])}" for member, origin, x, y in parts)
    return f"{group}.together([{', '.join(starts)}])"


def _method(op: Communication, group: str, args: list[str], results: list[str], what: str) -> str:
    match op:
        case AllGather():
            return f"all_gather({results[0]}, {args[0]}, {what})"
        case AllToAll():
            return f"all_to_all({results[0]}, {args[0]}, {what})"
        case RaggedAllToAll(returns=returns):
            splits = f"*{args[1]}{'[::-1]' * returns}"
            return f"ragged_all_to_all({results[0]}, {args[0]}, {splits}, {what})"
        case Shift(by=by):
            return f"shift({results[0]}, {args[0]}, {by}, {what})"
        case AllReduce(combiner=combiner):
            return f"all_reduce({results[0]}, {combiner.name!r}, {what})"
        case ReduceScatter(combiner=combiner):
            return f"reduce_scatter({results[0]}, {args[0]}, {combiner.name!r}, {what})"
        case ReduceTo(combiner=combiner, root=root):
            return f"reduce({results[0]}, {group}.group_ranks[{root}], {combiner.name!r}, {what})"
        case BroadcastFrom(ranks):
            return f"broadcast({(args or results)[0]}, {ranks[0]}, {what})"
        case SendRecv(sends=sends, receives=receives):
            sent = ", ".join(f"({x}, {peer})" for x, peer in zip(args, sends))
            received = ", ".join(f"({x}, {peer})" for x, (peer, _) in zip(results, receives))
            return f"exchange([{sent}], [{received}], {what})"
    raise AssertionError(op)
