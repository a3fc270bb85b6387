"""Follows a host program's buffers, from their allocation until nothing refers to them any more.

A `Buffer` may outlive the program, so that one that a forward pass saves can be followed into the
backward pass that frees it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distfuse.ir.graph import Value
from distfuse.ir.op import Evaluate
from distfuse.planner import host_ir as h


@dataclass(eq=False)
class Buffer:
    nbytes: int
    holders: int = 0  # the variables that refer to it, in a program or outside
    kind: str = ""  # what it holds, for reports


class Change(NamedTuple):
    step: int  # its position among the executed steps
    buffer: Buffer
    sign: int  # 1 for an allocation, and -1 for a release


def follow(
    program: h.Program, evaluate: Evaluate, given: Sequence[Buffer | None]
) -> tuple[list[Change], list[Buffer | None]]:
    """Takes the inputs' buffers, and returns the changes in order, and the outputs' buffers.

    An input that has no other holder is released after its last use. Each output is one holder.
    """
    changes: list[Change] = []
    variables: dict[tuple[Value, int | None], Buffer] = {}  # by value, and in a loop by chunk

    def bind(value: Value, chunk: int | None, buffer: Buffer | None) -> None:
        if buffer and (value, chunk) not in variables:
            variables[value, chunk] = buffer
            buffer.holders += 1

    def release(position: int, buffer: Buffer) -> None:
        buffer.holders -= 1
        if not buffer.holders:
            changes.append(Change(position, buffer, -1))

    for value, buffer in zip(program.inputs, given):
        bind(value, None, buffer)
    position = 0
    for position, (step, chunk) in enumerate(program.executed()):
        made: Sequence[Value] = ()
        match step:
            case h.Allocate(value):
                made = [value]
            case h.LibraryCall(node, allocates=True):
                made = node.results
            case h.Launch(kernel=kernel) if kernel.scratch:
                scratch = Buffer(
                    sum(evaluate(x.size * x.dtype.itemsize) for x, _ in kernel.scratch)
                )
                changes += (Change(position, scratch, sign) for sign in (1, -1))
            case h.Alias(value, base):
                bind(value, chunk, variables.get((base, chunk)))
            case h.Free(value) if (value, chunk) in variables:
                release(position, variables.pop((value, chunk)))
        for value in made:
            bind(value, chunk, new := Buffer(evaluate(value.type.nbytes)))
            changes.append(Change(position, new, 1))
    outputs = [variables.get((x.value, None)) for x in program.outputs]
    for buffer in filter(None, outputs):
        buffer.holders += 1
    for buffer in variables.values():
        release(position, buffer)
    return changes, outputs
