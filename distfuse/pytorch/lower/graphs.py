"""Lowers a functional FX graph of ATen operators to an IR graph, one node at a time.

program.py calls `lower` whenever runtime/jit needs the graph for a new plan. A node goes to its
rule in aten/, or becomes a fallback op (fallback.py) if it has none or the rule declines. For `(x +
1).median(0).values` on bfloat16:

    aten.add.Tensor     by rule: cast x to float32, add the constant 1, cast to bfloat16
    aten.median.dim     no rule: a fallback op, whose one result is the values
    operator.getitem    picks that result, and adds nothing to the IR
"""

from __future__ import annotations

import functools
import operator
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

import distfuse.pytorch.lower.aten
from distfuse._torch import pytree
from distfuse.ir import compose
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Graph, Origin, Value
from distfuse.ir.op import Opaque, View
from distfuse.ir.ops.copies import Snapshot
from distfuse.ir.ops.leaves import Constant, Input
from distfuse.pytorch.fx import strides
from distfuse.pytorch.fx.fx_meta import (
    aten,
    example,
    hint,
    is_dense,
    is_native,
    operator_of,
    order_of,
    tensors_of,
    views_under,
)
from distfuse.pytorch.fx.partition import overwritten
from distfuse.pytorch.fx.sizes import SYMBOLIC
from distfuse.pytorch.lower import fallback
from distfuse.pytorch.lower.fallback import Object
from distfuse.pytorch.lower.lowering import RULES, Lowering
from distfuse.runtime.jit.definition import (
    NumberParameter,
    ObjectParameter,
    Parameter,
    TensorParameter,
    TraceInputs,
)

_FRAME = re.compile(r'File "([^"]*)", line (\d+)')
_PACKAGE = os.path.dirname(distfuse.__file__) + os.sep
_CHECKS = (aten._assert_tensor_metadata, aten._assert_scalar, aten.sym_constrain_range_for_size)


def lower(
    graph: fx.Graph,
    parameters: Mapping[fx.Node, Parameter],
    known: Mapping[fx.Node, Any],
    results: Sequence[fx.Node],
    given: TraceInputs,
    b: Lowering,
    device: torch.device,
) -> Graph:
    """Returns the IR graph of `results`. The `known` nodes are attributes that never change."""
    interpreter = _Interpreter(b, device)
    for position, (node, parameter) in enumerate(parameters.items()):
        interpreter.declare(node, parameter, given.inputs[position], given.numbers.get(position))
        # Dynamo does not guard against an argument that shares memory with one that is written to.
        is_only_read = isinstance(parameter, TensorParameter) and not parameter.updated
        if is_only_read and position in given.overlapping:
            interpreter.values[node] = interpreter.b.add(Snapshot(), interpreter.values[node])
    for node, constant in known.items():
        is_number = isinstance(constant, torch.Tensor)
        interpreter.values[node] = (
            interpreter.b.constant(constant.item(), DType(constant.dtype))
            if is_number
            else constant
        )
    for node in graph.nodes:
        if node.op == "call_function" and node not in parameters:
            interpreter.visit(node)
    changing = {interpreter.values[node] for node in parameters if overwritten.is_marked(node)}
    return interpreter.b.finish([interpreter.output(node, changing) for node in results])


def origin_of(node: fx.Node) -> Origin:
    """Returns the operator's name and the user's line, for error messages and `explain`."""
    if "origin" in node.meta:
        return node.meta["origin"]  # type: ignore[no-any-return]
    other = node.target if node.op == "call_method" else node.name
    name = getattr(node.target, "__name__", str(other)).partition(".")[0]
    return Origin(name, _last_line(node.meta.get("stack_trace") or ""))


@functools.lru_cache(maxsize=1024)
def _last_line(stack_trace: str) -> str:
    """Skips our own frames, through which a parallelised model calls its submodules and hooks."""
    frames = (x for x in reversed(_FRAME.findall(stack_trace)) if not x[0].startswith(_PACKAGE))
    return next((f"{os.path.basename(path)}:{line}" for path, line in frames), "")


def _is_constant(x: Any) -> bool:
    return isinstance(x, Value) and isinstance(x.node.op, Constant)


class _Interpreter:
    """Visits the nodes in order, and keeps the IR value, number or object that each became."""

    def __init__(self, b: Lowering, device: torch.device) -> None:
        self.b, self._device = b, device
        self.values: dict[fx.Node, Any] = {}

    def declare(self, node: fx.Node, parameter: Parameter, op: Input, number: Any) -> None:
        b, fake = self.b, example(node)
        b.origin = parameter.origin
        value = b.input(op)
        if isinstance(parameter, ObjectParameter):
            self.values[node] = Object(value)
        elif isinstance(fake, torch.Tensor):
            self.values[node] = compose.cast(b, value, DType(fake.dtype))
            for pair in zip(fake.shape, value.shape):
                b.sizes.bind(*pair)
        elif isinstance(parameter, NumberParameter) and not parameter.shapes_graph:
            self.values[node] = value
        else:
            self.values[node] = number
            b.sizes.bind(fake, number)

    def visit(self, node: fx.Node) -> None:
        b = self.b
        b.node, b.origin = node, origin_of(node)
        if isinstance(example(node), (*SYMBOLIC, int, float)):
            # Converting a float fixes its value, so one that only leads to others is left out.
            if not isinstance(example(node), torch.SymFloat) or any(map(tensors_of, node.users)):
                self.values[node] = b.sizes(example(node))
        elif node.target is aten.lift_fresh_copy.default and _is_constant(
            self.values[node.all_input_nodes[0]]
        ):
            self.values[node] = self.values[node.all_input_nodes[0]]
        elif node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]  # type: ignore[index]
        elif operator_of(node) not in _CHECKS:  # Tracing has already made these checks.
            result = self._by_rule(node, self.values)
            self.values[node] = self._by_fallback(node) if result is NotImplemented else result

    def output(self, node: fx.Node, changing: Collection[Value]) -> Any:
        """Returns an output's value, copied if it would alias an input that is `changing`.

        That can happen because `x.clone()` and `x * 1` are simplified to `x`.
        """
        value = base = self.values[node]
        if not isinstance(value, Value):
            return value.value if isinstance(value, Object) else value
        while isinstance(base.node.op, View) and len(base.node.args) == 1:
            (base,) = base.node.args
        return self.b.copy_in(value, order_of(example(node))) if base in changing else value

    def _by_rule(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        rule = RULES.get(node.target) or RULES.get(operator_of(node))
        made = tensors_of(node)
        if (
            rule is None
            or not all(is_native(x, self._device) for x in made)
            or any(isinstance(values[x], Object) for x in node.all_input_nodes)
            or "out" in node.kwargs
        ):
            return NotImplemented
        self.b.node = node
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if (result := rule(self.b, *args, **kwargs)) is NotImplemented:
            return result
        typed = [
            None if y is None else compose.cast(self.b, x, DType(y.dtype))
            for x, y in zip(pytree.tree_leaves(result), pytree.tree_leaves(example(node)))
            if made
        ]
        return typed[0] if isinstance(result, Value) else typed

    def _by_fallback(self, node: fx.Node) -> Any:
        operands = {x: self._as_traced(x) for x in node.all_input_nodes}
        self.b.node = node
        args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
        if strides.addresses_storage(node) and isinstance(args[0], Value):
            args, kwargs = self._in_own_storage(node, args), {}
        return fallback.call(self.b, self._device, args, kwargs)

    def _in_own_storage(self, node: fx.Node, args: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the arguments of an `as_strided`, rebased onto a copy of its dense operand."""
        x, offset = example(node.all_input_nodes[0]), strides.offset_of(node)
        offset = self.values[offset] if isinstance(offset, fx.Node) else offset
        start = 0 if offset is None else offset - hint(x.storage_offset())
        copy = self.b.copy_in(args[0], order_of(x))
        return copy, *args[1 : strides.offset_position(node)], start

    def _as_traced(self, node: fx.Node) -> Any:
        """Returns a fallback op's operand with the strides that it had during tracing.

        A library may rely on a view's gaps or broadcast axes, so such a view is replayed on its
        base tensor in memory.
        """
        value = self.values[node]
        if not isinstance(value, Value) or is_dense(example(node)):
            return value
        owner, *views = views_under(node)
        base: Any = self.values[owner]
        if isinstance(self.values[owner], Value) and owner.op != "placeholder":
            if not isinstance(base.node.op, Opaque):
                base = self.b.copy_in(base, order_of(example(owner)))
            for view in views:
                if view.target is operator.getitem:
                    base = base[view.args[1]]
                else:
                    operands = {x: self.values[x] for x in view.all_input_nodes}
                    base = self._by_rule(view, operands | {view.all_input_nodes[0]: base})
                if base is NotImplemented:
                    return value
            return base
        return value
