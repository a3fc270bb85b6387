"""The search for a layout, on one mesh or on several.

judge.py takes the proposals from the fastest on, until the next is unlikely to win. Close rivals
are then planned whole, if the model is small enough for that. Every limit is a count, so all ranks
come to the same answer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distfuse.ir.errors import DistfuseError
from distfuse.pytorch.choosing.batch import Batch
from distfuse.pytorch.choosing.blocks import Blocks
from distfuse.pytorch.choosing.judge import Estimate, Judge, Step
from distfuse.pytorch.choosing.keywords import Choice, Keywords
from distfuse.pytorch.choosing.proposals import Proposal, Proposer
from distfuse.pytorch.parallel.layout import check_dtypes
from distfuse.pytorch.planning.capture import check_model
from distfuse.pytorch.planning.picture import in_bytes, in_seconds
from distfuse.runtime.tensor.device_mesh import DeviceMesh

_MAX_JUDGED = 4  # of the proposals that turn out to fit, and likewise of those that do not
_CLOSE = 1.1  # The solver's time, or an extrapolated one, may be too high by this factor.
_WHOLE_NODES = 16_000  # Planning a whole model takes over a millisecond for each of its nodes.


class Chosen(NamedTuple):
    mesh: DeviceMesh
    keywords: Keywords
    uses: list[list[str]]  # what each axis shards


class _Judged(NamedTuple):
    proposal: Proposal
    estimate: Estimate


class NoLayoutError(DistfuseError):
    """No layout fits the memory."""


def choose(
    model: nn.Module,
    example: Any,
    meshes: Sequence[DeviceMesh],
    memory: float,
    step: Step,
    progress: Callable[[str], object] = lambda line: None,
    *,
    confirms: bool = False,
) -> Chosen:
    """If it `confirms`, the winner is planned whole, unless the model is too large for that."""
    check_model(model)
    check_dtypes(**step.traced_types, reduce_dtype=step.reduce_dtype)
    blocks, batch = Blocks(model), Batch(model, example)
    if not batch.size:
        raise ValueError("choose_shardings: the example's batch is empty.")
    try:
        return _Search(blocks, batch, memory, step, progress).run(meshes, confirms=confirms)
    except DistfuseError as error:
        if isinstance(error, NoLayoutError) or not blocks.repeated:
            raise
    blocks.repeated = []  # The model's code may count on the number of its layers.
    return _Search(blocks, batch, memory, step, progress).run(meshes, confirms=False)


class _Search:
    def __init__(
        self,
        blocks: Blocks,
        batch: Batch,
        memory: float,
        step: Step,
        progress: Callable[[str], object],
    ) -> None:
        self._blocks, self._batch, self._memory = blocks, batch, memory
        self._step, self._progress = step, progress
        self._proposer = Proposer(blocks, batch, step, progress)
        self._judge = Judge(blocks, batch.of(batch.size), step)
        self._judged: dict[Choice, _Judged] = {}

    def run(self, meshes: Sequence[DeviceMesh], *, confirms: bool) -> Chosen:
        proposer, tried = self._proposer, []
        for usual in True, False:
            tried += (roles := [x for mesh in meshes for x in proposer.roles(mesh, usual=usual)])
            self._judge_in_turn([y for x in roles for y in proposer.propose(x, self._memory)])
            if chosen := self._best(confirms):
                return chosen
        sharded = [x for x in tried if x.fully_shard is not None] or tried
        leanest = (y for x in sharded for y in proposer.propose(x, None))
        for proposal in sorted(leanest, key=lambda x: x.solution.nbytes)[:2]:
            self._note(proposal, self._judge.fitted(*self._task(proposal)))
        proposal, least = min(self._judged.values(), key=lambda x: x.estimate.peak_bytes)
        if least.is_extrapolated and least.peak_bytes < 2 * self._memory:  # The margin matters.
            self._note(proposal, least := self._judge.whole(proposal.choice, least.recomputed))
        if chosen := self._best(confirms):
            return chosen
        raise NoLayoutError(self._why_nothing_fits(proposal, least))

    def _judge_in_turn(self, proposals: list[Proposal]) -> None:
        """Proposals with equal figures are one layout on several meshes."""
        times, seen = list[float](), set[tuple[float, float]]()
        while proposals and max(len(times), len(seen) - len(times)) < _MAX_JUDGED:
            proposals.sort(key=lambda x: x.solution.seconds)
            solution = (proposal := proposals.pop(0)).solution
            if solution.seconds >= _CLOSE * min(times, default=math.inf):
                return
            if proposal.choice in self._judged or (solution.seconds, solution.nbytes) in seen:
                continue
            seen.add((solution.seconds, solution.nbytes))
            self._note(proposal, estimate := self._judge.fitted(*self._task(proposal)))
            if (excess := estimate.peak_bytes - self._memory) <= 0:
                times.append(estimate.seconds)
            elif proposal.roles.others and solution.nbytes > excess:
                # The solver knows nothing of buffers, so it is asked to leave room for them.
                proposals += self._proposer.propose(proposal.roles, solution.nbytes - excess)

    def _task(self, proposal: Proposal) -> tuple[Choice, list[nn.Module], float]:
        """Each group is recomputed from its start, where the backward pass has the most room."""
        order = [x for group in proposal.solution.recomputable for x in group.members]
        return proposal.choice, order, self._memory

    def _note(self, proposal: Proposal, estimate: Estimate) -> None:
        self._judged[proposal.choice] = _Judged(proposal, estimate)
        count, peak = len(estimate.recomputed), estimate.peak_bytes
        self._progress(
            f"{proposal}{f', recomputing {count} of the blocks' * bool(count)}: "
            f"{'about ' * estimate.is_extrapolated}{in_seconds(estimate.seconds)}, "
            f"{in_bytes(peak)}{', which does not fit' * (peak > self._memory)}"
        )

    def _fitting(self) -> list[_Judged]:
        return [x for x in self._judged.values() if x.estimate.peak_bytes <= self._memory]

    def _finalists(self) -> list[_Judged]:
        """Plans the whole model if the extrapolation only narrowly overturns the solver's order."""
        if not (fitting := self._fitting()):
            return []
        first, fastest = fitting[0], min(fitting, key=lambda x: x.estimate.seconds)
        is_narrow = 1 < first.estimate.seconds / fastest.estimate.seconds <= _CLOSE
        if not is_narrow or first.proposal.nodes > _WHOLE_NODES:
            return fitting
        for proposal, estimate in (x for x in (first, fastest) if x.estimate.is_extrapolated):
            self._note(proposal, self._judge.whole(proposal.choice, estimate.recomputed))
        fitting = self._fitting()
        return [x for x in fitting if not x.estimate.is_extrapolated] or fitting

    def _best(self, confirms: bool) -> Chosen | None:
        if not (finalists := self._finalists()):
            return None
        proposal, estimate = min(finalists, key=lambda x: x.estimate.seconds)
        if confirms and estimate.is_extrapolated and proposal.nodes <= _WHOLE_NODES:
            # Layers that look equal may get other tensors, as when the later ones are upsampled.
            whole = self._judge.whole(proposal.choice, estimate.recomputed)
            if whole.peak_bytes > self._memory:
                raise DistfuseError("The first layers do not stand for the rest.")
        keywords = proposal.choice.keywords(self._blocks, {*estimate.recomputed})
        types = {"param_dtype": self._step.param_dtype, "reduce_dtype": self._step.reduce_dtype}
        keywords.update((option, x) for option, x in types.items() if x)
        mesh = proposal.roles.mesh
        return Chosen(mesh, keywords, [*map(proposal.uses, range(len(mesh.shape)))])

    def _why_nothing_fits(self, proposal: Proposal, least: Estimate) -> str:
        memory, peak, replicas = self._memory, least.peak_bytes, proposal.roles.replicas
        samples, lowest = self._proposer.samples(proposal.roles), peak
        if samples > 1 and self._proposer.graph(1):
            judge = Judge(self._blocks, self._batch.of(replicas), self._step)
            lowest = judge.estimate(proposal.choice, least.recomputed).worst_bytes
        if lowest <= memory:  # The peak is convex in the batch's size, so it stays below a chord.
            most = 1 + int((samples - 1) * (memory - lowest) / (peak - lowest))
            remedy = f"a batch of {most * replicas:,} in place of {self._batch.size:,}"
        elif (state := self._state_bytes()) > memory * proposal.roles.mesh.size:
            count = int(state / memory)
            remedy = f"over {count:,} GPUs, which the weights, gradients and state alone would fill"
        else:
            remedy = "more GPUs for each sample, or smaller samples"
        return (
            f"No layout fits in {in_bytes(memory)}. The nearest is over by "
            f"{in_bytes(peak - memory)}: {proposal}, recomputing {len(least.recomputed)} of the "
            f"blocks. It takes {in_bytes(peak)} on each GPU, or else {remedy}."
        )

    def _state_bytes(self) -> int:
        """Counts all ranks' weights, gradients and optimiser state, if none is held twice."""
        parameters, sizes = [*self._blocks.model.parameters()], self._proposer.state
        trained = [x for x in parameters if x.requires_grad and torch.is_grad_enabled()]
        state = sum(sizes.nbytes(x.shape, x.dtype) for x in trained if sizes)
        return state + sum(x.nbytes for x in (*parameters, *trained))
