"""Symbolic sizes, and the guards that record what a plan has assumed about them.

A plan is made for one call, in which each `Size` has a current value. When the compiler branches on
a size, it asks `equal`, `less`, `at_most` or `divides`. If the symbols' bounds do not settle the
question, the current values do, and the outcome is recorded as a guard: with s0 = 64, `divides(8,
s0)` is True and leaves `(s0 % 8) == 0`. `runtime.jit` reuses the plan for every later call that
passes all its guards.

A choice that affects only speed asks `roughly_at_most` or `roughly_less` instead. Near a threshold
both choices are about as fast, so its guard fails only once a size is `Guards.slack` times past it.
"""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.ir.expr import Int, Symbol, maximum, memoised, provably_le, substitute, symbols


@dataclass(frozen=True, slots=True)
class Condition:
    """A guard: `expr == 0` if `equality`, or else `expr >= 0`. It is negated unless `wanted`."""

    expr: Int
    equality: bool
    wanted: bool

    def __str__(self) -> str:
        relations = ("!=", "==") if self.equality else ("<", ">=")
        return f"{self.expr} {relations[self.wanted]} 0"


class Size(Symbol):
    """A symbol whose value each call supplies. `current` is None in an abstract trace."""

    __slots__ = ("current", "guards")

    def __init__(
        self, name: str, current: int | None, guards: Guards, low: float, high: int | None
    ) -> None:
        super().__init__(name, low, high)
        self.current, self.guards = current, guards


class DataSize(Size):
    """A size that a running program reads from its data, so that no guard can check it.

    It is at most `limit`. A predicate is True only if it holds for the least and for the greatest
    value, and choices that affect only speed are made for the `typical` one.
    """

    __slots__ = ("limit", "typical")

    def __init__(self, name: str, typical: Int, limit: Int) -> None:
        self.typical, self.limit = maximum(typical, 2), limit
        super().__init__(name, current(self.typical), Guards(), 2, None)


class Guards:
    """The symbolic sizes of one plan, and the conditions on them under which the plan is valid."""

    def __init__(self, slack: int = 1) -> None:
        self.slack = slack
        self.sizes: list[Size] = []
        self.conditions: dict[Condition, None] = {}

    def size(self, current: int | None, low: float = 0, high: int | None = None) -> Size:
        self.sizes.append(Size(f"s{len(self.sizes)}", current, self, low, high))
        return self.sizes[-1]


def current(x: Int) -> int:
    """Returns the value in this call. It leaves no guard, so it must only ever affect speed."""
    value = _current(x)
    assert value is not None, f"{x} has no value"
    return value


def specialise(x: Int) -> int:
    """Returns the value in this call, and guards that later calls have the same."""
    value = current(x)
    assert not _data_sizes(x), f"{x} depends on the data"
    equal(x, value)
    return value


def within_octave(x: Int) -> None:
    """Guards that `x` rounds up to roughly the same power of two in later calls."""
    limit = 1 << (current(x) - 1).bit_length()
    roughly_less(limit // 2, x)
    roughly_at_most(x, limit)


def with_headroom(x: Int) -> int:
    """The value to reserve room for. In a plan with slack, that is half again the current one."""
    return current(x) if _slack(x) == 1 else current(x) * 3 // 2


def is_known(x: Int) -> bool:
    return _current(x) is not None


# Each of these predicates is False when it depends on a size that has no value yet. So a check of
# the form "if differ(a, b): raise" is deferred until there is a call, which traces it again.


def equal(a: Int, b: Int) -> bool:
    return _are_equal(a, b) is True


def differ(a: Int, b: Int) -> bool:
    return _are_equal(a, b) is False


def less(a: Int, b: Int) -> bool:
    return at_most(a + 1, b)


def at_most(a: Int, b: Int) -> bool:
    if provably_le(a, b) or provably_le(b + 1, a):
        return provably_le(a, b)
    return _guard(b - a, equality=False) is True


def roughly_less(a: Int, b: Int) -> bool:
    return roughly_at_most(a + 1, b)


def roughly_at_most(a: Int, b: Int) -> bool:
    """`at_most` for two sizes, where either answer would give a correct plan."""
    if typical := {s: s.typical for s in _data_sizes(a) + _data_sizes(b)}:
        return roughly_at_most(*(substitute(x, dict(typical.items())) for x in (a, b)))
    if (slack := _slack(a - b)) == 1:
        return at_most(a, b)
    holds = current(a) <= current(b)
    at_most(*((a, b * slack) if holds else (b + 1, a * slack)))
    return holds


def divides(divisor: Int, x: Int) -> bool:
    return less(0, divisor) and equal(x % divisor, 0)


@memoised
def depends_on_data(shape: tuple[Int, ...]) -> bool:
    return any(map(_data_sizes, shape))


def _data_sizes(x: Int) -> list[DataSize]:
    return [s for s in symbols(x) if isinstance(s, DataSize)]


def _slack(x: Int) -> int:
    return min((s.guards.slack for s in symbols(x) if isinstance(s, Size)), default=1)


@memoised  # On a hit, the first call has already recorded the guard with these sizes.
def _are_equal(a: Int, b: Int) -> bool | None:
    if isinstance(x := a - b, int):
        return x == 0
    return False if provably_le(1, x) or provably_le(x, -1) else _guard(x, equality=True)


def _guard(x: Int, *, equality: bool) -> bool | None:
    if sizes := _data_sizes(x):
        ends = (substitute(x, {sizes[0]: n}) for n in (int(sizes[0].bounds[0]), sizes[0].limit))
        return True if not equality and all(at_most(0, end) for end in ends) else None
    if (value := _current(x)) is None:
        return None
    outcome = value == 0 if equality else value >= 0
    size = next(iter(symbols(x)))
    assert isinstance(size, Size)
    size.guards.conditions[Condition(x, equality, outcome)] = None
    return outcome


@memoised
def _current(x: Int) -> int | None:
    if isinstance(x, int):
        return x
    values = {s: s.current for s in symbols(x) if isinstance(s, Size) and s.current is not None}
    value = substitute(x, dict(values.items()))
    return value if isinstance(value, int) else None
