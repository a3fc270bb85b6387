"""Runs a recorded program on all elements of its lists, with one fusion for each chunk of them.

A chunk has tensors of one type and one sharding. Ranks that hold copies of one of them thus hold
copies of all, run the same kernel, and keep their copies equal bit for bit.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.calling_convention import CallingConvention
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Graph, Origin, Value
from distfuse.ir.ops.copies import Update
from distfuse.lru import LruCache
from distfuse.pytorch.lower.aten.foreach import FORMULAS
from distfuse.pytorch.lower.program import explained
from distfuse.runtime.jit.definition import (
    Definition,
    NumberParameter,
    Parameter,
    TensorParameter,
    TraceInputs,
)
from distfuse.runtime.jit.fusion import Fusion
from distfuse.runtime.jit.plan import BoundCall

# The lines that read an argument: a tensor or a number for each element, or one number for all.
TENSORS, NUMBERS, NUMBER = "tensors", "numbers", "number"
_CHUNK = 16  # elements of Adam's step fit one kernel
_MAX_MIXTURES = 2  # sets of shapes, for one program, whose chunks may mix shapes
_MAX_FUSIONS = 1024
_ORIGIN = Origin("the optimiser's step")

Explain = Callable[[str], object] | None


class Layout(NamedTuple):
    kind: tuple[Any, ...]  # its type and device, and a DTensor's mesh and placements
    shape: tuple[int, ...]  # global
    device: torch.device


class Program(NamedTuple):
    # Each line reads the next argument, or has the name of a formula and its operands' lines.
    lines: tuple[tuple[Any, ...], ...]
    writes: tuple[
        tuple[Any, int], ...
    ]  # a line that reads tensors, and the line of their new values
    results: tuple[int, ...]

    @property
    def reads(self) -> list[int]:
        return [k for k, x in enumerate(self.lines) if x[0] in (TENSORS, NUMBERS, NUMBER)]


class Launch:
    """Runs a program on any lists that are like those for which it was prepared."""

    def __init__(self, program: Program, length: int) -> None:
        self._kinds = [program.lines[k][0] for k in program.reads]
        self._length, self._results = length, len(program.results)
        self._chunks: list[tuple[Fusion, list[int], list[int]]] = []  # with `places`
        self._calls: list[Any] = []  # the latest `BoundCall` of each

    def flattened(self, arguments: Sequence[Any]) -> list[Any]:
        columns = (x for x, kind in zip(arguments, self._kinds) if kind != NUMBER)
        numbers = (x for x, kind in zip(arguments, self._kinds) if kind == NUMBER)
        return [*numbers, *itertools.chain(*columns)]

    def places(self, chunk: Sequence[int]) -> list[int]:
        """Returns where the arguments of a chunk's fusion are among the `flattened` ones."""
        shared = self._kinds.count(NUMBER)
        starts = [shared + j * self._length for j in range(len(self._kinds) - shared)]
        return [*range(shared), *(start + k for k in chunk for start in starts)]

    def add(self, fusion: Fusion, chunk: list[int]) -> None:
        self._chunks.append((fusion, chunk, self.places(chunk)))

    def __call__(self, arguments: Sequence[Any]) -> list[list[Tensor]]:
        """Returns a list for each of the program's results."""
        given, count, self._calls = self.flattened(arguments), self._results, []
        made: list[list[Any]] = [[None] * self._length for _ in range(count)]
        for fusion, chunk, places in self._chunks:
            for j, x in enumerate(fusion.execute([*map(given.__getitem__, places)])):
                made[j % count][chunk[j // count]] = x
            self._calls.append(fusion.last_call)
        return made

    def repeat(self, arguments: Sequence[Any]) -> None:
        """Runs it without checks, on tensors that lie in memory as the last call's did."""
        given = self.flattened(arguments)
        for (fusion, _, places), call in zip(self._chunks, self._calls, strict=True):
            fusion.repeat(call, [*map(given.__getitem__, places)])


class ListKernels:
    """The fusions of one optimiser."""

    def __init__(self) -> None:
        self._fusions = LruCache[Hashable, Fusion](_MAX_FUSIONS)
        self._mixtures: dict[Hashable, set[Hashable]] = defaultdict(set)

    def run(
        self,
        program: Program,
        arguments: Sequence[Any],
        layouts: Sequence[Layout],
        explain: Explain,
    ) -> list[list[Tensor]]:
        """Returns a list for each of the program's results."""
        return self.prepare(program, arguments, layouts, explain)(arguments)

    def prepare(
        self,
        program: Program,
        arguments: Sequence[Any],
        layouts: Sequence[Layout],
        explain: Explain,
    ) -> Launch:
        launch = Launch(program, len(layouts))
        examples = launch.flattened(arguments)
        for chunk in self._chunks(program, layouts):
            passed = [examples[k] for k in launch.places(chunk)]
            types = tuple((x.dtype, x.shape) for x in passed if type(x) is not float)
            fusion = self._fusions.get(key := (program, types)) or self._fusions.put(
                key, Fusion(_definition(program, passed), _reporter(explain))
            )
            launch.add(fusion, chunk)
        return launch

    def _chunks(self, program: Program, layouts: Sequence[Layout]) -> Iterator[list[int]]:
        """Yields the elements of each chunk. They are sorted by shape, so that chunks repeat.

        If ever other parameters have gradients, as experts' do, mixed chunks would keep compiling.
        A chunk then has one shape, and a power of two of elements.
        """
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for k in sorted(range(len(layouts)), key=lambda k: layouts[k].shape):
            groups[layouts[k].kind].append(k)
        for kind, members in groups.items():
            shapes, seen = tuple(layouts[k].shape for k in members), self._mixtures[program, kind]
            seen.update([shapes] if len(seen) < _MAX_MIXTURES else [])
            may_mix, start = shapes in seen, 0
            while start < len(members):
                equal = shapes[start : start + _CHUNK].count(shapes[start])
                count = _CHUNK if may_mix else 1 << equal.bit_length() - 1
                yield members[start : start + count]
                start += count


def _reporter(explain: Explain) -> Callable[[BoundCall], object]:
    return lambda call: explain and explain(explained(call))


def _definition(program: Program, passed: Sequence[Any]) -> Definition:
    """The arguments are the shared numbers, and then each element's tensors and numbers."""
    shared = [k for k in program.reads if program.lines[k][0] == NUMBER]
    own = [k for k in program.reads if k not in shared]
    positions = [
        {line: k for k, line in enumerate(shared)} | {line: start + k for k, line in enumerate(own)}
        for start in range(len(shared), len(passed), len(own))
    ]
    updated = {at[line] for at in positions for line, _ in program.writes}
    parameters: list[Parameter] = [
        TensorParameter(_ORIGIN, DType(x.dtype), tuple(x.shape), updated=k in updated)
        if isinstance(x, Tensor)
        else NumberParameter(_ORIGIN, DType.f64)
        for k, x in enumerate(passed)
    ]

    count = len(passed)  # `trace` outlives the step, so must not hold on to its gradients.

    def trace(given: TraceInputs) -> Graph:
        b = Builder()
        b.origin = _ORIGIN
        inputs = [*map(b.input, given.inputs[:count])]
        return b.finish([x for at in positions for x in _element(b, program, inputs, at)])

    layouts = [tuple(range(passed[at[own[0]]].ndim)) for at in positions for _ in program.results]
    convention = CallingConvention(tuple(layouts))
    return Definition(tuple(parameters), (), (), lambda: [str(program)], 0, trace, convention)


def _element(
    b: Builder, program: Program, inputs: Sequence[Value], at: dict[int, int]
) -> list[Value]:
    """Adds one element's arithmetic, which rounds to 16 bits only what it stores."""
    dtype, values = inputs[at[0]].dtype, list[Value]()
    for k, (name, *operands) in enumerate(program.lines):
        values.append(
            compose.cast(b, inputs[at[k]], dtype.arithmetic)
            if k in at
            else FORMULAS[name](b, *map(values.__getitem__, operands))
        )
    for line, new in program.writes:
        b.add(Update(position=at[line]), compose.cast(b, values[new], dtype))
    return [compose.cast(b, values[k], dtype) for k in program.results]
