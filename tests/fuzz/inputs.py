"""Makes the arguments of a fuzz case: their values, and their layouts in memory."""

import math
import random

import torch

from tests.fuzz.cases import ScalarInput, TensorInput

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, math.inf, -math.inf, math.nan, -math.nan, 1e4, -1e4, 1e-6]


def arguments(case, call, device="cpu"):
    made = {}
    for name, node in case.named(TensorInput, ScalarInput).items():
        made[name] = argument(node, call, made, device)
    return made


def argument(node, call, earlier, device="cpu"):
    if isinstance(node, ScalarInput):
        return node.values[call]
    rng = random.Random(node.seed * 10 + call)
    if node.shares:
        return _overlapping(earlier[node.shares], rng)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    x = _values(node, call, generator).to(node.dtype).to(device)
    return laid_out(x, rng, expands=node.kind != "distinct") if node.strided else x


def _values(spec, call, generator):
    shape, dtype = spec.shapes[call], spec.dtype

    def integers(low, high):
        return torch.randint(low, high, shape, generator=generator)

    def sprinkled(x, rare):
        is_rare = integers(0, max(8, x.numel() // 6)) == 0  # most sums stay finite
        return torch.where(is_rare, torch.tensor(rare, dtype=x.dtype)[integers(0, len(rare))], x)

    if spec.kind == "index":
        return sprinkled(integers(0, max(spec.highs[call], 1)), [-1, spec.highs[call]])
    if spec.kind == "distinct":  # along every axis
        starts = integers(0, 1) + sum(torch.meshgrid([*map(torch.arange, shape)], indexing="ij"))
        return torch.randperm(spec.highs[call], generator=generator)[starts % spec.highs[call]]
    if dtype is torch.bool:
        return integers(0, 2)
    if not (dtype.is_floating_point or dtype.is_complex):
        limits = torch.iinfo(dtype)
        x = integers(max(limits.min, -9), 10)
        return sprinkled(x, [limits.min, limits.max]) if spec.kind == "special" else x
    if spec.kind == "ties":
        return integers(-8, 9) / 4
    wide = torch.complex128 if dtype.is_complex else torch.float64
    x = torch.randn(shape, dtype=wide, generator=generator)
    if spec.kind == "special" and dtype.is_floating_point and dtype.itemsize > 1:
        return sprinkled(x, SPECIAL)
    return x.abs() + 0.25 if spec.kind == "positive" else x


def laid_out(x, rng, expands):
    """Copies `x` into a random layout: any order of axes, with or without gaps, at any offset."""
    order = rng.sample(range(x.ndim), x.ndim) if rng.random() < 0.5 else range(x.ndim)
    strides, span = [0] * x.ndim, rng.choice([1, 1, 1, 1, 2])
    for d in reversed(order):
        strides[d], span = span, span * (max(x.shape[d], 1) + rng.choice([0, 0, 0, 1, 8]))
    offset = rng.choice([0, 0, 1, 2, 3, 8])
    memory = torch.full([offset + span], 3, device=x.device).to(x.dtype)
    x = memory.as_strided(x.shape, strides, offset).copy_(x)
    if expands and x.ndim and x.numel() and rng.random() < 0.15:
        return x.narrow(rng.randrange(x.ndim), 0, 1).expand(x.shape)
    return x


def _overlapping(x, rng):
    """Returns the same tensor, or a view of it with two axes of equal size swapped."""
    pairs = [(d, e) for d in range(x.ndim) for e in range(d + 1) if x.shape[d] == x.shape[e]]
    return x.transpose(*rng.choice(pairs)) if pairs else x
