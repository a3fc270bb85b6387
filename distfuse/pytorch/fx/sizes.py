"""Converts PyTorch's symbolic sizes (SymPy expressions) into the IR's integer expressions.

lower/ binds each input's symbols, and then converts every shape and size argument that it meets, so
that one plan serves many sizes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from distfuse._torch import sympy_functions
from distfuse.ir.expr import Int, maximum, minimum
from distfuse.ir.guards import specialise

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FOLDS: dict[type, Callable[[Int, Int], Int]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy_functions.FloorDiv: operator.floordiv,
    sympy_functions.CleanDiv: operator.floordiv,
    sympy_functions.Mod: operator.mod,
    sympy_functions.PythonMod: operator.mod,
    sympy_functions.Max: maximum,
    sympy_functions.Min: minimum,
}


class SymbolicSizes:
    """The conversion for one graph, with the value of each symbol and expression seen so far."""

    def __init__(self) -> None:
        self._known: dict[sympy.Basic, Any] = {}

    def bind(self, symbolic: Any, value: Any) -> None:
        if isinstance(symbolic, SYMBOLIC):
            self._known.setdefault(symbolic.node.expr, value)

    def __call__(self, x: Any) -> Any:
        """Converts a symbolic number, and returns anything else as it is."""
        return self._converted(x.node.expr) if isinstance(x, SYMBOLIC) else x

    def can_express(self, x: torch.SymInt) -> bool:
        """Whether `x` converts without a guard, from the sizes that are bound so far."""

        def converts(expr: Any) -> bool:
            is_known = expr.is_Integer or expr in self._known
            return bool(is_known or (_is_exact(expr) and all(map(converts, expr.args))))

        return converts(x.node.expr)

    def _converted(self, expr: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._known:
            self._known[expr] = self._polynomial(expr) if _is_exact(expr) else self._fixed(expr)
        return self._known[expr]

    def _polynomial(self, expr: Any) -> Any:
        if expr.is_Pow:
            return functools.reduce(operator.mul, [self._converted(expr.base)] * int(expr.exp), 1)
        return functools.reduce(_FOLDS[type(expr)], map(self._converted, expr.args))

    def _fixed(self, expr: Any) -> bool | int | float:
        """Evaluates an expression that the IR lacks, which guards the plan on its current sizes."""
        values = {s: self._known[s] for s in expr.free_symbols}
        number = expr.subs({s: x if type(x) is float else specialise(x) for s, x in values.items()})
        return bool(number) if number.is_Boolean else (int if expr.is_integer else float)(number)


def _is_exact(expr: Any) -> bool:
    """Returns whether the IR has this expression's outermost operation, on integers."""
    has_form = type(expr) in _FOLDS or (expr.is_Pow and expr.exp.is_Integer and expr.exp > 0)
    return bool(has_form and all(part.is_integer for part in expr.args))
