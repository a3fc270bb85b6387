"""Counter-based random numbers: pure functions of an element's position, a seed and an offset.

They therefore do not depend on the schedule or the sharding. `compose.draw` builds the operands,
and `random.cuh` has the same functions for kernels.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.ir.dtypes import DType
from distfuse.ir.op import Evaluate, Pointwise
from distfuse.ir.tensor_type import TensorType

_WORD = 0xFFFFFFFF
_PIECE = 1 << 16  # The reference draws this many elements at a time, so as to stay in cache.


def philox(seed: Tensor, offset: Tensor, subsequence: Tensor) -> Tensor:
    """Returns Philox4x32-10's four words along a new last axis. It relies on int64 wrapping."""
    (low_key, high_key), (a, b), (c, d) = map(_halves, (seed, offset, subsequence))
    for _ in range(10):
        first, second = _halves(a * 0xD2511F53), _halves(c * 0xCD9E8D57)
        a, b, c, d = second[1] ^ b ^ low_key, second[0], first[1] ^ d ^ high_key, first[0]
        low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
    return torch.stack([a, b, c, d], -1)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & _WORD, (x >> 32) & _WORD


@dataclass(frozen=True)
class Random(Pointwise):
    """A random number. One Philox subsequence gives a group of them: four in f32, or two in f64.

    The operands are i64: the subsequence, the element's place in its group, the seed and the
    offset.
    """

    of: DType

    @property
    def group(self) -> int:
        return 16 // self.of.itemsize

    @abstractmethod
    def transform(self, fractions: Tensor) -> Tensor:
        """Maps pairs [..., 2] of uniform numbers in (0, 1] to this op's distribution."""

    def dtype(self, *operands: TensorType) -> DType:
        return self.of

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        pieces = (torch.split(x.reshape(-1), _PIECE) for x in args)
        return torch.cat(list(map(self._elements, *pieces))).view(args[0].shape)

    def _elements(self, subsequence: Tensor, place: Tensor, seed: Tensor, offset: Tensor) -> Tensor:
        distinct, which = torch.unique_consecutive(subsequence, return_inverse=True)
        words = philox(seed[:1], offset[:1], distinct).view(-1, 2, 2)
        if self.of is DType.f64:
            fractions = ((words[..., 0] ^ (words[..., 1] << 21)).double() + 0.5) * 2**-53
        else:
            fractions = (words.float() + 0.5) * 2**-32
        return self.transform(fractions).take(which * self.group + place)


@dataclass(frozen=True)
class Uniform(Random):
    """A uniform random number in [0, 1)."""

    def transform(self, fractions: Tensor) -> Tensor:
        return fractions.masked_fill(fractions == 1, 0)

    def cuda(self, *dtypes: DType) -> str:
        return f"uniform<{self.of}>({{0}}, {{1}}, {{2}}, {{3}})"


@dataclass(frozen=True)
class Normal(Random):
    """A normal random number with mean 0 and variance 1, by the Box-Muller transform."""

    def transform(self, fractions: Tensor) -> Tensor:
        radius, angle = (-2 * fractions[..., 0].log()).sqrt(), fractions[..., 1] * math.tau
        return torch.stack([radius * angle.sin(), radius * angle.cos()], -1)

    def cuda(self, *dtypes: DType) -> str:
        return f"normal<{self.of}>({{0}}, {{1}}, {{2}}, {{3}})"
