"""The host IR: what one rank does in one call. Its variables are the graph's values."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from distfuse.codegen.generate import GeneratedKernel
from distfuse.codegen.segment import Segment
from distfuse.ir.expr import Int, Symbol, substitute
from distfuse.ir.graph import Node, Origin, Value
from distfuse.ir.guards import current
from distfuse.ir.placement import Sharding
from distfuse.ir.shapes import Layout, Shape


@dataclass(frozen=True, slots=True)
class Allocate:
    value: Value
    layout: Layout
    zeroed: bool = False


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
    kernel: GeneratedKernel


@dataclass(frozen=True, slots=True)
class LibraryCall:
    """A library call. Later steps rely on the `layouts` of its results."""

    node: Node
    layouts: tuple[Layout, ...]
    allocates: bool = True  # or else its result has a buffer already


@dataclass(frozen=True, slots=True)
class Communicate:
    """Starts a collective, a coalesced group of them, or a batch of sends and receives.

    Its operands and its allocated results are busy until `Wait`.
    """

    node: Node


@dataclass(frozen=True, slots=True)
class Wait:
    node: Node


@dataclass(frozen=True, slots=True)
class GetStream:
    """Names the caller's stream 0. Stream 1 is a side stream. On a CPU there are none."""


@dataclass(frozen=True, slots=True)
class SetStream:
    stream: Int


@dataclass(frozen=True, slots=True)
class Synchronise:
    """One stream waits for the work that another has now. The host does not wait."""

    waiter: int
    awaited: int


@dataclass(frozen=True, slots=True)
class Branch:
    """Runs its steps with `chunk` at `value`, if a chunk has that number."""

    chunk: Symbol
    value: Int
    steps: tuple[Step, ...]


@dataclass(frozen=True, slots=True)
class ChunkLoop:
    """Each chunk has its own instance of the `private` variables."""

    tick: Symbol
    branches: tuple[Branch, ...]
    private: frozenset[Value]
    origin: Origin

    @property
    def steps(self) -> list[Step]:
        return [step for branch in self.branches for step in branch.steps]


Work: TypeAlias = Launch | LibraryCall | Communicate
Step: TypeAlias = (
    Allocate | Alias | Free | Work | Wait | GetStream | SetStream | Synchronise | ChunkLoop
)


@dataclass(frozen=True, slots=True)
class Output:
    value: Value  # this rank's shard
    shape: Shape  # of the global tensor
    sharding: Sharding | None
    is_residual: bool = False  # only a later program reads it


@dataclass(frozen=True, slots=True)
class Program:
    inputs: tuple[Value, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    communications: tuple[str, ...] = ()  # of all ranks together, and so the same on each
    notes: tuple[str, ...] = ()  # why overlaps were not applied, or inputs are copied
    donates_inputs: bool = False  # as its `CallingConvention` says
    free_layouts: frozenset[int] | None = None  # see `mesh.replicas`
    made_contiguous: tuple[int, ...] = ()  # the positions of inputs that are, before the first step

    def written(self) -> Iterator[Step]:
        """Each step once, those in loops included."""
        for step in self.steps:
            yield from step.steps if isinstance(step, ChunkLoop) else [step]

    def executed(self) -> Iterator[tuple[Step, int | None]]:
        """The steps as they run, those in loops with their chunk."""
        for step in self.steps:
            if not isinstance(step, ChunkLoop):
                yield step, None
                continue
            for tick, branch in itertools.product(range(count_of(step.tick)), step.branches):
                if (chunk := substitute(branch.value, {step.tick: tick})) in range(
                    count_of(branch.chunk)
                ):
                    yield from ((inner, current(chunk)) for inner in branch.steps)

    def numbering(self) -> dict[Value, int]:
        """A number for each variable, in the order in which they first appear."""
        values = [*self.inputs, *(value for step in self.written() for value in touched(step))]
        return {value: k for k, value in enumerate(dict.fromkeys(values))}


def count_of(index: Symbol) -> int:
    return int(index.bounds[1]) + 1


def touched(step: Step) -> Collection[Value]:
    match step:
        case Allocate(value) | Free(value):
            return (value,)
        case Alias(value, base):
            return (base, value)
        case Launch(segment):
            return (*segment.inputs, *segment.outputs)
        case LibraryCall(node) | Communicate(node) | Wait(node):
            return (*node.args, *node.results)
        case ChunkLoop(private=private):
            return [value for x in step.steps for value in touched(x) if value not in private]
    return ()
