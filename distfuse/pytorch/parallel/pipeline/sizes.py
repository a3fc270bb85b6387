"""Reads the values and symbolic sizes in Dynamo's graph, and evaluates the sizes for one call.

The graph is captured for the whole batch, with the batch's length as a symbol. So it serves any
microbatch: that symbol then takes the microbatch's length, and `BATCH` the whole batch's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx.sizes import SYMBOLIC

BATCH = sympy.Symbol("batch", integer=True, positive=True)
Sizes = Mapping[sympy.Symbol, Any]  # integers, or `SymInt`s while a stage is traced


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(value_of(node)) if isinstance(x, Tensor)]


def is_mapped(node: fx.Node) -> bool:
    """Returns whether its value is inside `torch.vmap`, which hides one of its axes."""
    return any(map(_torch.is_functorch_wrapper, tensors_of(node)))


def expression(x: Any) -> Any:
    return x.node.expr if isinstance(x, SYMBOLIC) else x


def size_of(node: fx.Node) -> Any:
    """Returns the expression of a node that is a number, a tuple of them for a shape, or None."""
    if "size" in node.meta:
        return node.meta["size"]
    x = value_of(node)
    if isinstance(x, tuple) and all(isinstance(n, int | torch.SymInt) for n in x):
        return tuple(map(expression, x))
    return expression(x) if isinstance(x, (*SYMBOLIC, int, float)) else None


def symbols_in(x: Any) -> set[sympy.Symbol]:
    if isinstance(x, tuple | list):
        return {symbol for y in x for symbol in symbols_in(y)}
    return {*getattr(expression(x), "free_symbols", ())}


def evaluate(x: Any, sizes: Sizes) -> Any:
    if isinstance(x, tuple | list):
        return tuple(evaluate(y, sizes) for y in x)
    if not isinstance(x := expression(x), sympy.Basic):
        return x
    return _torch.sympy_interp(_torch.PythonReferenceAnalysis, sizes, x)


def sources(inputs: Sequence[fx.Node]) -> dict[sympy.Symbol, tuple[int, int | None]]:
    """Returns for each symbol the position of an input that has it, and the axis if any."""
    found: dict[Any, tuple[int, int | None]] = {}
    for k, x in enumerate(map(value_of, inputs)):
        for axis, n in enumerate(x.shape) if isinstance(x, Tensor) else [(None, x)]:
            if isinstance(expression(n), sympy.Symbol):
                found.setdefault(expression(n), (k, axis))
    return found
