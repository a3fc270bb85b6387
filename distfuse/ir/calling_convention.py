"""What the caller of a program asks of its inputs and outputs, beyond their values.

The PyTorch frontend fills in a `CallingConvention`. The partitioner and the planner obey it.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from distfuse.ir.shapes import Dims


class Residual(Enum):
    """Marks an output that only a later program reads, such as a value saved for backward.

    It may have any layout, and may share its buffer with another output.
    """

    SAVED = auto()
    PENDING = auto()  # It may also remain a partial result on each rank.


# `Dims` asks for a dense buffer of the output's own, with its axes in this order, slowest first.
# None accepts any strided view, as long as it shares no new buffer with another output.
OutputLayout: TypeAlias = Dims | Residual | None


@dataclass(frozen=True, slots=True)
class CallingConvention:
    output_layouts: tuple[OutputLayout, ...] = ()
    # The inputs come in a list that the program empties, so it can free each after its last use.
    donates_inputs: bool = False
    weights: frozenset[int] = frozenset()  # the positions of the inputs that are parameters
    cuda_graphs: bool = False  # whether repeated calls replay a CUDA graph
    # Whether the caller captures the call. Numbers and the generator's state then come in tensors,
    # which the graph reads anew in each replay, and a lookup does not wait for the host.
    in_callers_graph: bool = False

    def output_layout(self, output: int) -> OutputLayout:
        return self.output_layouts[output] if self.output_layouts else None


DEFAULT_CONVENTION = CallingConvention()
