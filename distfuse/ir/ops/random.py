"""Random numbers, as functions of an element's position, a seed and an offset.

Nothing else enters, so they do not depend on a schedule or a sharding. `random.cuh` is the twin.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.ir.dtypes import DType
from distfuse.ir.graph import TensorType
from distfuse.ir.op import Evaluate
from distfuse.ir.ops.pointwise import Pointwise

_WORD = 0xFFFFFFFF


def philox(seed: Tensor, offset: Tensor, subsequence: Tensor) -> tuple[Tensor, ...]:
    """The four words of Philox4x32-10. All tensors are int64, whose products wrap around."""
    (low_key, high_key), (a, b), (c, d) = map(_halves, (seed, offset, subsequence))
    for _ in range(10):
        first, second = _halves(a * 0xD2511F53), _halves(c * 0xCD9E8D57)
        a, b, c, d = second[1] ^ b ^ low_key, second[0], first[1] ^ d ^ high_key, first[0]
        low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
    return a, b, c, d


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & _WORD, (x >> 32) & _WORD


@dataclass(frozen=True)
class _Random(Pointwise):
    """The operands are i64: the position in row-major order, the seed and the offset."""

    of: DType  # f32 or f64

    def dtype(self, *operands: TensorType) -> DType:
        return self.of

    def _fractions(self, position: Tensor, seed: Tensor, offset: Tensor) -> list[Tensor]:
        """For the even and the odd element of the pair that has `position`, in (0, 1]."""
        if self.of is DType.f64:
            a, b, c, d = philox(seed, offset, position >> 1)
            return [(bits.double() + 0.5) * 2**-53 for bits in (a ^ (b << 21), c ^ (d << 21))]
        a, b, c, d = philox(seed, offset, position >> 2)
        is_first = position & 2 == 0
        return [
            (torch.where(is_first, *words).float() + 0.5) * 2**-32 for words in ((a, c), (b, d))
        ]


@dataclass(frozen=True)
class Uniform(_Random):
    """On [0, 1)."""

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        even, odd = self._fractions(*args)
        x = torch.where(args[0] & 1 == 0, even, odd)
        return x.masked_fill(x == 1, 0)

    def cuda(self, *dtypes: DType) -> str:
        return f"uniform<{self.of}>({{0}}, {{1}}, {{2}})"


@dataclass(frozen=True)
class Normal(_Random):
    """With mean 0 and variance 1, by the Box-Muller transform."""

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        even, odd = self._fractions(*args)
        angle = odd * math.tau
        return (-2 * even.log()).sqrt() * torch.where(args[0] & 1 == 0, angle.sin(), angle.cos())

    def cuda(self, *dtypes: DType) -> str:
        return f"normal<{self.of}>({{0}}, {{1}}, {{2}})"
