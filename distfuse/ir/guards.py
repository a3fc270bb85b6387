"""Sizes that vary from call to call, and the guards left by decisions that look at them."""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.ir.expr import Int, Symbol, memoised, provably_le, substitute, symbols


@dataclass(frozen=True, slots=True)
class Condition:
    """`expr >= 0`, or `expr == 0`, or (when not `wanted`) the opposite."""

    expr: Int
    equality: bool
    wanted: bool

    def __str__(self) -> str:
        relations = ("!=", "==") if self.equality else ("<", ">=")
        return f"{self.expr} {relations[self.wanted]} 0"


class Size(Symbol):
    """A symbol whose value a call supplies. `current` is None while there is no call yet."""

    __slots__ = ("current", "guards")

    def __init__(
        self, name: str, current: int | None, guards: Guards, low: float, high: int | None
    ) -> None:
        super().__init__(name, low, high)
        self.current, self.guards = current, guards


class Guards:
    """The sizes of one plan, and the conditions on them under which it is right."""

    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self.conditions: dict[Condition, None] = {}

    def size(self, current: int | None, low: float = 0, high: int | None = None) -> Size:
        self.sizes.append(Size(f"s{len(self.sizes)}", current, self, low, high))
        return self.sizes[-1]


def current(x: Int) -> int:
    """The value in this call. It leaves no guard, so it may steer speed only, never results."""
    value = _current(x)
    assert value is not None, f"{x} has no value"
    return value


def specialise(x: Int) -> int:
    """The value in this call; the plan then serves only calls in which it is the same."""
    value = current(x)
    equal(x, value)
    return value


def within_octave(x: Int) -> None:
    """The plan then serves only calls in which it rounds up to the same power of two."""
    limit = 1 << (current(x) - 1).bit_length()
    less(limit // 2, x)
    at_most(x, limit)


def is_known(x: Int) -> bool:
    return _current(x) is not None


# Each decision is False when it depends on a size that has no value. A check that raises
# "if differ(a, b)" is thus put off until the call, which runs it again.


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


def divides(divisor: Int, x: Int) -> bool:
    return less(0, divisor) and equal(x % divisor, 0)


@memoised  # the guard of a hit is with its sizes already
def _are_equal(a: Int, b: Int) -> bool | None:
    if isinstance(x := a - b, int):
        return x == 0
    return False if provably_le(1, x) or provably_le(x, -1) else _guard(x, equality=True)


def _guard(x: Int, *, equality: bool) -> bool | None:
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
