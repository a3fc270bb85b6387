"""What the caller of a program asks of its inputs and outputs, beyond their values."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from distfuse.ir.shapes import Dims


class Residual(Enum):
    """An output that only a later program reads. It may lie anyhow, and share a buffer."""

    SAVED = auto()
    PENDING = auto()  # it may also stay a partial result


# Dims: a buffer of its own, with its axes in this order. None: any view that shares none of ours.
OutputLayout: TypeAlias = Dims | Residual | None


@dataclass(frozen=True, slots=True)
class CallingConvention:
    output_layouts: tuple[OutputLayout, ...] = ()
    donates_inputs: bool = False  # the inputs come in a list that it empties, to free each in turn

    def output_layout(self, output: int) -> OutputLayout:
        return self.output_layouts[output] if self.output_layouts else None


DEFAULT_CONVENTION = CallingConvention()
