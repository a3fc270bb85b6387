"""Finds the first difference between what a run saw and what eager's runs saw."""

import collections
import itertools
import math

import torch

TOLERANCE, AUTOCAST_TOLERANCE = 1e-4, 0.1
ENOUGH_SAMPLES = 32


def first_difference(ours, rounded, exact):
    """Compares runs that had the same random numbers: ours, eager's in float32 and in float64.

    A run that ended in an error is compared as far as it got.
    """
    modes = [step.mode for step in ours.case.steps]
    precise = modes.index("autocast") if "autocast" in modes else math.inf
    gradients = _largest_gradients(exact.seen)
    for name, x in ours.seen.items():
        if name not in rounded.seen:
            return f"{name} does not exist in eager" if rounded.error is None else None
        place = name.partition(":")[0]
        index = len(modes) if place == "end" else int(place.removeprefix("step "))
        tolerance = TOLERANCE if index < precise else AUTOCAST_TOLERANCE
        # A gradient that is zero in theory is judged by the size of the others.
        floor = max(gradients[place] / 10, 1e-3) if ": gradient" in name else 0.1
        eager = rounded.seen[name]
        if complaint := _differs(x, eager, exact.seen.get(name, eager), tolerance, floor):
            return f"{name} {complaint}"
    if ours.error is None and (missing := [name for name in rounded.seen if name not in ours.seen]):
        return f"{missing[0]} exists only in eager"
    return None


def _largest(x):
    return x.double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0


def _largest_gradients(seen):
    largest = collections.defaultdict(float)
    for name, x in seen.items():
        if ": gradient" in name and isinstance(x, torch.Tensor):
            place = name.partition(":")[0]
            largest[place] = max(largest[place], _largest(x))
    return largest


def _described(x):
    return f"a tensor of {x.dtype} {list(x.shape)}" if isinstance(x, torch.Tensor) else repr(x)


def _differs(ours, rounded, exact, tolerance, floor):
    if all(isinstance(x, float) for x in (ours, rounded, exact)):
        ours, rounded, exact = (
            torch.tensor(x, dtype=torch.float64) for x in (ours, rounded, exact)
        )
    if _described(ours) != _described(rounded):
        return f"is {_described(ours)}, in eager {_described(rounded)}"
    if not isinstance(ours, torch.Tensor):
        return None
    if not isinstance(exact, torch.Tensor) or exact.shape != ours.shape:
        exact = rounded  # Rounding has decided a branch.
    allowed = 4 * _largest(rounded.double() - exact.double())
    if ours.is_floating_point():
        allowed += tolerance * max(_largest(exact), floor)
    wrong = ~torch.isclose(ours.double(), exact.double(), 0, allowed, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements"
    return f"differs in {count}: at {list(at)} it is {ours[at]:.6g}, in eager {exact[at]:.6g}"


def first_implausible_draw(ours, eager):
    """Judges our random numbers against those that eager drew for itself.

    Each must look like a sample of eager's distribution. Two of them must be equal exactly if
    eager's are, which covers seeds, forked generators and numbers that a capture has frozen.
    """
    for name, expected in eager.draws.items():
        draws = ours.draws.get(name, [])
        if ours.error is None and len(draws) != len(expected):
            return f"{name} has {len(draws)} random draws, in eager {len(expected)}"
        pairs = [*enumerate(zip(draws, expected))]
        for index, (x, y) in pairs:
            if complaint := _unlike(x, y):
                return f"random draw {index} of {name} {complaint}"
        for (i, (x, y)), (j, (later_x, later_y)) in itertools.combinations(pairs, 2):
            is_telling = y.is_floating_point() or y.numel() >= ENOUGH_SAMPLES
            if is_telling and (same := torch.equal(x, later_x)) != torch.equal(y, later_y):
                return f"random draws {i} and {j} of {name} {'are equal' if same else 'differ'}"
    return None


def _unlike(x, y):
    """A right sample fails each of these checks about once in a million times, or less."""
    if _described(x) != _described(y):
        return f"is {_described(x)}, in eager {_described(y)}"
    is_float, count = y.is_floating_point(), y.numel()
    x, y = (z.double().flatten().sort().values for z in (x, y))
    if is_float and count > 1 and y[0] == y[-1]:
        return None if torch.equal(x, y) else f"is not {y[0]:.6g} throughout"
    if is_float and len(x.unique()) < 0.9 * len(y.unique()) - 1:
        return "repeats its values, as equally seeded shards would"
    if count < ENOUGH_SAMPLES:
        return None
    points = torch.cat([x, y])
    ranks = [torch.searchsorted(z, points, right=True) for z in (x, y)]
    is_far = (ranks[0] - ranks[1]).abs().max() > 4 * math.sqrt(count)  # Kolmogorov-Smirnov
    if is_far or (is_float and ((x[0] < 0) != (y[0] < 0) or not 0.3 < x.norm() / y.norm() < 3.3)):
        return f"lies in [{x[0]:.3g}, {x[-1]:.3g}], unlike eager's in [{y[0]:.3g}, {y[-1]:.3g}]"
    return None
