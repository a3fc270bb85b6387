"""References for the pointwise ops whose PyTorch function traps, is inaccurate or is inconsistent.

Each gives the values that `math.cuh` gives, so constant folding and all backends agree.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor


def div(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point() or a.is_complex():
        return a / b
    traps = _traps(b)
    return torch.where(traps, a * b, torch.div(a, b.masked_fill(traps, 1), rounding_mode="trunc"))


def fmod(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return torch.fmod(a, b.masked_fill(_traps(b), 1))
    # PyTorch's vector code fails once the quotient overflows: take off larger multiples first.
    rest, divisor = a.double(), b.double()
    for larger in (divisor * 2.0**700 * 2.0**700, divisor * 2.0**700):
        rest = torch.where(rest.abs() > larger.abs(), torch.fmod(rest, larger), rest)
    return torch.fmod(rest, divisor).to(a.dtype)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def gcd(a: Tensor, b: Tensor) -> Tensor:
    # The lowest integer has no absolute value. Two steps of Euclid's algorithm get rid of it.
    for _ in range(2):
        a, b = torch.where(b == 0, a, b), fmod(a, b)
    return torch.gcd(a, b)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    if not base.is_complex():
        return torch.pow(base, exponent)
    result = torch.exp(exponent * torch.log(base))
    return result.masked_fill((base == 0) & (exponent.real > 0), 0).masked_fill(exponent == 0, 1)


def maximum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == b, torch.where(b.signbit(), a, b), torch.maximum(a, b))


def minimum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a == b, torch.where(a.signbit(), a, b), torch.minimum(a, b))


def logical_right_shift(x: Tensor, count: Tensor) -> Tensor:
    if not x.is_signed():
        return x >> count
    # The first step clears the sign, so the others shift zeros in.
    rest = ((x >> 1) & torch.iinfo(x.dtype).max) >> (count - 1)
    return torch.where(count == 0, x, rest)


def expm1(x: Tensor) -> Tensor:
    if not x.is_complex():
        return torch.expm1(x)
    grown = torch.exp(x)
    return torch.where(x.real.abs() < 1, torch.expm1(x), torch.complex(grown.real - 1, grown.imag))


def log1p(x: Tensor) -> Tensor:
    if not x.is_complex():
        return torch.log1p(x)
    return torch.where(x.abs() < 0.5, torch.log1p(x), torch.log(torch.complex(1 + x.real, x.imag)))


def acos(x: Tensor) -> Tensor:
    if not x.is_complex():
        return torch.acos(x)
    turned = torch.acosh(x)  # PyTorch's complex acos loses accuracy near 1.
    accurate = torch.complex(turned.imag.abs(), -turned.real.copysign(x.imag))
    return torch.where(x.isfinite(), accurate, torch.acos(x))


def erfcinv(x: Tensor) -> Tensor:
    quantile: Tensor = torch.special.ndtri(x.double() / 2)
    return ((0 - quantile) / math.sqrt(2)).to(x.dtype)  # Negating would give -0 at x = 1.


def _traps(divisor: Tensor) -> Tensor:
    return (divisor == 0) | (divisor.long() == -1)
