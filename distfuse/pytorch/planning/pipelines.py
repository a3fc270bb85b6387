"""Plans a step of `forward_backward`, with stages or microbatches.

The graph is cut as parallel/pipeline/ cuts it, and each stage is planned for the longest microbatch
on the first stage's mesh, whose shape all share. The schedule then plays those programs on one
timeline for each mesh, that of its first rank.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from distfuse import _dynamo, _torch
from distfuse._torch import pytree
from distfuse.hardware import Hardware
from distfuse.ir.errors import DefinitionError
from distfuse.ir.guards import current
from distfuse.ir.placement import Sharding
from distfuse.mesh.shards import local_shape
from distfuse.planner.inspect import work
from distfuse.planner.inspect.memory import Buffer
from distfuse.pytorch.parallel.layout import Layout
from distfuse.pytorch.parallel.pipeline import schedule
from distfuse.pytorch.parallel.pipeline.batches import Microbatches, of_one_length
from distfuse.pytorch.parallel.pipeline.graph import PipelineGraph
from distfuse.pytorch.parallel.pipeline.loss import MarkingLoss
from distfuse.pytorch.parallel.pipeline.program import fake_like
from distfuse.pytorch.parallel.pipeline.sizes import evaluate, value_of
from distfuse.pytorch.parallel.pipeline.stages import AXIS, moved
from distfuse.pytorch.planning import capture
from distfuse.pytorch.planning.capture import Captured, Input
from distfuse.pytorch.planning.halves import Backward, Halves, sharding_of
from distfuse.pytorch.planning.optimizer import MakeOptimizer, StateSizes
from distfuse.pytorch.planning.ranks import Argument, RankPrograms
from distfuse.pytorch.planning.report import PlanReport
from distfuse.pytorch.planning.step import Step
from distfuse.pytorch.planning.timeline import ACTIVATIONS, GPU, WAITING, Span, Timeline
from distfuse.runtime.jit import gc_pause


@gc_pause.paused()
def plan_pipeline(
    model: nn.Module,
    example: Any,
    layout: Layout,
    microbatches: int,
    hardware: Hardware,
    optimizer: MakeOptimizer | None,
    *,
    reduce_dtype: torch.dtype | None,
    cuda_graphs: bool,
    **options: Any,
) -> PlanReport:
    """The `options` are those of `capture`."""
    sizes = None if optimizer is None else StateSizes(optimizer)
    pipeline = _Pipeline(model, example, layout, microbatches, hardware, options)
    planned: dict[int, Step] = {}
    for captured, own in pipeline.stages:
        if id(captured) not in planned:
            with captured.resumed():
                halves = Halves(
                    captured, own, reduce_dtype=reduce_dtype, cuda_graphs=cuda_graphs, is_stage=True
                )
                planned[id(captured)] = _Stage(captured, halves, own, hardware, pipeline.count)
    for programs in (x for step in planned.values() for x in step.passes):
        programs.verify()
    stages: Any = [planned[id(captured)] for captured, _ in pipeline.stages]
    return PlanReport(pipeline.play(stages, sizes), hardware, layout.mesh, cuda_graphs=cuda_graphs)


class _Stage(Step):
    """Its backward passes add to the earlier ones' gradients, and only the last sums them."""

    def __init__(
        self, captured: Captured, halves: Halves, layout: Layout, hardware: Hardware, count: int
    ) -> None:
        super().__init__(captured, halves, layout, hardware)
        gradients = self.backward.gradients if self.backward else []
        weights = tuple(k for k in gradients if k in halves.parameters)
        terms: list[Argument] = []

        @functools.cache
        def variant(is_first: bool, is_last: bool) -> tuple[Backward, RankPrograms]:
            made = halves.backward(
                () if is_first else weights, frozenset(() if is_last else weights)
            )
            assert made is not None
            programs = self.planned(made, terms)
            if is_first:
                results = dict(zip(made.gradients, programs.results()))
                terms.extend(Argument(results[k].sharding) for k in weights)
            return made, programs

        self.variants = [variant(not k, k == count - 1) for k in range(count if gradients else 0)]
        self.passes = [self.forward, *dict.fromkeys(programs for _, programs in self.variants)]


class _Pipeline:
    """`stages` has each stage's graph and layout. Equal stages share theirs."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        layout: Layout,
        microbatches: int,
        hardware: Hardware,
        options: dict[str, Any],
    ) -> None:
        self._model, self._layout, self._hardware = model, layout, hardware
        self._meshes = layout.stages.meshes if layout.stages else (layout.mesh,)
        first, self.count = self._meshes[0], microbatches
        placed = {
            key: {name: moved(x, first) for name, x in getattr(layout, key).items()}
            for key in ("in_use", "stored", "inputs", "activations")
        }
        self._own = replace(layout, mesh=first, stages=None, **placed)
        named = example if isinstance(example, dict) else {}
        given = [*(named[x] for x in named if x in layout.inputs), example]
        tensors = [x for x in pytree.tree_leaves(given) if isinstance(x, Tensor)]
        self._batch = of_one_length(tensors) if microbatches > 1 else {}
        self.stages: list[tuple[Captured, Layout]] = []
        with contextlib.ExitStack() as stack:
            for x in self._batch.values():
                stack.enter_context(_dynamo.marked_dynamic(x, {0}))
            options |= {"activations": self._own.activations, "function": MarkingLoss(model)}
            capture.capture(model, example, hardware.gpu, use=self._cut, **options)

    def _cut(
        self,
        module: fx.GraphModule,
        _: Any,
        inputs: Sequence[Input],
        state: Sequence[Input],
        gpu: Any,
    ) -> None:
        stages, own = self._layout.stages, self._own
        self._inputs = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
        self._state = state
        self._holder_of = stages.of_parameters if stages else dict.fromkeys(own.stored, 0)
        holders = {
            node: self._holder_of[x.name]
            for node, x in self._inputs.items()
            if x.name in own.stored
        }
        batched = [node for node, x in self._inputs.items() if id(x.tensor) in self._batch]
        shardings = ((x.tensor, sharding_of(x, own)) for x in inputs if x.arguments)
        rows = {len(x): s.entries[0] for x, s in shardings if s and x.ndim and s.entries[0]}
        modules = stages.of_modules.items() if stages else ()
        of_modules = {id(self._model.get_submodule(name)): k for name, k in modules}
        names = [x.name for x in inputs]
        graph = self._graph = PipelineGraph(
            module, names, holders, batched, of_modules, own.mesh, rows
        )
        if graph.loss is None:
            raise DefinitionError(
                "plan: with stages or microbatches, the model must return a scalar loss that has "
                "a gradient, as for forward_backward."
            )
        length = len(self._inputs[batched[0]].tensor) if batched else 1
        lengths = Microbatches(length, own.mesh.sharding(rows.get(length)), self.count, ()).lengths
        self.count = len(lengths)
        self._sizes = {s: n for alike, n in zip(graph.symbols, (lengths[0], length)) for s in alike}
        traced: dict[Hashable, tuple[Captured, Layout]] = {}
        for piece, program in zip(graph.split.stages, graph.programs):
            given = [self._input(x) for x in piece.inputs]
            between = {x.name: graph.shardings[x] for x in piece.inputs if x in graph.shardings}
            layout = replace(own, inputs={**own.inputs, **between})
            kinds = (
                (x.tensor.shape, x.tensor.requires_grad, sharding_of(x, layout)) for x in given
            )
            calls = ((x.target, x.meta.get("recompute")) for x in piece.nodes if x.op != "get_attr")
            if (key := (*calls, *kinds, len(piece.sent))) not in traced:
                mode = _torch.fake_tensor.FakeTensorMode(shape_env=ShapeEnv())
                with mode:
                    fakes = [fake_like(value_of(x), self._sizes) for x in piece.inputs]
                with _torch.compiling_without_dynamo(mode):
                    joint = capture.traced(program.module(self._sizes, ()), fakes, given, (), gpu)
                traced[key] = joint, layout
            self.stages.append(traced[key])

    def _input(self, node: fx.Node) -> Input:
        """Returns a weight or a buffer as it is, and anything else in a microbatch's shape."""
        known = self._inputs.get(node)
        if known and node not in self._graph.batched:
            return known
        like = value_of(node)
        x = torch.empty(evaluate(like.shape, self._sizes), dtype=like.dtype, device="meta")
        x.requires_grad_(like.requires_grad)
        return known._replace(tensor=x) if known else Input(node.name, x, (node.name,))

    def play(self, stages: Sequence[_Stage], sizes: StateSizes | None) -> list[Timeline]:
        graph, split, any_stage = self._graph, self._graph.split, stages[0]
        rank, owners = self._meshes[0].ranks[0], split.owners
        schedule.programs(owners, (*split.links,), self.count)  # which verifies the transfers
        timelines = [Timeline(mesh.ranks[0]) for mesh in self._meshes]
        reached, held = graph.reached_from((graph.loss,)), []
        trained = [
            [self._inputs[x] for x, mesh in graph.holders.items() if mesh == k and x in reached]
            for k in range(len(timelines))
        ]
        for k, timeline in enumerate(timelines):
            own = (x for x in self._state if self._holder_of.get(x.name, k) == k)
            read = (y for x, y in self._inputs.items() if k in graph.readers[x])
            held.append(any_stage.hold(timeline, rank, [*own, *read], trained[k], sizes))
        tied = [(x, j, k) for x, j in graph.holders.items() for k in graph.readers[x] - {j}]
        for x, holder, reader in tied:
            nbytes = any_stage.nbytes(self._inputs[x], rank)
            self._receive(timelines[reader], timelines[holder], 0.0, nbytes)
        passes: dict[tuple[int, int], Any] = {}
        terms: list[list[Buffer | None]] = [[] for _ in stages]
        ends: dict[schedule.Action, float] = {}
        for _, _, action in schedule.timeline(owners, self.count):
            number, microbatch, is_backward = action
            stage, timeline, piece = stages[number], timelines[owners[number]], split.stages[number]
            for link, values in split.links.items():
                message = schedule.Message(link, microbatch, is_backward)
                if message.receiver == number:
                    carried = (x for x in values if x in reached or not is_backward)
                    ready = ends[action._replace(stage=message.sender)]
                    sender = timelines[owners[message.sender]]
                    self._receive(timeline, sender, ready, sum(map(self._nbytes, carried)))
            if not is_backward:
                received = {
                    x: timeline.allocate(self._nbytes(x), ACTIVATIONS)
                    for x in piece.inputs
                    if x in graph.shardings
                }
                inputs = (self._inputs.get(x) for x in piece.inputs)
                given = [
                    received.get(x) or (y and held[owners[number]].get(id(y.tensor)))
                    for x, y in zip(piece.inputs, inputs)
                ]
                outputs = timeline.run("forward", stage.forward.on(rank), given)
                passes[number, microbatch] = given, outputs, [*received.values()]
                timeline.host_time += work.host_time_around(len(given), len(terms[number]))
            else:
                given, outputs, done = passes.pop((number, microbatch))
                if stage.variants:
                    backward, programs = stage.variants[microbatch]
                    played = backward, programs.on(rank), given, outputs, terms[number]
                    made = stage.play_backward(timeline, *played)
                    gradients = {k: made[j] for k, j in zip(backward.gradients, programs.places)}
                    terms[number] = [
                        y for k, y in gradients.items() if piece.inputs[k] in graph.holders
                    ]
                    outputs = [y for y in gradients.values() if y not in terms[number]]
                for buffer in (*outputs, *done):
                    timeline.release(buffer)
            ends[action] = timeline.clock
        for x, holder, reader in (x for x in tied if x[0] in reached):
            nbytes, sender = any_stage.nbytes(self._inputs[x], rank), timelines[reader]
            self._receive(timelines[holder], sender, sender.clock, nbytes)
        end = max(x.clock for x in timelines)  # Every rank gets the loss.
        for timeline, parameters in zip(timelines, trained):
            _wait(timeline, end)
            any_stage.add_optimizer(timeline, rank, parameters, sizes)
        return timelines

    def _nbytes(self, x: fx.Node) -> int:
        sharding: Sharding = self._graph.shardings[x]
        shape, mesh = evaluate(value_of(x).shape, self._sizes), sharding.mesh
        own = local_shape(mesh, shape, sharding.placements, mesh.coordinates_at(0))
        return int(math.prod(map(current, own)) * value_of(x).itemsize)

    def _receive(self, receiver: Timeline, sender: Timeline, ready: float, nbytes: int) -> None:
        """The transfer starts once both ends have come to it."""
        if receiver is sender or not nbytes:
            return
        link = self._hardware.link_among([receiver.rank, sender.rank])
        start = max(ready, receiver.clock)
        end = start + float(link.latency + nbytes / link.bandwidth)
        sender.bytes_sent[AXIS] += nbytes
        receiver.spans.append(Span(AXIS, "communication", "a transfer between stages", start, end))
        _wait(receiver, end)


def _wait(timeline: Timeline, end: float) -> None:
    if end > timeline.clock:
        timeline.spans.append(Span(GPU, WAITING + AXIS, "another stage", timeline.clock, end))
        timeline.clock = end
