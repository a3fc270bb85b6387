"""`Peers` does what a sharded call needs of the other ranks, around the host function.

It is built once for each `BoundCall`, from the checked call and its program. On every run it gives
the communicator the call's fingerprint for the desync check, and the host function its groups.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from distfuse.ir.ops.collectives import SendRecv
from distfuse.planner.host_ir import Communicate, Program
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.comm.groups import Group
from distfuse.runtime.executor.host_function import communications_by_group
from distfuse.runtime.jit.arguments import CheckedCall, TensorArgument
from distfuse.runtime.jit.definition import Definition, NumberParameter, TensorParameter

T = TypeVar("T")


class Peers:
    def __init__(self, definition: Definition, call: CheckedCall, program: Program) -> None:
        self._communicator, self._device = Communicator.instance(), call.device
        # A definition without a mesh gets no desync check: its collectives were written by the
        # caller, and ranks may rightly run different graphs.
        self._ranks, self._program = definition.ranks, program
        self._fingerprint = Fingerprint.of(
            _fingerprint_fields(definition, call, program) if self._ranks else ()
        )
        rank = self._communicator.rank()
        self._rank_groups = [
            op.group_ranks(rank) for op in communications_by_group(program).values()
        ]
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
        transfers = [op for op in ops if isinstance(op, SendRecv)]
        return {peer for op in transfers for peer in (*op.sends, *(x for x, _ in op.receives))}


def _fingerprint_fields(
    definition: Definition, call: CheckedCall, program: Program
) -> Iterator[tuple[str, str]]:
    """Yields the fingerprint's labelled fields, the likeliest causes of a desync first."""
    yield "the number of arguments", str(len(call.arguments))
    for k, (parameter, argument) in enumerate(zip(definition.parameters, call.arguments)):
        text = f"a scalar of {parameter.dtype}"
        if isinstance(parameter, TensorParameter) and parameter.shape:
            assert isinstance(argument, TensorArgument)
            place = f" in {parameter.sharding}" if parameter.sharding else ""
            text = f"{parameter.dtype}{list(argument.shape)}{place}"
        elif isinstance(parameter, NumberParameter) and parameter.shapes_graph:
            text = f"the number {argument}"
        yield f"argument {k}", text
    yield "the kind of device", call.device.type
    # The text is interned because it can be 100 KB, and the log of calls keeps it for each shape.
    yield "the communication", sys.intern(", ".join(program.communications))
    yield (
        "the definition",
        f"{definition.op_count} ops with the digest {definition.digest}",
    )
