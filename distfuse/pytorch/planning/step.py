"""Plans a whole step of a captured model: both passes, and then the optimiser.

It is a step in the middle of a run, so the optimiser's state exists and the last step's gradients
have been freed. Of the model's results, the script is taken to keep only the loss.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import nn

from distfuse import cost_model
from distfuse.hardware import Hardware
from distfuse.ir.guards import current
from distfuse.mesh.shards import local_shape
from distfuse.planner.inspect import work
from distfuse.planner.inspect.estimates import Estimates
from distfuse.planner.inspect.memory import Buffer
from distfuse.pytorch.parallel.layout import Layout
from distfuse.pytorch.planning.capture import Captured, Input
from distfuse.pytorch.planning.halves import Backward, Halves, Source
from distfuse.pytorch.planning.optimizer import MakeOptimizer, StateSizes
from distfuse.pytorch.planning.ranks import Argument, RankPrograms
from distfuse.pytorch.planning.report import PlanReport
from distfuse.pytorch.planning.timeline import (
    ACTIVATIONS,
    BUFFERS,
    GRADIENTS,
    STATE,
    WEIGHTS,
    Timeline,
)
from distfuse.runtime.jit import gc_pause

_CUBLAS_WORKSPACE = 32 << 20  # The thread of each pass has its own.


@gc_pause.paused()
def plan_captured(
    captured: Captured,
    layout: Layout | None,
    hardware: Hardware,
    *,
    reduce_dtype: torch.dtype | None = None,
    cuda_graphs: bool = False,
    optimizer: MakeOptimizer | None = torch.optim.AdamW,
    verify: bool = True,
) -> PlanReport:
    sizes = None if optimizer is None else StateSizes(optimizer)
    with captured.resumed():
        halves = Halves(captured, layout, reduce_dtype=reduce_dtype, cuda_graphs=cuda_graphs)
        step = Step(captured, halves, layout, hardware)
        passes = step.passes
    for programs in passes if verify else ():
        programs.verify()
    firsts: dict[object, int] = {}
    for rank in step.forward.behaviours:
        firsts.setdefault((*(x.behaviours[rank] for x in step.passes),), rank)
    timelines = [step.on(rank, sizes) for rank in firsts.values()]
    return PlanReport(timelines, hardware, layout.mesh if layout else None, cuda_graphs=cuda_graphs)


class Step:
    """The plans of a forward and a backward pass for all ranks, which it plays on timelines."""

    def __init__(
        self, captured: Captured, halves: Halves, layout: Layout | None, hardware: Hardware
    ) -> None:
        self._captured, self._layout, self._hardware = captured, layout, hardware
        self._mesh = layout.mesh if layout else None
        self._inputs = [*map(Argument, halves.shardings)]
        self.forward = RankPrograms(halves.forward, self._inputs, self._mesh, hardware)
        self.backward = halves.backward()

    @functools.cached_property
    def passes(self) -> list[RankPrograms]:
        return [self.forward, *([self.planned(self.backward)] if self.backward else [])]

    def planned(self, backward: Backward, earlier: Sequence[Argument] = ()) -> RankPrograms:
        """`earlier` has the partial sums to which the pass adds, if it accumulates."""
        results = self.forward.results()

        def argument(source: Source) -> Argument:
            if source.position is None:
                return Argument()
            found = (self._inputs if source.kind == "input" else results)[source.position]
            return Argument(found.sharding) if source.kind == "tangent" else found

        arguments = [*map(argument, backward.sources), *earlier]
        return RankPrograms(backward.program, arguments, self._mesh, self._hardware)

    def on(self, rank: int, sizes: StateSizes | None) -> Timeline:
        timeline, inputs = Timeline(rank), self._captured.inputs
        gradients = [inputs[k] for k in self.backward.gradients] if self.backward else []
        trained = [x for x in gradients if isinstance(x.tensor, nn.Parameter)]
        held = self.hold(timeline, rank, [*self._captured.state, *inputs], trained, sizes)
        given = [held.get(id(x.tensor)) for x in inputs]
        outputs = timeline.run("forward", self.forward.on(rank), given)
        if self.backward:
            self.play_backward(timeline, self.backward, self.passes[1].on(rank), given, outputs)
        timeline.host_time += work.host_time_around(len(inputs), len(gradients))
        self.add_optimizer(timeline, rank, trained, sizes)
        return timeline

    def hold(
        self,
        timeline: Timeline,
        rank: int,
        inputs: Sequence[Input],
        trained: Sequence[Input],
        sizes: StateSizes | None,
    ) -> dict[int, Buffer]:
        """Allocates what outlasts the step. Returns the inputs' buffers, by their tensors' ids."""
        timeline.allocate(self._state_bytes(rank, trained, sizes), STATE)
        peers = self.forward.peer_memory
        arenas = 2 * peers.capacity * len(peers.axes)
        timeline.allocate(arenas + _CUBLAS_WORKSPACE * min(len(self.passes), 2), BUFFERS)
        held: dict[int, Buffer] = {}
        for x in inputs:
            if isinstance(x.tensor, torch.Tensor) and id(x.tensor) not in held:
                kind = BUFFERS if x.arguments else WEIGHTS
                held[id(x.tensor)] = timeline.allocate(self.nbytes(x, rank), kind)
        return held

    def play_backward(
        self,
        timeline: Timeline,
        backward: Backward,
        estimates: Estimates,
        inputs: Sequence[Buffer | None],
        outputs: Sequence[Buffer | None],
        earlier: Sequence[Buffer | None] = (),
    ) -> list[Buffer | None]:
        """Takes the forward pass's inputs and outputs, and returns the gradients."""
        results, given = [outputs[k] for k in self.forward.places], []
        for (kind, position), value in zip(backward.sources, estimates.program.inputs):
            if kind == "tangent" or position is None:
                buffer: Buffer | None = timeline.allocate(estimates.size([value]), BUFFERS)
            elif buffer := (inputs if kind == "input" else results)[position]:
                buffer.kind, buffer.holders = buffer.kind or ACTIVATIONS, buffer.holders + 1
            given.append(buffer)
        for buffer in outputs:
            timeline.release(buffer)
        for buffer in filter(None, given := [*given, *earlier]):
            buffer.holders -= 1  # The program takes it over.
        gradients = timeline.run("backward", estimates, given)
        for buffer in filter(None, gradients):
            buffer.kind = buffer.kind or GRADIENTS
        return gradients

    def add_optimizer(
        self, timeline: Timeline, rank: int, trained: Sequence[Input], sizes: StateSizes | None
    ) -> None:
        if sizes and trained:  # A fused step reads the gradients, and reads and writes the rest.
            state = self._state_bytes(rank, trained, sizes)
            nbytes = 3 * sum(self.nbytes(x, rank) for x in trained) + 2 * state
            duration = cost_model.memory_time(self._hardware.gpu, nbytes).microseconds(current)
            timeline.add("optimiser", "optimiser", duration)

    def _state_bytes(self, rank: int, trained: Sequence[Input], sizes: StateSizes | None) -> int:
        return sum(sizes.nbytes(self._shape(x, rank), x.tensor.dtype) for x in trained if sizes)

    def _shape(self, x: Input, rank: int) -> Sequence[int]:
        """Every rank holds the whole of an argument, and of a buffer."""
        sharding = self._layout.stored.get(x.name) if self._layout and not x.arguments else None
        if sharding is None:
            return x.tensor.shape
        mesh = sharding.mesh
        shape = local_shape(mesh, (*x.tensor.shape,), sharding.placements, mesh.coordinates(rank))
        return [*map(current, shape)]

    def nbytes(self, x: Input, rank: int) -> int:
        return math.prod(self._shape(x, rank)) * x.tensor.itemsize
