"""The state that the stages of one kernel share while they are lowered.

`kernel.lower` makes one `Context` and passes it to every stage. Besides the kernel's `Resources`,
it records where each value of the segment can be read from.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from distfuse.codegen.kernel_ir import Array, PeerGroup, Statement, Variable
from distfuse.codegen.lowering.buffers import Buffer
from distfuse.codegen.lowering.resources import Resources
from distfuse.codegen.schedule import Binding
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value


class OutputTile(NamedTuple):
    """The tile of a matmul's result that the epilogue is working on."""

    row: Int  # its first
    column: Int
    width: int
    number: Int  # how many tiles the block has finished before it


@dataclass(kw_only=True)
class Context(Resources):
    segment: Segment
    gpu: GpuSpec
    inputs: dict[Value, Array | Variable] = field(default_factory=dict)
    outputs: dict[Value, Array] = field(default_factory=dict)
    buffers: dict[Value, Buffer] = field(default_factory=dict)  # each value's latest on-chip copy
    # Along these, the matmul picks the block that stores, so the epilogue needs no predicate.
    split_k_bindings: set[Binding] = field(default_factory=set)
    hoisted: dict[Hashable, Array] = field(default_factory=dict)  # loop-invariant loads
    ahead_of_loop: list[Statement] = field(default_factory=list)  # hoisted loads not yet placed
    entries: dict[Value, list[Array]] = field(default_factory=dict)  # of a `Send`, by member
    output_tile: OutputTile | None = None
    keeps_loads_early: bool = False  # see `KernelIR`
    pacer: Array | None = None  # spreads a matmul's stores to peers out in time (matmul.cuh)
    peer_groups: list[PeerGroup] = field(default_factory=list)
    before_wait: list[Statement] = field(default_factory=list)  # see `KernelIR`

    def is_materialised(self, value: Value) -> bool:
        """Whether the value can be read from an input or a buffer, rather than computed."""
        return value in self.buffers or value in self.inputs
