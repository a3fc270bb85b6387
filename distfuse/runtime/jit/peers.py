"""`Peers` does what a sharded call needs of the other ranks, around the host function.

It is built once for each `BoundCall`, from the checked call and its program. On every run it gives
the communicator the call's fingerprint for the desync check, and the host function its groups.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import memoised
from distfuse.ir.ops.collectives import Communication, SendRecv, Shift, members_of
from distfuse.ir.ops.ragged import RaggedAllToAll
from distfuse.ir.placement import Sharding
from distfuse.planner.host_ir import Communicate, Program
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.comm.groups import Group
from distfuse.runtime.executor.communication import communications_by_group
from distfuse.runtime.jit import peer_memory
from distfuse.runtime.jit.arguments import CheckedCall
from distfuse.runtime.jit.definition import Definition, NumberParameter, TensorParameter

T = TypeVar("T")


class Traffic(NamedTuple):
    """What all the calls of one program need to know of its communication."""

    program: Program
    groups: tuple[Communication, ...]  # one for each group that the host function takes
    text: str  # for the fingerprint. It can be 100 KB, so the log of calls keeps only this copy.

    @staticmethod
    def of(program: Program) -> Traffic:
        groups = tuple(communications_by_group(program).values())
        return Traffic(program, groups, ", ".join(program.communications))

    @property
    def is_ragged(self) -> bool:
        """Whether the host waits to learn how much is sent."""
        steps = (step for step in self.program.written() if isinstance(step, Communicate))
        return any(isinstance(step.node.op, RaggedAllToAll) for step in steps)


class Peers:
    def __init__(self, definition: Definition, call: CheckedCall, traffic: Traffic) -> None:
        self._communicator, self._device = Communicator.instance(), call.device
        # A definition without a mesh gets no desync check: its collectives were written by the
        # caller, and ranks may rightly run different graphs.
        self._ranks, self._program = definition.ranks, traffic.program
        self._fingerprint = Fingerprint.of(
            _fingerprint_fields(definition, call, traffic) if self._ranks else ()
        )
        rank = self._communicator.rank()
        self._rank_groups = [op.group_ranks(rank) for op in traffic.groups]
        self._groups: list[Group] | None = None

    def run(self, launch: Callable[[list[Group]], T]) -> T:
        """Calls `launch` with the groups, and abandons them if it raises.

        The first run waits for the desync check before it connects the groups, because connecting
        to a rank that makes another call would hang.
        """
        with self._communicator.sharded_call(self._ranks):
            if self._ranks:
                self._communicator.check_desync(
                    self._ranks, self._fingerprint, self._groups is None
                )
            if self._groups is None:
                self._groups = self._communicator.groups(self._rank_groups, self._device)
            try:
                return launch(self._groups)
            except BaseException as error:
                peers = self._send_recv_peers()
                for group in dict.fromkeys(self._groups):
                    group.abandon(error, peers & {*group.group_ranks})
                raise

    def _send_recv_peers(self) -> set[int]:
        ops = (step.node.op for step in self._program.written() if isinstance(step, Communicate))
        peers: set[int] = set()
        for op in (y for x in ops for y in members_of(x)):
            if isinstance(op, SendRecv):
                peers.update(op.sends, (peer for peer, _ in op.receives))
            elif isinstance(op, Shift):
                peers.update(op.peers(self._communicator.rank()))
        return peers


@memoised
def _tensor_field(
    position: int, dtype: DType, shape: tuple[int, ...], sharding: Sharding | None
) -> tuple[str, str]:
    return f"argument {position}", f"{dtype}{list(shape)}{_place(sharding)}"


@memoised
def _place(sharding: Sharding | None) -> str:
    return f" in {sharding}" if sharding else ""


def _fingerprint_fields(
    definition: Definition, call: CheckedCall, traffic: Traffic
) -> Iterator[tuple[str, str]]:
    """Yields the fingerprint's labelled fields, the likeliest causes of a desync first."""
    yield "the number of arguments", str(len(call.arguments))
    for k, (parameter, argument) in enumerate(zip(definition.parameters, call.arguments)):
        if isinstance(parameter, TensorParameter) and parameter.shape:
            yield _tensor_field(k, parameter.dtype, argument.shape, parameter.sharding)
        elif isinstance(parameter, NumberParameter) and parameter.shapes_graph:
            yield f"argument {k}", f"the number {argument}"
        else:
            yield f"argument {k}", f"a scalar of {parameter.dtype}"
    yield "the kind of device", call.device.type
    yield "the settings of peer memory", peer_memory.setting(definition.peer_memory)
    yield "the communication", traffic.text
    yield (
        "the definition",
        f"{definition.op_count} ops with the digest {definition.digest}",
    )
