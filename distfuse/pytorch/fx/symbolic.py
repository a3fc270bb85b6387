"""A cache of traces whose sizes become symbolic, for code that Dynamo does not capture.

As with Dynamo's automatic dynamic shapes, the first trace takes every size as a constant. Sizes
that change become symbols, and such a trace serves all calls that pass its guards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

from distfuse import _torch

T = TypeVar("T")

_MAX_TRACES = 64


class SymbolicTraces(Generic[T]):
    """The traces of one function, for calls that differ only in a list of integers."""

    def __init__(self) -> None:
        self._first: Sequence[int] | None = None
        self._vary: set[int] = set()
        self._traces: list[tuple[Callable[[Sequence[int]], bool], T]] = []

    def get(self, sizes: Sequence[int], trace: Callable[[Any, list[Any]], T]) -> T:
        """Returns the oldest trace that serves the sizes, or else `trace(fake mode, sizes)`."""
        for guard, made in self._traces:
            if guard(sizes):
                return made
        self._first = self._first or sizes
        self._vary |= {k for k, n in enumerate(sizes) if n != self._first[k]}
        env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        # 0 and 1 change how a tensor broadcasts, and negative numbers count from an axis's end.
        free = sorted(k for k in self._vary if sizes[k] > 1)
        given: list[Any] = [_symbol(env, k, n) if k in free else n for k, n in enumerate(sizes)]
        mode = _torch.fake_tensor.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
        made = trace(mode, given)
        guards = env.produce_guards_expression([given[k] for k in free], ignore_static=False)
        code = compile(guards or "True", "<guards>", "eval")
        fixed = [(k, n) for k, n in enumerate(sizes) if k not in free]

        def serves(sizes: Sequence[int]) -> bool:
            # The guards state these bounds too, but only after they have divided by the sizes.
            if any(sizes[k] != n for k, n in fixed) or any(sizes[k] < 2 for k in free):
                return False
            values = {f"t{j}": sizes[k] for j, k in enumerate(free)}
            return bool(eval(code, SYMPY_INTERP, {"L": values}))

        self._traces = [*self._traces[1 - _MAX_TRACES :], (serves, made)]
        return made


def _symbol(env: ShapeEnv, position: int, value: int) -> Any:
    source = _torch.ConstantSource(f"size{position}")
    symbol = env.create_symbol(value, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=value, source=source)
