"""Compares a result with the reference's, allowing for what rounding could have changed.

Where they differ, the reference runs again with noise, until the noise explains the difference or
the runs are used up.
"""

import contextvars
import math
from collections import Counter
from typing import NamedTuple

import torch

import distfuse as df
from tests.fuzz import reference
from tests.fuzz.reference_ops import INEXACT, IS_LENIENT, category

# The kind of noise in each run.
RUNS = [{}] * 48 + [{"is_fine": True}] * 24 + [{"cancels": True}] * 48
RUNS += [{"flushes": False}] * 12 + [{"is_shared": True}] * 12
SLACK = 4  # An element may be off by this many times the furthest that noise has moved it.


class Mismatch(AssertionError):
    pass


class LocalResult(NamedTuple):
    """One rank's shard of a result."""

    values: torch.Tensor
    positions: torch.Tensor  # in the global tensor, in row-major order
    shape: tuple[int, ...]

    @staticmethod
    def of(x):
        shape = tuple(x.shape)
        positions = torch.arange(math.prod(shape)).view(shape)
        if isinstance(x, df.DistributedTensor):
            x, positions = x.local, df.distribute(positions, x.sharding).local
        return LocalResult(x.detach().cpu(), positions, shape)


class Expectation:
    def __init__(self, case, call):
        self._case, self._call = case, call
        self._values = reference.run(case, call)
        self._spread = {name: torch.zeros(x.shape).double() for name, x in self._values.items()}
        self._generator, self._runs = torch.Generator().manual_seed(call), 0
        self.counts = Counter()

    def check(self, name, part, label):
        whole = self._values[name]
        found = part.values.dtype, part.shape, part.values.shape
        if found != (wanted := (whole.dtype, whole.shape, part.positions.shape)):
            raise Mismatch(f"{label}: the type and shapes are {found}, not {wanted}")
        expected = reference.widened(whole).take(part.positions)
        distance = _distance(part.values, expected)
        while (wrong := distance > SLACK * self._spread[name].take(part.positions)).any():
            if self._runs == len(RUNS):
                first = reference.widened(part.values)[wrong][0]
                raise Mismatch(
                    f"{label}: {wrong.sum()} of {wrong.numel()} elements differ. The first, at "
                    f"{wrong.nonzero()[0].tolist()}, is {first}, not {expected[wrong][0]}"
                )
            self._add_noisy_run()
        excused = distance > 0.1 + 0.1 * _distance(expected, expected * 0).nan_to_num(0, 0)
        self.counts.update(
            {"elements": distance.numel(), "elements far off, as noise is too": int(excused.sum())}
        )

    def _add_noisy_run(self):
        noise = reference.Noise(self._generator, **RUNS[self._runs])
        self._runs += 1
        lenient = contextvars.copy_context()
        lenient.run(IS_LENIENT.set, True)
        noisy = lenient.run(reference.run, self._case, self._call, noise)
        for name, x in noisy.items():
            self._spread[name] = self._spread[name].maximum(_distance(x, self._values[name]))


def _distance(a, b):
    """The absolute difference. It is infinite between unequal integers, or a number and NaN."""
    a, b = reference.widened(a), reference.widened(b)
    is_same = (a == b) | (a.isnan() & b.isnan())
    if category(a.dtype) not in INEXACT:
        return torch.where(is_same, 0.0, math.inf).double()
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)
