"""Orders a pipeline's passes and transfers. It needs no ranks.

`owners` gives the mesh of each stage. With a stage for each mesh, the order is 1F1B: after a
warm-up, a mesh alternates forward (F) and backward (b) passes, so it holds the activations of only
as many microbatches as there are stages from it on. With three stages and four microbatches:

    F0 F1 F2             b0    F3 b1       b2       b3
       F0 F1       b0    F2 b1    F3 b2       b3
          F0 b0    F1 b1    F2 b2    F3 b3

A mesh with several stages takes them in turns, each for a round of microbatches, which is
Megatron's interleaved schedule. torch.distributed.pipelining has both, but only for its own stage
objects, for stages that go round the meshes in order, and for some numbers of microbatches.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Node, Origin
from distfuse.ir.guards import current
from distfuse.ir.ops.collectives import SendRecv
from distfuse.ir.ops.leaves import Input
from distfuse.ir.tensor_type import TensorType
from distfuse.planner import host_ir
from distfuse.planner.inspect.verify import verify

Link = tuple[int, int]  # a stage, and a later one that reads its results


class Action(NamedTuple):
    stage: int
    microbatch: int
    is_backward: bool


class Slot(NamedTuple):
    """When an action runs, if a forward pass takes one unit of time and a backward pass two."""

    start: int
    end: int
    action: Action


class Message(NamedTuple):
    """A microbatch's activations on a link, or else their gradients."""

    link: Link
    microbatch: int
    is_backward: bool

    @property
    def sender(self) -> int:
        return self.link[self.is_backward]

    @property
    def receiver(self) -> int:
        return self.link[not self.is_backward]


class Exchange(NamedTuple):
    """What a mesh starts to send and to receive at once, so that crossing messages cannot block."""

    sends: list[Message]
    receives: list[Message]


def timeline(owners: Sequence[int], microbatches: int) -> list[Slot]:
    """Returns all actions in the order in which they start."""
    meshes, last = sorted({*owners}), len(owners) - 1
    rounds = [range(microbatches)[k : k + len(meshes)] for k in range(0, microbatches, len(meshes))]
    if len(rounds) > 1 and len(rounds[-1]) < len(meshes):  # A short round would leave bubbles.
        rounds[-2:] = [range(rounds[-2].start, microbatches)]
    forward, backward, limit = {}, {}, {}
    for mesh in meshes:
        own = [stage for stage, owner in enumerate(owners) if owner == mesh]
        forward[mesh] = deque(Action(s, m, False) for part in rounds for s in own for m in part)
        backward[mesh] = deque(
            Action(s, m, True) for part in rounds for s in reversed(own) for m in part
        )
        # How many forward passes may await their backward pass.
        per_later_stage = 2 if len(owners) > len(meshes) else 1
        limit[mesh] = (len(own) - 1) * len(rounds[-1]) + per_later_stage * (last - own[-1]) + 1
    ends: dict[Action, int] = {}
    slots, busy_until, now = list[Slot](), dict.fromkeys(meshes, 0), 0

    def is_ready(action: Action) -> bool:
        stage, microbatch, is_backward = action
        if is_backward:
            before = Action(min(stage + 1, last), microbatch, stage < last)
        else:
            before = Action(stage - 1, microbatch, False)
        return before.stage < 0 or ends.get(before, now + 1) <= now

    while any(backward.values()):
        for mesh in meshes:
            may_go_on = forward[mesh] and len(backward[mesh]) - len(forward[mesh]) < limit[mesh]
            queue = forward[mesh] if may_go_on else backward[mesh]
            if busy_until[mesh] <= now and queue and is_ready(queue[0]):
                action = queue.popleft()
                ends[action] = busy_until[mesh] = now + 1 + action.is_backward
                slots.append(Slot(now, ends[action], action))
        if later := [end for end in busy_until.values() if end > now]:
            now = min(later)
        else:  # Stages in an irregular order may need more room. The next forward pass is ready.
            limit[next(m for m in meshes if forward[m] and is_ready(forward[m][0]))] += 1
    return slots


@functools.lru_cache(maxsize=64)
def programs(
    owners: tuple[int, ...], links: tuple[Link, ...], microbatches: int
) -> dict[int, list[Action | Exchange]]:
    """Returns the steps of each mesh.

    Both ends start a transfer at the time at which its data is complete. So all meshes meet their
    transfers in one order, and none can wait for another in a circle.
    """
    steps = {mesh: dict[tuple[int, bool], Action | Exchange]() for mesh in owners}

    def exchange(stage: int, time: int) -> Exchange:
        found = steps[owners[stage]].setdefault((time, False), Exchange([], []))
        assert isinstance(found, Exchange)
        return found

    for start, end, action in timeline(owners, microbatches):
        steps[owners[action.stage]][start, True] = action
        for link in links:
            message = Message(link, action.microbatch, action.is_backward)
            if message.sender == action.stage and owners[link[0]] != owners[link[1]]:
                exchange(message.sender, end).sends.append(message)
                exchange(message.receiver, end).receives.append(message)
    ordered = {mesh: [own[key] for key in sorted(own)] for mesh, own in steps.items()}
    _verify(owners, ordered)
    return ordered


def _verify(owners: Sequence[int], steps: dict[int, list[Action | Exchange]]) -> None:
    """Checks the exchanges as those of a host program. Each transfer gets a size of its own."""
    sizes = defaultdict[tuple[Message, ...], int](itertools.count(1).__next__)
    origin, meshes = Origin("the pipeline's schedule"), (*sorted(steps),)

    def by_peer(messages: Iterable[Message], mesh: int) -> dict[int, TensorType]:
        found = defaultdict[int, list[Message]](list)
        for x in messages:
            found[next(owners[stage] for stage in x.link if owners[stage] != mesh)].append(x)
        return {peer: TensorType(DType.u8, (sizes[(*xs,)],)) for peer, xs in found.items()}

    def step(exchange: Exchange, mesh: int) -> host_ir.Communicate:
        sends, receives = by_peer(exchange.sends, mesh), by_peer(exchange.receives, mesh)
        sent = [Node(Input(0, x), [], origin, [x]).results[0] for x in sends.values()]
        op = SendRecv("SendReceive", meshes, (*sends,), (*receives.items(),))
        return host_ir.Communicate(Node(op, sent, origin, op.types()))

    def program(mesh: int) -> host_ir.Program:
        exchanges = (x for x in steps[mesh] if isinstance(x, Exchange))
        return host_ir.Program((), tuple(step(x, mesh) for x in exchanges), ())

    verify({mesh: (program(mesh), current) for mesh in meshes})
