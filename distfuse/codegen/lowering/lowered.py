"""What lowering one stage gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.lowering.buffers import Buffer
from distfuse.codegen.schedule import Axis


@dataclass(frozen=True, slots=True)
class Role:
    """Warps that run beside those of the other stages, through loops of their own."""

    warps: Axis  # which one a thread is in
    alignment: int  # of the first warp's number
    body: Sequence[k.Statement]


@dataclass(frozen=True, slots=True)
class Lowered:
    statements: Sequence[k.Statement]
    buffers: Sequence[Buffer] = ()  # that it fills for later stages
    # Around the loops that it shares with earlier stages.
    before: Sequence[k.Statement] = ()
    after: Sequence[k.Statement] = ()
    prologue: Sequence[k.Statement] = ()  # for all threads, as the kernel starts
    roles: Sequence[Role] = ()
    # In the loops that it leaves open: where anything is to be done, and what ends that.
    guard: Mask = ()
    closing: Sequence[k.Statement] = ()
