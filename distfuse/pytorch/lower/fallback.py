"""Lowers an FX node that has no rule to a fallback op, which calls the PyTorch operator.

graphs.py passes the node's arguments as IR values, and gets its results back. The `Fallback` op
(ir/ops/fallback.py) holds a function that makes the call, and a `Port` for each operand and result:
the type and layout that it had during tracing, and its factors for sharding (fallback_rules.py).
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

import torch
from torch import fx

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.ir import compose
from distfuse.ir.compose import common_seed
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Expr, Int, product
from distfuse.ir.graph import Value
from distfuse.ir.op import Combiner, Labels
from distfuse.ir.ops.attention.kernels import with_aligned_strides
from distfuse.ir.ops.fallback import OBJECT, Fallback, Port
from distfuse.ir.ops.pointwise import ADD
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.seeds import seeded
from distfuse.ir.shapes import Shape
from distfuse.ir.tensor_type import TensorType
from distfuse.pytorch.fx.fx_meta import (
    aten,
    example,
    hint,
    is_attention,
    is_dense,
    is_native,
    order_of,
)
from distfuse.pytorch.lower import fallback_rules as rules
from distfuse.pytorch.lower.lowering import Lowering

_Function: TypeAlias = Callable[[Sequence[int], Sequence[Any]], list[Any]]

_COLLECTIVES = ("_c10d_functional", "_dtensor")
_KEY_GRADIENTS = (1, 2)  # the positions of those of key and value, among attention's gradients
_SEEDS = weakref.WeakKeyDictionary[Lowering, Value]()  # a graph's random calls share one


@dataclass(frozen=True)
class Object:
    """A value that kernels cannot take, such as a tensor on another device."""

    value: Value


def call(b: Lowering, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Adds the fallback op for the current node, and returns its results in PyTorch's nesting.

    A result that nothing reads is None.
    """
    node = b.node
    examples, nesting = pytree.tree_flatten(example(node))
    is_flat = nesting.num_leaves == nesting.num_children and not nesting.is_leaf()
    if is_flat and all(user.target is operator.getitem for user in node.users):
        wanted = sorted({cast(int, user.args[1]) % len(examples) for user in node.users})
    else:
        wanted = list(range(len(examples)))
    results: list[Any] = [None] * len(examples)
    for positions, arguments, combiner in _parts(b, args, wanted):
        site = _CallSite(b, device, (arguments, kwargs), {k: examples[k] for k in positions})
        for k, value in zip(positions, site.add(combiner)):
            results[k] = value
    return pytree.tree_unflatten(results, nesting)


def _parts(
    b: Lowering, args: Any, wanted: list[int]
) -> list[tuple[list[int], Any, Combiner | None]]:
    """Splits a node into calls, each with its results' positions, arguments and combiner.

    Only a sharded convolution's backward pass takes two: the input's gradient keeps the batch axis,
    while those of the weight and bias sum over it.
    """
    if b.node.target is not aten.convolution_backward.default or not b.meshes:
        return [(wanted, args, None)]
    halves = [k for k in wanted if k == 0], [k for k in wanted if k > 0]
    return [(x, (*args[:-1], [k in x for k in range(3)]), SUM) for x in halves if x]


class _CallSite:
    """Builds one fallback op. Arguments and results are numbered as leaves of their pytrees."""

    def __init__(
        self, b: Lowering, device: torch.device, arguments: Any, results: dict[int, Any]
    ) -> None:
        self._b, self._device, self._results = b, device, results
        self._target: Any = b.node.target
        self._leaves, self._nesting = pytree.tree_flatten(arguments)
        self._nodes = pytree.tree_leaves((b.node.args, b.node.kwargs))
        self._names = _argument_names(b.node)
        self._name = getattr(self._target, "__name__", str(self._target)).removesuffix(".default")
        self._is_attention = is_attention(b.node)

    def add(self, combiner: Combiner | None) -> list[Value | Object]:
        b = self._b
        slots = [k for k, x in enumerate(self._leaves) if isinstance(x, Value | Object)]
        sizes = [k for k, x in enumerate(self._leaves) if isinstance(x, Expr)]
        operands = [*map(self._operand, slots)]
        results = [self._result(k, x) for k, x in self._results.items()] or [_OBJECT]
        function = self._function(sizes + slots)
        is_random, leader = bool(b.meshes) and self._is_random(), None
        if is_random and self._is_attention and "backward" in self._name:
            # It draws the forward pass's mask again, from that pass's state. This works only on
            # the same shard, which the log-sum-exp shows.
            leader = slots.index(self._names.index("logsumexp"))
        elif is_random:
            operands.append(self._seeds())
            function = _under_seeds(function, stream=b.effects)
        ports = [port for _, port in operands]
        tensors = [port.labels for port in results if port is not _OBJECT]
        factors = rules.shardable((x.labels for x in ports), tensors, sums=combiner is SUM)
        if self._has_whole_object(slots, results):
            factors.clear()
        ports, results = ([_restricted(x, factors) for x in xs] for xs in (ports, results))
        effects = is_random or self._namespace in _COLLECTIVES or _has_effects(b.node)
        is_unsafe = torch.Tag.cudagraph_unsafe in getattr(self._target, "tags", ())
        has_objects = any(x.type == OBJECT for x in (*ports, *results))
        op = Fallback(
            self._name,
            function,
            tuple(self._leaves[k] for k in sizes),
            tuple(ports),
            tuple(results),
            combiner,
            effects=effects,
            leader=leader,
            global_flops=self._flops(),
            needs_host=effects or is_unsafe or has_objects,
            is_custom=self._namespace != "aten",
        )
        made = b.add_all(op, *(value for value, _ in operands))
        if self._target in rules.ATTENTION_BACKWARD and b.meshes:
            made = tuple(
                compose.sum_of_repeats(b, x, b.sizes(fake.shape[1])) if k in _KEY_GRADIENTS else x
                for x, (k, fake) in zip(made, self._results.items())
            )
        return [Object(x) if port is _OBJECT else x for x, port in zip(made, results)]

    @property
    def _namespace(self) -> str | None:
        return getattr(self._target, "namespace", None)

    def _argument(self, name: str) -> Any:
        return self._leaves[self._names.index(name)] if name in self._names else None

    def _flops(self) -> Int:
        """Counts the multiplications and additions of attention and of convolutions."""

        def shape(name: str) -> Shape:
            return self._b.shape_of(example(self._nodes[self._names.index(name)]))

        if self._target in rules.ATTENTION or self._target in rules.ATTENTION_BACKWARD:
            matmuls = 2 if self._target in rules.ATTENTION else 5
            per_score = 1 if self._argument("is_causal") else 2  # a causal mask saves half
            return matmuls * per_score * product(shape("query")) * shape("key")[-2]
        if self._target not in rules.CONVOLUTION:
            return 0
        if self._argument("transposed"):
            positions = shape("input")
        elif "grad_output" in self._names:
            positions = shape("grad_output")
        else:
            positions = self._b.shape_of(example(self._b.node))
        convolutions = len(self._results.keys() & {0, 1})  # A bias's gradient is only a sum.
        return 2 * convolutions * product(positions) * product(shape("weight")[1:])

    def _operand(self, k: int) -> tuple[Value, Port]:
        if isinstance(x := self._leaves[k], Object):
            return x.value, _OBJECT
        fake = example(self._nodes[k])
        if self._names[k] in ("key", "value") and (wide := self._repeated(fake)) is not fake:
            x, fake = compose.repeat_heads(self._b, x, hint(wide.shape[1])), wide
        port = self._port(fake, rules.operand_labels(self._b.node, self._names[k], fake))
        if self._target in rules.ATTENTION and x in self._b.written_through:
            port = replace(port, has_gaps=True)  # A rank reads its heads of a whole cache in place.
        return x, port

    def _result(self, position: int, x: Any) -> Port:
        # What follows attention's output and log-sum-exp varies, and only its backward reads it.
        is_state = self._is_attention and "backward" not in self._name and position > 1
        if is_state or not is_native(x, self._device):
            return _OBJECT
        if self._target in rules.ATTENTION_BACKWARD and position in _KEY_GRADIENTS:
            x = self._repeated(x)
        return self._port(x, rules.result_labels(self._b.node, position, x))

    def _port(self, x: torch.Tensor, labels: Labels) -> Port:
        type_ = TensorType(DType(x.dtype), self._b.shape_of(x))
        return Port(type_, order_of(x), labels, not is_dense(x))

    def _repeated(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the example of a key, a value or its gradient, with enough heads to shard."""
        if self._target not in rules.ATTENTION | rules.ATTENTION_BACKWARD:
            return x
        query = example(self._nodes[self._names.index("query")])
        if (count := rules.key_repeats(self._b.node, query, x)) <= 1:
            return x
        shape = (x.shape[0], x.shape[1] * count, *x.shape[2:])
        return torch.empty_permuted(shape, order_of(query), dtype=x.dtype, device="meta")

    def _has_whole_object(self, slots: list[int], results: list[Port]) -> bool:
        """Returns whether the call has a tensor that kernels cannot take.

        Such a tensor is never sharded, so the call's other tensors cannot be either.
        """
        objects = [example(self._nodes[k]) for k in slots if isinstance(self._leaves[k], Object)]
        objects += (x for x, port in zip(self._results.values(), results) if port is _OBJECT)
        return not self._is_attention and any(torch.is_tensor(x) and x.ndim for x in objects)

    def _is_random(self) -> bool:
        if self._is_attention:
            return bool(self._argument("dropout_p"))
        return torch.Tag.nondeterministic_seeded in getattr(self._target, "tags", ())

    def _seeds(self) -> tuple[Value, Port]:
        """Returns the operand that seeds a random call on a mesh.

        Attention gets a seed for each head of each sample. Other random calls are never sharded,
        and get one.
        """
        b = self._b
        if b not in _SEEDS:
            _SEEDS[b] = common_seed(b, b.meshes[0])
        seeds = _SEEDS[b]
        if self._target in rules.ATTENTION:
            heads = compose.positions(b, self._argument("query").shape[:2])
            seeds = compose.apply(b, ADD, seeds, heads)
        axes = tuple(range(seeds.ndim))
        return seeds, Port(seeds.type, axes, axes)

    def _function(self, blanks: list[int]) -> _Function:
        """Returns the function that makes the call. It gets the leaves in `blanks` at run time."""
        target, wanted, finish = self._target, [*self._results], self._finish()
        leaves = [_Blank(blanks.index(k)) if k in blanks else x for k, x in enumerate(self._leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self._nesting)
        call = _caller(target, args, kwargs)
        is_nested = isinstance(example(self._b.node), list | tuple)
        is_deep = is_nested and any(isinstance(x, list | tuple) for x in example(self._b.node))

        def function(sizes: Sequence[int], operands: Sequence[Any]) -> list[Any]:
            result = call(*sizes, *operands)
            results = pytree.tree_leaves(result) if is_deep else result if is_nested else [result]
            return [finish(results[k]) for k in wanted] or [None]

        def attention(sizes: Sequence[int], operands: Sequence[Any]) -> list[Any]:
            aligned = [with_aligned_strides(x) if torch.is_tensor(x) else x for x in operands]
            return function(sizes, aligned)

        return attention if self._is_attention else function

    def _finish(self) -> Callable[[Any], Any]:
        """Returns what to apply to a result, which kernels need complete and in its own memory."""
        if self._name == "wait_tensor" or getattr(self._target, "is_view", False):
            return torch.clone
        if self._namespace in _COLLECTIVES:
            wait: Callable[[Any], Any] = torch.ops._c10d_functional.wait_tensor.default
            return wait
        return lambda x: x


_OBJECT = Port(OBJECT, (0,), (None,))


def _argument_names(node: fx.Node) -> list[str]:
    """Returns, for each leaf of the arguments, its name in the operator's schema, if any."""
    schema = _torch.schema_of(node.target)
    names = [x.name for x in schema.arguments] if schema else [""] * len(node.args)
    named = [*zip(names, node.args), *node.kwargs.items()]
    return [name for name, x in named for _ in pytree.tree_leaves(x)]


def _restricted(port: Port, factors: set[int]) -> Port:
    labels = tuple(f if f in factors else None for f in port.labels)
    return port if labels == port.labels else replace(port, labels=labels)


def _under_seeds(function: _Function, stream: int) -> _Function:
    """Wraps the function to take one more operand, which seeds PyTorch's generators for it."""

    def run(sizes: Sequence[int], operands: Sequence[Any]) -> list[Any]:
        with seeded(operands[-1], stream):
            return function(sizes, operands[:-1])

    return run


@dataclass(frozen=True)
class _Blank:
    position: int


def _caller(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Generates a function that calls `target`, with its own arguments in place of the blanks.

    That is far quicker, on each call, than unflattening a pytree.
    """
    scope: dict[str, Any] = {}

    def text(x: Any) -> str:
        if isinstance(x, _Blank):
            return f"given[{x.position}]"
        if not any(isinstance(leaf, _Blank) for leaf in pytree.tree_leaves(x)):
            scope[name := f"constant{len(scope)}"] = x
            return name
        if isinstance(x, dict):
            return f"{{{', '.join(f'{text(key)}: {text(y)}' for key, y in x.items())}}}"
        items = "".join(f"{text(y)}, " for y in x)
        return f"({items})" if isinstance(x, tuple) else f"[{items}]"

    source = f"lambda *given: {text(target)}(*{text(tuple(args))}, **{text(dict(kwargs))})"
    return cast(Callable[..., Any], eval(source, scope))


def _has_effects(node: fx.Node) -> bool:
    return not node.users or node.target is torch.ops.higher_order.with_effects
