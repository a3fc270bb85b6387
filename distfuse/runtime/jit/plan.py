"""The three records that lead from a definition to a running call.

    Plan        a host program with guards on the sizes that it serves; made by a `Specialiser`
    Executable  a plan whose kernels are compiled and loaded for one backend and device
    BoundCall   a plan with the sizes of one call on one rank, and all else needed to run it

A `Fusion` has a few executables, and each serves many bound calls. Inspection (`explain`, `verify`)
reads bound calls that have no executable, so it needs neither a compiler nor the other ranks.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from distfuse.ir.expr import Int, Symbol, substitute
from distfuse.ir.guards import current
from distfuse.planner.host_ir import Program
from distfuse.runtime.backends.choice import Backend
from distfuse.runtime.executor.host_function import HostFunction
from distfuse.runtime.jit.peers import Peers, Traffic
from distfuse.runtime.jit.signature import CallMetadata, Matcher


@dataclass(frozen=True, slots=True)
class Plan:
    """A host program that serves every call which has its static key and passes its guards."""

    static_key: Hashable
    match: Matcher
    program: Program
    symbols: Sequence[Symbol]  # the sizes that the program takes at run time
    guards_coordinates: bool = False  # If not, all ranks of its mesh pass its guards alike.

    def sizes_for(self, metadata: CallMetadata) -> tuple[int, ...] | None:
        """Returns the values of `symbols` in a call, or None if the plan does not serve it."""
        if self.static_key != metadata.static_key:
            return None
        return self.match(*metadata.integers.values())

    def with_sizes(self, metadata: CallMetadata) -> tuple[Plan, tuple[int, ...]]:
        """Pairs a new plan with its sizes in the call that it was made for."""
        sizes = self.sizes_for(metadata)
        assert sizes is not None, "a plan serves the call that it was made for"
        return self, sizes


@dataclass(frozen=True, slots=True, eq=False)
class Executable:
    """A plan, compiled for one backend and device."""

    plan: Plan
    run: HostFunction
    backend: Backend
    device: torch.device
    cpu_scalars: tuple[int, ...]  # the positions of CPU tensors that kernels take as numbers
    device_numbers: tuple[tuple[int, torch.dtype], ...]  # the numbers that they take as tensors
    compile_seconds: float  # planning included
    traffic: Traffic


@dataclass(frozen=True, slots=True, eq=False)
class BoundCall:
    """A plan, bound to a call whose arguments have passed the checks. It holds no tensor."""

    plan: Plan
    sizes: tuple[int, ...]  # the values of the plan's symbols
    rank: int
    executable: Executable | None = None  # None if the call is only inspected
    peers: Peers | None = None  # None if no other rank takes part
    distributed: tuple[int, ...] = ()  # the positions of the `DistributedTensor` arguments

    @property
    def program(self) -> Program:
        return self.plan.program

    def evaluate(self, x: Int) -> int:
        """Returns a size's value in this call. `current` gives that in the plan's first call."""
        return current(substitute(x, dict(zip(self.plan.symbols, self.sizes, strict=True))))
