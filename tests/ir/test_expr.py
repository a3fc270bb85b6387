"""Simplification never changes a value, and what is proved is true."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from distfuse.ir import expr as e
from distfuse.ir.shapes import flatten, unflatten

SIZE = e.Symbol("n", 1)
SYMBOLS = (SIZE, e.Symbol("i", 0, SIZE.expr - 1), e.Symbol("j", 0, 7), e.Symbol("k", -5, 5))
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (e.minimum, min),
    "max": (e.maximum, max),
}

divisors = st.sampled_from([1, 2, 3, 4, 8, 12, SIZE, ("*", SIZE, 4), ("+", SIZE, 1)])
trees = st.recursive(
    st.integers(-9, 24) | st.sampled_from(SYMBOLS),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=8,
)


@st.composite
def assignments(draw):
    n = draw(st.integers(1, 20))
    ranges = [(0, n - 1), (0, 7), (-5, 5)]
    return dict(zip(SYMBOLS, [n, *(draw(st.integers(*r)) for r in ranges)]))


def fold(tree, values=None):
    """As an expression; or, given values, by Python's own arithmetic."""
    if isinstance(tree, tuple):
        name, left, right = tree
        return OPERATIONS[name][values is not None](fold(left, values), fold(right, values))
    if isinstance(tree, int):
        return tree
    return tree.expr if values is None else values[tree]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(trees, trees, assignments())
def test_expressions_agree_with_python(first, second, values):
    x, value = fold(first), fold(first, values)
    assert e.substitute(x, values) == value
    assert eval(str(x), {symbol.text: v for symbol, v in values.items()}) == value
    assert e.substitute(e.total([x, fold(second)]), values) == value + fold(second, values)
    low, high = e.bounds(x)
    assert low <= value <= high
    if e.provably_le(x, fold(second)):
        assert value <= fold(second, values)


def test_the_digits_of_a_position_become_the_position_again():
    shape = (3, SIZE.expr, 8, SIZE.expr + 1)
    position = e.Symbol("p", 0, e.product(shape) - 1).expr
    assert flatten(unflatten(position, shape), shape) == position


def test_digits_with_other_weights_are_left_alone():
    """Written with one division, the address would have terms far larger than itself."""
    block = e.Symbol("b", 0, 16383).expr
    address = e.total([block // 256 * 64, block % 256 * 262144])
    assert e.bounds(address) == (0, 63 * 64 + 255 * 262144)
