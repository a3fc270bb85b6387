"""What the stages of one kernel share while they are lowered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.kernel_ir import Array, Statement, TensorMap, Variable
from distfuse.codegen.schedule import Axis, Binding, Memory
from distfuse.codegen.segment import Segment
from distfuse.hardware import GpuSpec
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value

if TYPE_CHECKING:
    from distfuse.codegen.lowering.buffers import Buffer


@dataclass
class Context:
    segment: Segment
    gpu: GpuSpec
    parallel: dict[Binding, Axis]
    inputs: dict[Value, Array | Variable] = field(default_factory=dict)
    outputs: dict[Value, Array] = field(default_factory=dict)
    buffers: dict[Value, Buffer] = field(default_factory=dict)  # each value's latest, on the chip
    shared: list[Array] = field(default_factory=list)
    exchanged: set[Array] = field(default_factory=set)  # read by other threads than their writers
    mailboxes: list[Array] = field(default_factory=list)
    gates: dict[Array, int] = field(default_factory=dict)  # with the arrivals that end a round
    maps: list[TensorMap] = field(default_factory=list)
    scratch: dict[Array, bool] = field(default_factory=dict)  # with whether it starts as zeros
    alike: set[Binding] = field(default_factory=set)  # whose blocks settle which of them stores
    headers: list[str] = field(default_factory=list)
    hoisted: dict[Hashable, Array] = field(default_factory=dict)  # loads that a loop would repeat
    ahead_of_loop: list[Statement] = field(default_factory=list)  # those not yet placed
    _names: Counter[str] = field(default_factory=Counter)

    def holds(self, value: Value) -> bool:
        return value in self.buffers or value in self.inputs

    def name(self, stem: str) -> str:
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}"

    def gate_array(self, stem: str, count: int, arrivals: int) -> Array:
        """They are open when the first stage starts."""
        gates = self.array(stem, DType.i64, Memory.SHARED, count)
        self.gates[gates] = arrivals
        self.headers.append("pipelines.cuh")
        return gates

    def scratch_array(self, stem: str, dtype: DType, size: Int, *, zeroed: bool) -> Array:
        """Global memory through which the blocks of one launch pass each other values."""
        array = Array(self.name(stem), dtype, Memory.GLOBAL, size, aliased=True)
        self.scratch[array] = zeroed
        return array

    def array(
        self, stem: str, dtype: DType, memory: Memory, size: Int, alignment: int = MAX_ACCESS_BYTES
    ) -> Array:
        array = Array(self.name(stem), dtype, memory, size, alignment)
        if memory is Memory.SHARED:
            self.shared.append(array)
        return array
