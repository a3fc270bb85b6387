"""Replaces small collectives by ops that fuse into kernels, where a group has peer memory.

    all-gather       send to all, receive
                     with its matmul: leave the shard for the others, pull theirs
    all-to-all       send a part to each, receive
    reduce-scatter   send a part to each, receive and combine
    all-reduce       one-shot: send to all, receive and combine
                     two-shot: a reduce-scatter and an all-gather, which send less but wait twice

`ir/ops/peer.py` has the ops. A bucket of collectives shares one exchange. The members of a group
must all choose alike, so the choice depends only on the collective and on its operand's type.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from distfuse.ir import compose
from distfuse.ir.dtypes import Category, DType
from distfuse.ir.expr import Int, ceildiv, product
from distfuse.ir.graph import Graph, Node, Origin, Value
from distfuse.ir.guards import at_most, divides
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Coalesced,
    Collective,
    Combining,
    ReduceScatter,
)
from distfuse.ir.ops.fallback import Fallback
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.peer import PeerExchange, Pull, Receive, Send, is_pulled, scatters
from distfuse.ir.ops.reduce import MAX, MIN
from distfuse.ir.ops.views import Broadcast, Reshape, Slice
from distfuse.ir.placement import Mesh
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.ir.simplify import is_empty

# A kernel's stream stalls until its exchange ends, while NCCL's collectives overlap with later
# work. So only those whose time is mostly latency go through peer memory.
_MAX_BYTES = 8 << 20  # that a rank receives in one exchange
_MAX_ONE_SHOT_BYTES = 2 << 20  # likewise, on more than two ranks
_MAX_EXPOSED_BYTES = 1 << 20  # of a whole tensor, if NCCL could hide its collective
_MAX_MEMBERS = 8  # of a bucket, each of which may need kernels of its own
_ALIGNMENT = 128


@dataclass(frozen=True)
class PeerMemory:
    """Which mesh axes have peer memory, as all ranks of each mesh have agreed."""

    axes: frozenset[tuple[Mesh, int]] = frozenset()
    capacity: int = 0  # the bytes that one exchange can use of an arena
    refusals: tuple[tuple[tuple[Mesh, int], str], ...] = ()  # why other axes have none


NO_PEER_MEMORY = PeerMemory()


class _Message(NamedTuple):
    op: Collective
    x: Value
    origin: Origin
    counts: tuple[Value, ...] = ()  # the other operands of a `PaddedAllToAll`

    @property
    def received_bytes(self) -> Int:
        return self.x.type.nbytes * (1 if scatters(self.op) else self.op.ranks)

    @property
    def is_two_shot(self) -> bool:
        is_large = isinstance(self.op, AllReduce) and self.op.ranks > 2
        return is_large and not at_most(self.received_bytes, _MAX_ONE_SHOT_BYTES)


def peer_collectives(graph: Graph, memory: PeerMemory) -> tuple[Graph, tuple[str, ...]]:
    """Returns the new graph, and notes on the collectives that it leaves to NCCL."""
    if memory == NO_PEER_MEMORY:
        return graph, ()
    chosen, notes = dict[Node, list[_Message]](), dict[str, None]()
    for node in graph.nodes:
        if not (messages := _messages(node)):
            continue
        if reason := _refusal(node, messages, memory):
            axis = messages[0].op.mesh.names[messages[0].op.axis]
            notes[f"NCCL, not peer memory, carries collectives over {axis} {reason}."] = None
        else:
            chosen[node] = messages

    def rule(b: Rewriter, node: Node) -> Sequence[Value] | None:
        if isinstance(node.op, Fallback) and node.op.is_custom:
            # It may make exchanges of its own, so it must not run while a buffer awaits its reader.
            return b.with_op(node, replace(node.op, effects=True))
        if node not in chosen:
            return None
        return _through_peers(
            b,
            [
                m._replace(x=b.new[m.x], counts=tuple(b.new[x] for x in m.counts))
                for m in chosen[node]
            ],
        )

    return rewrite(graph, rule) if chosen else graph, tuple(notes)


def _messages(node: Node) -> list[_Message]:
    """Lists the node's collectives, if it has any that move data and all are of a fusible kind."""
    if isinstance(op := node.op, Coalesced):
        messages = [*map(_Message, op.members, node.args, op.origins)]
    elif isinstance(op, Collective):
        messages = [_Message(op, node.args[0], node.origin, node.args[1:])]
    else:
        return []
    is_fusible = all(
        isinstance(op, AllGather | AllReduce | AllToAll | ReduceScatter)
        and op.ranks > 1
        and not is_empty(x)
        and not (isinstance(op, Combining) and op.combiner in (MAX, MIN) and _is_unordered(x.dtype))
        for op, x, *_ in messages
    )
    return messages if is_fusible else []


def _is_unordered(dtype: DType) -> bool:
    return dtype.category is Category.COMPLEX


def _refusal(node: Node, messages: Sequence[_Message], memory: PeerMemory) -> str | None:
    if (axis := (messages[0].op.mesh, messages[0].op.axis)) not in memory.axes:
        return f"because {dict(memory.refusals).get(axis, 'it has none')}"
    if isinstance(node.op, Coalesced) and node.op.of_weights:
        return "for FSDP, so that they overlap with other work"
    if len(messages) > _MAX_MEMBERS:
        return f"in buckets of more than {_MAX_MEMBERS}"
    if isinstance(op := node.op, Collective):
        if op.with_matmul:  # which hides it, and has checked its size
            return None
        size = messages[0].x.type.nbytes * (op.ranks if isinstance(op, AllGather) else 1)
        if op.has_slack and not at_most(size, _MAX_EXPOSED_BYTES):
            return f"of more than {_MAX_EXPOSED_BYTES:,} bytes that it can hide behind other work"
    # NCCL would send the padding too.
    limit = memory.capacity if messages[0].counts else min(memory.capacity, _MAX_BYTES)
    sizes = (
        _parts(m) * m.op.ranks * m.x.dtype.itemsize if m.is_two_shot else m.received_bytes
        for m in messages
    )
    if not at_most(sum(map(_aligned, sizes)), limit):
        return f"that need more than {limit:,} bytes of it"
    return None


def _through_peers(b: Rewriter, messages: Sequence[_Message]) -> list[Value]:
    first = [_reduce_scatter_for(b, m) if m.is_two_shot else m for m in messages]
    results = _exchange(b, first)
    second = {
        k: _Message(AllGather(m.op.mesh, m.op.axis), results[k], m.origin)
        for k, m in enumerate(messages)
        if m.is_two_shot
    }
    for k, gathered in zip(second, _exchange(b, [*second.values()]) if second else ()):
        x = messages[k].x
        flat = b.add(Reshape((product(gathered.shape),)), gathered)
        results[k] = b.add(Reshape(x.shape), b.add(Slice(0, 0, product(x.shape)), flat))
    return results


def _parts(message: _Message) -> Int:
    """Returns how many elements of a two-shot all-reduce each rank sums."""
    return ceildiv(product(message.x.shape), message.op.ranks)


def _reduce_scatter_for(b: Rewriter, message: _Message) -> _Message:
    op, x, b.origin, _ = message
    assert isinstance(op, AllReduce)
    if not divides(op.ranks, size := product(x.shape)):
        padding = _parts(message) * op.ranks - size
        x = compose.pad(b, b.add(Reshape((size,)), x), 0, 0, padding, b.constant(0, x.dtype))
    x = b.add(Reshape((op.ranks, product(x.shape) // op.ranks)), x)
    return _Message(ReduceScatter(op.mesh, op.axis, op.combiner), x, message.origin)


def _exchange(b: Rewriter, messages: Sequence[_Message]) -> list[Value]:
    """Builds the messages' collectives as one exchange, and returns their results."""
    offset: Int = 0
    sent, results = [], []
    for count, message in enumerate(messages, 1):
        op, x, b.origin, counts = message
        send = Send(
            tuple(range(x.ndim)), collective=op, offset=offset, signals=count == len(messages)
        )
        sent.append(b.add(send, x, *(_skips(b, x, n) for n in counts[:1])))
        offset += _aligned(message.received_bytes)
    exchange = PeerExchange(tuple(m.op for m in messages), tuple(m.origin for m in messages))
    for (op, _, origin, counts), buffer in zip(messages, b.add_all(exchange, *sent)):
        b.origin = origin
        if isinstance(op, Combining):
            results.append(b.add(Receive(op.combiner), buffer))
        elif is_pulled(op):
            results.append(b.add(Pull(), buffer))
        else:
            skips = (_skips(b, buffer, n) for n in counts[1:])
            entries = b.add(Reshape((1, *buffer.shape)), buffer)
            results.append(b.add(Receive(None), entries, *skips))
    return results


def _skips(b: Rewriter, x: Value, counts: Value) -> Value:
    """Is 0 in the first `counts[i]` rows of `x[i]`, and -1 in the others."""
    rows = b.add(
        Broadcast(x.shape[:2], (1,)), compose.cast(b, b.add(Iota(x.shape[1])), counts.dtype)
    )
    is_past = b.add(fn.GE, rows, b.add(Broadcast(x.shape[:2], (0,)), counts))
    return b.add(Broadcast(x.shape, (0, 1)), b.add(fn.NEG, compose.cast(b, is_past, DType.i32)))


def _aligned(nbytes: Int) -> Int:
    return ceildiv(nbytes, _ALIGNMENT) * _ALIGNMENT
