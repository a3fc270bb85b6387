"""Has planning/ estimate a choice, and recomputes as few blocks as make it fit.

A deep model takes half a minute to plan. So a long group of equal blocks is cut to four, and
further plans show what one more block adds to the time and to each kind of memory.
"""

from __future__ import annotations

import bisect
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from distfuse.hardware import Hardware
from distfuse.pytorch.choosing.blocks import Blocks, Group
from distfuse.pytorch.choosing.keywords import Choice
from distfuse.pytorch.parallel.layout import resolve
from distfuse.pytorch.planning.capture import Captured, capture
from distfuse.pytorch.planning.optimizer import MakeOptimizer
from distfuse.pytorch.planning.report import PlanReport
from distfuse.pytorch.planning.step import plan_captured
from distfuse.pytorch.planning.timeline import ACTIVATIONS, BUFFERS, GRADIENTS, STATE, WEIGHTS

_LONGEST_WHOLE = 6  # Planning a group of so many blocks takes no longer than extrapolating.
_MARGIN = 1.01  # on an extrapolated peak, since buckets of weights fall elsewhere in a deeper model
# Work moves ahead of the wait for a bucket, so a deeper model may hold more blocks' buffers.
_BLOCKS_AHEAD = 3


@dataclass(frozen=True)
class Step:
    """What a step runs on, beside its layout."""

    hardware: Hardware
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    autocast: torch.dtype | None
    optimizer: MakeOptimizer | None

    @property
    def traced_types(self) -> dict[str, Any]:
        return {"param_dtype": self.param_dtype, "autocast": self.autocast}


class Estimate(NamedTuple):
    seconds: float
    peak_bytes: float
    worst_bytes: float  # which the peak is not expected to exceed
    recomputed: Sequence[nn.Module]
    is_extrapolated: bool


class _Lengths(NamedTuple):
    """How many of a group's blocks are recomputed, and how many after those are not."""

    recomputed: int
    plain: int

    def shortened(self) -> _Lengths:
        return _Lengths(recomputed := min(self.recomputed, 2), min(self.plain, 4 - recomputed))


class _Totals(NamedTuple):
    """The figures that grow with the depth. All but the first are bytes."""

    seconds: float
    always: float  # the weights, the optimiser's state, and results such as a KV cache
    saved: float
    gradients: float

    @staticmethod
    def of(report: PlanReport) -> _Totals:
        curve = [held for _, held in report.memory_curve]
        saved, gradients = (max(x[kind] for x in curve) for kind in (ACTIVATIONS, GRADIENTS))
        always = sum(curve[-1][kind] for kind in (WEIGHTS, STATE, BUFFERS))
        return _Totals(report.step_seconds, always, saved, gradients)


class Judge:
    def __init__(self, blocks: Blocks, example: Any, step: Step) -> None:
        self._blocks, self._example, self._step = blocks, example, step
        self._long = [x for x in blocks.repeated if len(x.members) > _LONGEST_WHOLE]
        self._captures: dict[Any, Captured] = {}
        self._reports: dict[Any, PlanReport] = {}

    def fitted(self, choice: Choice, order: Sequence[nn.Module], memory: float) -> Estimate:
        """Recomputes the first blocks of `order`, or all of them if it does not fit."""
        estimate = functools.cache(lambda count: self.estimate(choice, order[:count]))

        def fits(count: int) -> bool:
            return estimate(count).peak_bytes <= memory

        found = estimate(0 if fits(0) else bisect.bisect_left(range(len(order)), True, key=fits))
        is_unsure = found.peak_bytes <= memory < found.worst_bytes
        return self.whole(choice, found.recomputed) if is_unsure else found

    def whole(self, choice: Choice, recomputed: Sequence[nn.Module]) -> Estimate:
        report = self._plan(choice, self._lengths(recomputed))
        return Estimate(
            report.step_seconds, report.peak_bytes, report.peak_bytes, recomputed, False
        )

    def _lengths(self, recomputed: Sequence[nn.Module]) -> dict[Group, _Lengths]:
        counts = Counter(map(self._blocks.group_of.__getitem__, recomputed))
        return {x: _Lengths(counts[x], len(x.members) - counts[x]) for x in self._blocks.groups}

    def estimate(self, choice: Choice, recomputed: Sequence[nn.Module]) -> Estimate:
        if not self._long:
            return self.whole(choice, recomputed)
        whole = self._lengths(recomputed)
        short = {x: n.shortened() if x in self._long else n for x, n in whole.items()}
        report = self._plan(choice, short)
        # What is left out adds `early` bytes until the backward pass reaches it, and then `late`.
        seconds, early, late, saved = report.step_seconds, 0.0, 0.0, 0.0
        for group in self._long:
            saved = max(saved, self._one_more(choice, group, False).saved)
            for is_recomputed, all_, kept in zip((True, False), whole[group], short[group]):
                if count := all_ - kept:
                    each = self._one_more(choice, group, is_recomputed)
                    seconds += count * each.seconds
                    early += count * (each.always + each.saved)
                    late += count * (each.always + max(each.gradients, each.saved * is_recomputed))
        before, after = _peaks(report, saved)
        peak = _MARGIN * max(before + early, after + late)
        worst = max(peak, after + late + _BLOCKS_AHEAD * saved)
        return Estimate(seconds, peak, worst, recomputed, True)

    def _one_more(self, choice: Choice, group: Group, is_recomputed: bool) -> _Totals:
        lengths = {
            x: _Lengths(0, 4 if x in self._long else len(x.members)) for x in self._blocks.groups
        }
        pair = _Lengths(0, 2), _Lengths(2, 2) if is_recomputed else _Lengths(0, 4)
        few, more = (_Totals.of(self._plan(choice, lengths | {group: n})) for n in pair)
        return _Totals(*((y - x) / 2 for x, y in zip(few, more)))

    def _plan(self, choice: Choice, lengths: Mapping[Group, _Lengths]) -> PlanReport:
        blocks, step = self._blocks, self._step
        if (key := (choice, *lengths.values())) in self._reports:
            return self._reports[key]
        recomputed = {x for group, n in lengths.items() for x in group.members[: n.recomputed]}
        with blocks.shortened({group: sum(lengths[group]) for group in self._long}):
            *given, recompute = choice.keywords(blocks, recomputed).values()
            layout = resolve(blocks.model, *given)
            if (traced := (choice.outputs, *lengths.values())) not in self._captures:
                marks = {"activations": layout.activations, "recompute": recompute}
                self._captures[traced] = capture(
                    blocks.model, self._example, step.hardware.gpu, **marks, **step.traced_types
                )
            options: dict[str, Any] = {
                "reduce_dtype": step.reduce_dtype,
                "optimizer": step.optimizer,
            }
            self._reports[key] = plan_captured(
                self._captures[traced], layout, step.hardware, **options, verify=False
            )
        return self._reports[key]


def _peaks(report: PlanReport, saved: float) -> tuple[int, int]:
    """Returns the peaks before the backward pass reaches the first block, and from then on.

    That is told by the saved bytes, of which a block has up to `saved`.
    """
    curve = [(held[ACTIVATIONS], sum(held.values())) for _, held in report.memory_curve]
    turn = max(range(len(curve)), key=lambda k: curve[k][0])
    before = (total for k, (held, total) in enumerate(curve) if k <= turn or held >= saved)
    after = (total for held, total in curve[turn:] if held <= saved)
    return max(before), max(after, default=0)
