"""Symbolic integer expressions, which serve as tensor extents and as kernel indices alike.

An expression is a polynomial over *atoms*: symbols, and the operations `//`, `%`, `min` and `max`.
Arithmetic keeps it in one canonical form, so `==` compares structure. It also simplifies by the
symbols' bounds: with 0 <= j < 8, `(i * 8 + j) // 8` is `i`.

A constant is a plain `int`. Division rounds down, divisors are positive, and `str` gives Python
source. Nothing here depends on the sizes of a call; decisions that do are in `guards`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, TypeAlias

Int: TypeAlias = "int | Expr"
Atom: TypeAlias = "Symbol | Binary"
Monomial: TypeAlias = "tuple[Atom, ...]"  # sorted by text; empty for the constant term
Bounds: TypeAlias = tuple[float, float]  # integers, or infinite

# A graph has few distinct shapes, so planning does the same index arithmetic over and over.
memoised = functools.lru_cache(maxsize=8192)


class Symbol:
    """An unknown integer from `low` to `high` inclusive. Symbols compare by identity."""

    __slots__ = ("bounds", "high", "symbols", "text")

    def __init__(self, name: str, low: float = 0, high: Int | None = None) -> None:
        self.text = name
        self.high = high
        self.bounds: Bounds = (low, math.inf if high is None else bounds(high)[1])
        self.symbols: frozenset[Symbol] = frozenset([self])

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    def __repr__(self) -> str:
        return self.text


class Binary:
    """An atom for an operation that a polynomial cannot express."""

    __slots__ = ("_hash", "bounds", "kind", "left", "right", "symbols", "text")

    def __init__(self, kind: Literal["//", "%", "min", "max"], left: Int, right: Int) -> None:
        self.kind, self.left, self.right = kind, left, right
        self.symbols: frozenset[Symbol] = symbols(left) | symbols(right)
        self._hash = hash((kind, left, right))
        (low, high), (right_low, right_high) = bounds(left), bounds(right)
        self.bounds: Bounds
        if kind in ("min", "max"):
            pick = min if kind == "min" else max
            self.bounds = (pick(low, right_low), pick(high, right_high))
            self.text = f"{kind}({left}, {right})"
            return
        self.text = f"({_operand(left)} {kind} {_operand(right)})"
        if kind == "%":
            self.bounds = (0, min(right_high - 1, high if low >= 0 else math.inf))
        else:
            divisors = (max(right_low, 1), max(right_high, 1))
            corners = [x if math.isinf(x) else x // d for x in (low, high) for d in divisors]
            self.bounds = (min(corners), max(corners))

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Binary)
            and (self.kind, self.left, self.right) == (other.kind, other.left, other.right)
        )


class Expr:
    """A polynomial that is not constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    def __add__(self, other: Int) -> Int:
        if other == 0:
            return self
        return _sum(self, other)

    def __mul__(self, other: Int) -> Int:
        if other == 1:
            return self
        return _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return _floordiv(other, self)

    def __mod__(self, other: Int) -> Int:
        return _mod(self, other)

    def __rmod__(self, other: Int) -> Int:
        return _mod(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value; decide a condition on it")

    def __repr__(self) -> str:
        return render(self, _text)


def terms(x: Int) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Expr) else {(): x} if x else {}


def as_atom(x: Int) -> Atom | None:
    """Returns the atom if `x` consists of exactly one, and otherwise None."""
    if isinstance(x, Expr) and len(x.terms) == 1:
        ((monomial, coefficient),) = x.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def symbols(x: Int) -> frozenset[Symbol]:
    return frozenset() if isinstance(x, int) else _symbols(x)


@memoised
def _symbols(x: Expr) -> frozenset[Symbol]:
    return frozenset().union(*(atom.symbols for monomial in x.terms for atom in monomial))


def render(x: Int, show_atom: Callable[[Atom], str]) -> str:
    """Prints `x` with positive terms and large coefficients first, and the constant last."""

    def rank(term: tuple[Monomial, int]) -> tuple[bool, bool, int, int, list[str]]:
        monomial, c = term
        return (not monomial, c < 0, -len(monomial), -abs(c), [atom.text for atom in monomial])

    text = ""
    for monomial, c in sorted(terms(x).items(), key=rank):
        factors = [*map(show_atom, monomial), *([str(abs(c))] * (abs(c) != 1 or not monomial))]
        signs = (" + ", " - ") if text else ("", "-")
        text += signs[c < 0] + " * ".join(factors)
    return text or "0"


def substitute(x: Int, values: Mapping[Symbol, Int]) -> Int:
    """Replaces some of the symbols in `x`, and simplifies the result."""

    def replace(atom: Atom) -> Int:
        if atom.symbols.isdisjoint(values):
            return atom.expr
        if isinstance(atom, Symbol):
            return values[atom]
        return _BINARY[atom.kind](substitute(atom.left, values), substitute(atom.right, values))

    if isinstance(x, int) or symbols(x).isdisjoint(values):
        return x
    if atom := as_atom(x):
        return replace(atom)
    return total(c * product(map(replace, monomial)) for monomial, c in x.terms.items())


def product(factors: Iterable[Int]) -> Int:
    result: Int = 1
    for factor in factors:
        result = result * factor
    return result


def total(parts: Iterable[Int]) -> Int:
    """Sums the parts, and recombines quotients with remainders: x // d * d + x % d becomes x."""
    result = _polynomial(term for part in parts for term in terms(part).items())
    return result if isinstance(result, int) else _with_fewest_divisions(result)


@memoised
def _with_fewest_divisions(result: Int) -> Int:
    while True:
        # The quotient must cancel too. A leftover multiple of it is large, and could overflow.
        cost = _divisions(result)
        better = (form for form in _without_a_remainder(result) if _divisions(form) < cost - 1)
        if (simpler := next(better, None)) is None:
            return result
        result = simpler


def ceildiv(x: Int, divisor: Int) -> Int:
    return (x + divisor - 1) // divisor


def minimum(a: Int, b: Int) -> Int:
    return a if provably_le(a, b) else b if provably_le(b, a) else Binary("min", a, b).expr


def maximum(a: Int, b: Int) -> Int:
    return b if provably_le(a, b) else a if provably_le(b, a) else Binary("max", a, b).expr


def bounds(x: Int) -> Bounds:
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms(x).items():
        span: Bounds = (coefficient, coefficient)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in span for b in atom.bounds]
            span = (min(corners), max(corners))
        low, high = low + span[0], high + span[1]
    return low, high


@memoised
def provably_le(a: Int, b: Int) -> bool:
    """Whether a <= b for all values of the symbols. False may mean "not known"."""
    difference = a - b
    if isinstance(difference, int):
        return difference <= 0
    low, high = bounds(difference)
    return high <= 0 or (low <= 0 and bounds(_ceiling(difference))[1] <= 0)


@memoised
def known_divisor(x: Int) -> int:
    """Returns a number that divides `x` for all values of its symbols, or 0 if x is 0."""
    once = list(_without_a_remainder(x))
    forms = [x, *once, *(form for y in once for form in _without_a_remainder(y))]
    return math.lcm(*(math.gcd(*terms(form).values()) for form in forms))


def split_multiples(x: Int, divisor: Int) -> tuple[Int, Int]:
    """Returns (q, r) with x = q * divisor + r. r keeps the terms that are no evident multiples."""
    if len(terms(divisor)) != 1:
        return _split_by_polynomial(x, divisor)
    ((factors, scale),) = terms(divisor).items()
    quotient, rest = [], []
    for monomial, coefficient in terms(x).items():
        cofactors = _without(monomial, factors)
        if cofactors is not None and (coefficient % scale == 0 or not monomial):
            quotient.append((cofactors, coefficient // scale))
            rest.append((monomial, coefficient % scale))
        else:
            rest.append((monomial, coefficient))
    return _polynomial(quotient), _polynomial(rest)


def _split_by_polynomial(x: Int, divisor: Int) -> tuple[Int, Int]:
    if divisor == 0:  # This only happens for an index into an empty tensor.
        return 0, 0
    leading = max(terms(divisor).items(), key=lambda term: (len(term[0]), [*map(_text, term[0])]))
    quotient, _ = split_multiples(x, _polynomial([leading]))
    rest = x - quotient * divisor
    return (quotient, rest) if len(terms(rest)) < len(terms(x)) else (0, x)


@memoised
def _floordiv(x: Int, divisor: Int) -> Int:
    quotient, rest = split_multiples(x, divisor)
    if (constant := _constant_quotient(rest, divisor)) is not None:
        return quotient + constant
    if coarser := _coarser(rest, divisor):
        high, _, _, smaller_divisor = coarser
        return quotient + high // smaller_divisor
    match as_atom(rest):
        case Binary(kind="//") as inner:
            return quotient + inner.left // (inner.right * divisor)
        case Binary(kind="%") as inner:
            digits, excess = split_multiples(inner.right, divisor)
            if excess == 0:
                return quotient + inner.left // divisor % digits
    return quotient + Binary("//", rest, divisor).expr


@memoised
def _mod(x: Int, divisor: Int) -> Int:
    _, rest = split_multiples(x, divisor)
    if (constant := _constant_quotient(rest, divisor)) is not None:
        return rest - constant * divisor
    if coarser := _coarser(rest, divisor):
        high, low, unit, smaller_divisor = coarser
        return high % smaller_divisor * unit + low
    match as_atom(rest):
        case Binary(kind="%") as inner if split_multiples(inner.right, divisor)[1] == 0:
            return inner.left % divisor
    return Binary("%", rest, divisor).expr


def _constant_quotient(x: Int, divisor: Int) -> int | None:
    if x == 0 or (provably_le(0, x) and provably_le(x, divisor - 1)):
        return 0
    return -1 if provably_le(x, -1) and provably_le(-divisor, x) else None


def _coarser(x: Int, divisor: Int) -> tuple[Int, Int, int, Int] | None:
    """Finds a common factor `unit` to cancel from a division of `x` by `divisor`.

    It returns (high, low, unit, divisor / unit), where x = high * unit + low and 0 <= low < unit.
    """
    scale = math.gcd(*terms(divisor).values())
    units = {math.gcd(scale, c) for monomial, c in terms(x).items() if monomial}
    for unit in sorted(units - {1}, reverse=True):
        high, low = split_multiples(x, unit)
        least, most = bounds(low)
        if least >= 0 and most < unit:
            return high, low, unit, split_multiples(divisor, unit)[0]
    return None


def _ceiling(x: Int) -> Int:
    """Returns an upper bound that keeps the sizes in `x` symbolic, so that they can cancel."""

    def highest(atom: Atom) -> Int:
        if isinstance(atom, Symbol):
            return atom.expr if atom.high is None else atom.high
        if atom.kind == "%":
            return atom.right - 1
        bounded = atom.kind == "//" and any(s.high is not None for s in symbols(atom.left))
        return _ceiling(atom.left) // atom.right if bounded else atom.expr

    def term_ceiling(monomial: Monomial, coefficient: int) -> Int:
        rising = coefficient > 0 and all(atom.bounds[0] >= 0 for atom in monomial)
        return coefficient * product(highest(atom) if rising else atom.expr for atom in monomial)

    return sum(term_ceiling(*term) for term in terms(x).items())


def _without_a_remainder(x: Int) -> Iterator[Int]:
    """Yields each form of `x` in which one a % d is written as a - a // d * d."""
    for monomial, coefficient in terms(x).items():
        for k, atom in enumerate(monomial):
            if isinstance(atom, Binary) and atom.kind == "%":
                cofactor = _polynomial([(monomial[:k] + monomial[k + 1 :], coefficient)])
                yield x + cofactor * (atom.left - atom.left // atom.right * atom.right - atom.expr)


def _divisions(x: Int) -> int:
    atoms = (atom for monomial in terms(x) for atom in monomial if isinstance(atom, Binary))
    return sum(1 + _divisions(atom.left) for atom in atoms)


@memoised
def _sum(x: Expr, y: Int) -> Int:
    return _polynomial([*x.terms.items(), *terms(y).items()])


@memoised
def _product(x: Expr, y: Int) -> Int:
    return _polynomial(
        (tuple(sorted(a + b, key=_text)) if a and b else a or b, c * d)
        for a, c in x.terms.items()
        for b, d in terms(y).items()
    )


def _polynomial(parts: Iterable[tuple[Monomial, int]]) -> Int:
    collected: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        collected[monomial] = collected.get(monomial, 0) + coefficient
    nonzero = {monomial: c for monomial, c in collected.items() if c}
    return Expr(nonzero) if any(nonzero) else nonzero.get((), 0)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _text(atom: Atom) -> str:
    return atom.text


def _operand(x: Int) -> str:
    return str(x) if isinstance(x, int) or as_atom(x) else f"({x})"


_BINARY: dict[str, Callable[[Int, Int], Int]] = {
    "//": lambda a, b: 0 if b == 0 else operator.floordiv(a, b),
    "%": lambda a, b: 0 if b == 0 else operator.mod(a, b),
    "min": minimum,
    "max": maximum,
}
