"""Plans one program for every rank of a mesh, and verifies that the ranks cannot deadlock.

A plan has the rank's coordinates as symbols, so thousands of ranks share one, or a few if their
shards are uneven. Those whose tensors also have the same shapes are priced and verified once.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfuse.hardware import Hardware
from distfuse.ir.expr import Int
from distfuse.ir.placement import Mesh, Sharding
from distfuse.ir.shapes import Layout
from distfuse.planner import host_ir as h
from distfuse.planner.inspect import verify
from distfuse.planner.inspect.estimates import Estimates
from distfuse.planner.passes.peer_collectives import NO_PEER_MEMORY
from distfuse.pytorch.lower.program import FxProgram
from distfuse.runtime.jit import peer_memory
from distfuse.runtime.jit.arguments import check_call
from distfuse.runtime.jit.plan import BoundCall
from distfuse.runtime.jit.planning import Specialiser

_META = torch.device("meta")


class Argument(NamedTuple):
    """How a tensor is laid out. Only the order of its `strides` counts, and which are 0."""

    sharding: Sharding | None = None
    strides: Sequence[int] | None = None  # None for those with which it was traced


class RankPrograms:
    """A program's plans for all ranks of `mesh`, or for one GPU if that is None."""

    def __init__(
        self,
        program: FxProgram,
        arguments: Sequence[Argument],
        mesh: Mesh | None,
        hardware: Hardware,
    ) -> None:
        definition, examples, self.places = program.described([x.sharding for x in arguments])
        given = [*arguments, *[Argument()] * (len(examples) - len(arguments))]
        call = check_call(definition, [*map(_on_meta, examples, given)], _META)
        self.peer_memory = peer_memory.expected(mesh, hardware) if mesh else NO_PEER_MEMORY
        call = replace(call, peer_memory=self.peer_memory)
        ranks = mesh.ranks if mesh else (0,)
        self._mesh, self._hardware = mesh, hardware
        self._calls = dict(zip(ranks, Specialiser(definition).for_call(call, ranks)))
        programs = {id(x.program): x.program for x in self._calls.values()}
        extents = {key: _symbolic_extents(x) for key, x in programs.items()}
        # Equal for two ranks if they take the same steps, on tensors of the same shapes.
        self.behaviours: dict[int, Hashable] = {
            rank: (id(x.program), *map(x.evaluate, extents[id(x.program)]))
            for rank, x in self._calls.items()
        }

    def on(self, rank: int) -> Estimates:
        call = self._calls[rank]
        return Estimates(call.program, call.evaluate, rank, self._hardware)

    def results(self) -> list[Argument]:
        """Returns each result as the next program would get it."""
        call = next(iter(self._calls.values()))
        layouts, outputs = _layouts(call.program), call.program.outputs
        laid_out = [Argument(x.sharding, _strides(x, layouts.get(x.value), call)) for x in outputs]
        return [laid_out[k] for k in self.places]

    def verify(self) -> None:
        if self._mesh:
            ranks = verify.representatives(self._mesh, [*self.behaviours.values()])
            programs = {r: (self._calls[r].program, self.on(r).evaluate) for r in ranks}
            verify.verify(programs, self._calls.keys() - programs.keys())


def _on_meta(example: Any, argument: Argument) -> Any:
    if not isinstance(example, Tensor):
        return example
    shape, strides = example.shape, argument.strides or example.stride()
    return torch.empty_strided(shape, strides, dtype=example.dtype, device=_META)


def _symbolic_extents(program: h.Program) -> list[Int]:
    values = {x for step in program.written() for x in h.touched(step)}.union(program.inputs)
    return [*{n for x in values for n in x.shape if not isinstance(n, int)}]


def _layouts(program: h.Program) -> dict[object, Layout | None]:
    layouts: dict[object, Layout | None] = {
        x: getattr(x.node.op, "layout", None) for x in program.inputs
    }
    for step in program.steps:
        if isinstance(step, h.Allocate | h.Alias):
            layouts[step.value] = step.layout
        elif isinstance(step, h.LibraryCall):
            layouts.update(zip(step.node.results, step.layouts))
    return layouts


def _strides(output: h.Output, layout: Layout | None, call: BoundCall) -> list[int] | None:
    """Returns the strides of a dense global tensor that is laid out like this shard."""
    if layout is None or len(layout.strides) != len(output.shape):
        return None
    local = [*map(call.evaluate, layout.strides)]
    strides, step = [0] * len(local), 1
    for d in sorted(range(len(local)), key=lambda d: (local[d], -d)):
        if local[d] or call.evaluate(output.value.shape[d]) <= 1:
            strides[d], step = step, step * max(call.evaluate(output.shape[d]), 1)
    return strides
