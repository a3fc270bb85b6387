"""The host IR: what one rank does in one call. Its variables are the graph's values."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeAlias

from distfuse.codegen.generate import Generated
from distfuse.codegen.segment import Segment
from distfuse.ir.graph import Node, Value
from distfuse.ir.placement import Sharding
from distfuse.ir.shapes import Layout, Shape


@dataclass(frozen=True, slots=True)
class Allocate:
    value: Value
    layout: Layout


@dataclass(frozen=True, slots=True)
class Alias:
    """A strided view, which keeps the buffer of `base` alive."""

    value: Value
    base: Value
    layout: Layout


@dataclass(frozen=True, slots=True)
class Free:
    value: Value


@dataclass(frozen=True, slots=True)
class Launch:
    """Fills the segment's outputs, which are allocated."""

    segment: Segment
    kernel: Generated


@dataclass(frozen=True, slots=True)
class Call:
    """A library call, which allocates its own results. Later steps rely on their `layouts`."""

    node: Node
    layouts: tuple[Layout, ...]


@dataclass(frozen=True, slots=True)
class Communicate:
    """Starts a collective. Its operand and its allocated result are busy until `Wait`."""

    node: Node


@dataclass(frozen=True, slots=True)
class Wait:
    node: Node


Step: TypeAlias = Allocate | Alias | Free | Launch | Call | Communicate | Wait


@dataclass(frozen=True, slots=True)
class Output:
    value: Value  # this rank's shard
    shape: Shape  # of the global tensor
    sharding: Sharding | None


@dataclass(frozen=True, slots=True)
class Program:
    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]

    def numbering(self) -> dict[Value, int]:
        """A number for each variable, in the order in which they first appear."""
        values = [*self.inputs, *(value for step in self.steps for value in touched(step))]
        return {value: k for k, value in enumerate(dict.fromkeys(values))}


def touched(step: Step) -> Collection[Value]:
    match step:
        case Allocate(value) | Free(value):
            return (value,)
        case Alias(value, base):
            return (base, value)
        case Launch(segment):
            return (*segment.inputs, *segment.outputs)
        case Call(node) | Communicate(node) | Wait(node):
            return (*node.args, *node.results)
