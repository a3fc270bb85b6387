"""Calls that stay PyTorch's. Each gets its operands as they lay when it was traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx
from torch.utils import _pytree as pytree

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Expr
from distfuse.ir.graph import TensorType, Value
from distfuse.ir.ops.attention import with_aligned_strides
from distfuse.ir.ops.foreign import OBJECT, Foreign, Port
from distfuse.ir.ops.reduce import SUM, Combiner
from distfuse.pytorch.examples import example, hint, is_attention, is_dense, is_native, order_of
from distfuse.pytorch.lowering import Lowering, aten

_BY_SAMPLE = """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d avg_pool2d_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward reflection_pad2d
    reflection_pad2d_backward replication_pad2d replication_pad2d_backward
"""
_COLLECTIVES = ("_c10d_functional", "_dtensor")
_WEIGHT = {aten.convolution.default: 1, aten.convolution_backward.default: 2}  # its position


@dataclass(frozen=True)
class Object:
    """A value that kernels cannot take, such as a tensor on another device."""

    value: Value


def call(b: Lowering, device: torch.device, args: Any, kwargs: Any) -> Any:
    """The node's results, nested as PyTorch has them. Those that nothing reads are None."""
    node = b.node
    examples, nesting = pytree.tree_flatten(example(node))
    is_flat = nesting.num_leaves == nesting.num_children and not nesting.is_leaf()
    if is_flat and all(user.target is operator.getitem for user in node.users):
        wanted = sorted({cast(int, user.args[1]) % len(examples) for user in node.users})
    else:
        wanted = list(range(len(examples)))
    results: list[Any] = [None] * len(examples)
    for positions, arguments, combiner in _parts(b, args, wanted):
        site = _Site(b, device, (arguments, kwargs), {k: examples[k] for k in positions})
        for k, value in zip(positions, site.add(combiner)):
            results[k] = value
    return pytree.tree_unflatten(results, nesting)


def _parts(
    b: Lowering, args: Any, wanted: list[int]
) -> list[tuple[list[int], Any, Combiner | None]]:
    """A sharded convolution's gradients take two calls: one keeps the batch, one sums over it."""
    if b.node.target is not aten.convolution_backward.default or not b.meshes:
        return [(wanted, args, None)]
    halves = [k for k in wanted if k == 0], [k for k in wanted if k > 0]
    return [(x, (*args[:-1], [k in x for k in range(3)]), SUM) for x in halves if x]


class _Site:
    def __init__(
        self, b: Lowering, device: torch.device, arguments: Any, results: dict[int, Any]
    ) -> None:
        self._b, self._device, self._results = b, device, results
        self._target: Any = b.node.target
        self._leaves, self._nesting = pytree.tree_flatten(arguments)
        self._nodes = pytree.tree_leaves((b.node.args, b.node.kwargs))
        self._name = getattr(self._target, "__name__", str(self._target)).removesuffix(".default")
        self._is_attention = is_attention(b.node)
        tags = getattr(self._target, "tags", ())
        self._is_pointwise = (
            torch.Tag.pointwise in tags
            and torch.Tag.nondeterministic_seeded not in tags
            and isinstance(example(b.node), torch.Tensor)
        )

    def add(self, combiner: Combiner | None) -> list[Value | Object]:
        slots = [k for k, x in enumerate(self._leaves) if isinstance(x, Value | Object)]
        sizes = [k for k, x in enumerate(self._leaves) if isinstance(x, Expr)]
        operands = [
            self._port(example(self._nodes[k]), self._labels(k, is_result=False))
            if isinstance(self._leaves[k], Value)
            else _OBJECT
            for k in slots
        ]
        results = [self._result(k, x) for k, x in self._results.items()] or [_OBJECT]
        op = Foreign(
            self._name,
            self._function(sizes + slots),
            tuple(self._leaves[k] for k in sizes),
            tuple(operands),
            tuple(results),
            combiner,
            effects=self._namespace in _COLLECTIVES or _has_effects(self._b.node),
        )
        values = (x if isinstance(x := self._leaves[k], Value) else x.value for k in slots)
        made = self._b.add_all(op, *values)
        return [Object(x) if port is _OBJECT else x for x, port in zip(made, results)]

    @property
    def _namespace(self) -> str | None:
        return getattr(self._target, "namespace", None)

    def _result(self, position: int, x: Any) -> Port:
        # What follows attention's output and log-sum-exp varies, and only its backward reads it.
        is_state = self._is_attention and "backward" not in self._name and position > 1
        if is_state or not is_native(x, self._device):
            return _OBJECT
        return self._port(x, self._labels(position, is_result=True))

    def _port(self, x: torch.Tensor, labelled: int) -> Port:
        """Its first `labelled` axes are factors, unless they only broadcast."""
        shift = example(self._b.node).ndim - x.ndim if self._is_pointwise else 0
        axes = enumerate(x.shape)
        labels = tuple(d + shift if d < labelled and hint(n) > 1 else None for d, n in axes)
        if self._is_attention and x.ndim < 3:
            labels = (None,) * x.ndim
        type_ = TensorType(DType(x.dtype), self._b.shape_of(x))
        return Port(type_, order_of(x), labels, not is_dense(x))

    def _labels(self, position: int, *, is_result: bool) -> int:
        """How many leading axes the call treats entry by entry."""
        if self._is_attention:
            return 2
        if self._is_pointwise:
            return int(example(self._b.node).ndim)
        if self._target in _WEIGHT:
            return int(position < (1 if is_result else _WEIGHT[self._target]))
        return int(self._name in _BY_SAMPLE.split())

    def _function(self, holes: list[int]) -> Callable[[Sequence[int], Sequence[Any]], list[Any]]:
        target, wanted, finish = self._target, [*self._results], self._finish()
        leaves = [_Hole(holes.index(k)) if k in holes else x for k, x in enumerate(self._leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self._nesting)
        fill_args, fill_kwargs = _filler(list(args)), _filler(dict(kwargs))
        is_nested = isinstance(example(self._b.node), list | tuple)
        is_deep = is_nested and any(isinstance(x, list | tuple) for x in example(self._b.node))

        def function(sizes: Sequence[int], operands: Sequence[Any]) -> list[Any]:
            given = (*sizes, *operands)
            result = target(*fill_args(given), **fill_kwargs(given))
            results = pytree.tree_leaves(result) if is_deep else result if is_nested else [result]
            return [finish(results[k]) for k in wanted] or [None]

        def attention(sizes: Sequence[int], operands: Sequence[Any]) -> list[Any]:
            aligned = [with_aligned_strides(x) if torch.is_tensor(x) else x for x in operands]
            return function(sizes, aligned)

        return attention if self._is_attention else function

    def _finish(self) -> Callable[[Any], Any]:
        """Kernels take results that are ready, and in memory of their own."""
        if self._name == "wait_tensor" or getattr(self._target, "is_view", False):
            return torch.clone
        if self._namespace in _COLLECTIVES:
            wait: Callable[[Any], Any] = torch.ops._c10d_functional.wait_tensor.default
            return wait
        return lambda x: x


_OBJECT = Port(OBJECT, (0,), (None,))


@dataclass(frozen=True)
class _Hole:
    position: int


def _filler(template: Any) -> Callable[[Sequence[Any]], Any]:
    """Far quicker, on each call, than rebuilding a pytree."""
    if isinstance(template, _Hole):
        return operator.itemgetter(template.position)
    if not any(isinstance(x, _Hole) for x in pytree.tree_leaves(template)):
        return lambda given: template
    if isinstance(template, dict):
        named = {name: _filler(x) for name, x in template.items()}
        return lambda given: {name: fill(given) for name, fill in named.items()}
    parts = [*map(_filler, template)]
    return lambda given: [fill(given) for fill in parts]


def _has_effects(node: fx.Node) -> bool:
    return not node.users or node.target is torch.ops.higher_order.with_effects
