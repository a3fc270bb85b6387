"""Decides which of a call's sizes are symbolic, and generates the guards of its plan.

`measure` reduces a checked call to `CallMetadata`: a static key, which must be equal for two calls
to share a plan, and integers (sizes, strides, and the like), which may differ. Each integer has a
`Slot`. A `Signature` turns the metadata into the inputs of a trace, with symbols in the slots that
have been seen to change. After planning, its `matcher` is the plan's guard.

For example, after a contiguous float32 [8, 64] tensor, a [12, 64] one is traced as [s0, 64]. Unless
planning adds conditions, the guard then accepts any contiguous [n, 64] with n >= 2.

A definition with `dynamic_sizes`, such as a model on batches of many lengths, takes seconds to
plan. Those sizes are symbols from the first call on, and its guards have slack (`ir/guards.py`).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir.dtypes import Category, Number
from distfuse.ir.expr import Expr, Int, Symbol, as_atom, substitute, symbols
from distfuse.ir.guards import Guards, Size, current, differ, divides, specialise
from distfuse.ir.ops.fallback import OBJECT
from distfuse.ir.ops.leaves import Input
from distfuse.ir.placement import Mesh
from distfuse.ir.shapes import Layout, Shape
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.partition_types import MeshCoordinates
from distfuse.mesh.shards import local_shape
from distfuse.runtime.jit.arguments import CheckedCall, Slot, TensorArgument
from distfuse.runtime.jit.definition import (
    Definition,
    NumberParameter,
    ObjectParameter,
    Parameter,
    TensorParameter,
    TraceInputs,
)
from distfuse.runtime.tensor.distributed_tensor import even_shape

Coordinates: TypeAlias = tuple[tuple[int, ...] | None, ...]  # in each mesh, or None outside it
Matcher: TypeAlias = Callable[..., tuple[int, ...] | None]

_MAX_VECTOR = 8  # elements
_SLACK = 4


@dataclass(frozen=True, slots=True)
class CallMetadata:
    static_key: Hashable  # the device, alignments, overlap, and non-integers that shape the graph
    integers: dict[Slot, int]
    coordinates: Coordinates

    def moved_to(self, own: tuple[int, ...]) -> CallMetadata:
        """The same call on another rank of the only mesh, which is quicker than measuring it."""
        moved = {("coordinate", 0, axis): c for axis, c in enumerate(own)}
        return CallMetadata(self.static_key, self.integers | moved, (own,))


def measure(definition: Definition, call: CheckedCall, coordinates: Coordinates) -> CallMetadata:
    """Returns the call's metadata on the rank at `coordinates`.

    The ranks of a single mesh share their plans, so their coordinates are among the integers. With
    several meshes each rank has peers of its own, so its coordinates are in the static key.
    """
    own = len(coordinates) == 1 and coordinates[0]  # in the only mesh
    static_key: list[Hashable] = [call.device, call.overlapping, None if own else coordinates]
    static_key.append(call.peer_memory)
    integers = {("coordinate", 0, axis): c for axis, c in enumerate(own or ())}
    for position, (parameter, argument) in enumerate(zip(definition.parameters, call.arguments)):
        if isinstance(argument, TensorArgument):
            static_key.append(argument.alignment)
            integers.update(argument.integers)
        elif _is_size(parameter):
            integers["number", position, 0] = int(argument)
        elif isinstance(parameter, NumberParameter) and parameter.shapes_graph:
            static_key.append(repr(argument))
        else:
            static_key.append(None)
    return CallMetadata(tuple(static_key), integers, coordinates)


def _dense_like(argument: TensorArgument, shape: Shape) -> Layout:
    """Returns a shard's layout, with the order and the broadcast axes of a global meta tensor."""
    if argument.has_contiguous_strides:
        return Layout.dense(shape)
    strides = argument.strides
    order = sorted(range(len(shape)), key=lambda d: -strides[d])
    dense = Layout.dense(tuple(n if s else 1 for n, s in zip(shape, strides)), tuple(order))
    return Layout(tuple(x if s else 0 for x, s in zip(dense.strides, strides)))


class Signature:
    """A call's inputs for tracing, with symbols in the slots that `vary`.

    All ranks must choose the same collectives, though their strides and earlier calls differ. So a
    `sharded` signature has a symbol for every free size, in a form that the global shapes alone
    decide. It lists as `fixed` those that have not varied, which become constants once the
    collectives are chosen.
    """

    def __init__(
        self,
        definition: Definition,
        call: CheckedCall,
        metadata: CallMetadata,
        vary: Collection[Slot],
        *,
        sharded: bool,
    ) -> None:
        self.guards = Guards(_SLACK if definition.dynamic_sizes else 1)
        self._integers, self._vary, self._sharded = metadata.integers, vary, sharded
        self._exprs: dict[Slot, Int] = {}
        self._sources: dict[Size, tuple[Slot, int]] = {}  # each is a slot's value over a divisor
        self._shared: dict[int, Int] = {}  # by value: equal sizes share a symbol (duck sizing)

        self._coordinates_in: dict[Mesh, Sequence[Int]] = {
            mesh: at
            if definition.meshes[1:]
            else [*map(self._coordinate, itertools.count(), mesh.shape)]
            for mesh, at in zip(definition.meshes, metadata.coordinates)
            if at
        }
        self.coordinates = (
            MeshCoordinates(definition.meshes, self._coordinates_in) if definition.meshes else None
        )
        pairs = list(enumerate(zip(definition.parameters, call.arguments)))
        tensors = {
            k: (p, x)
            for k, (p, x) in pairs
            if isinstance(x, TensorArgument) and isinstance(p, TensorParameter)
        }
        # By value, the divisors that a size would best have, and those for even shards alone.
        self._multiples: dict[int, set[int]] = {}
        self._shard_counts: dict[int, set[int]] = {}
        for position, (parameter, argument) in tensors.items():
            self._note_multiples(position, parameter, argument)
        self._add_dynamic_sizes(definition.dynamic_sizes)
        self._dynamic = {s for x in self._exprs.values() for s in symbols(x)}
        inputs = [
            self._tensor(k, *tensors[k]) if k in tensors else plain_input(k, p)
            for k, (p, _) in pairs
        ]
        numbers: dict[int, Number | Expr] = {
            k: self._integer(("number", k, 0)) if _is_size(p) else x
            for k, (p, x) in pairs
            if isinstance(p, NumberParameter) and p.shapes_graph
        }
        self.trace_inputs = TraceInputs(inputs, numbers, call.overlapping)
        self.fixed = self._fix_sizes() if sharded else {}

    def matcher(self) -> Matcher:
        """Generates the function that checks a call's integers against the guards.

        That returns the values of `guards.sizes`, or None if a guard fails. Call this after
        planning, which adds guards.
        """
        names = {slot: f"m{k}" for k, slot in enumerate(self._integers)}
        lines = [f"def match({', '.join(names.values())}):"]
        lines += (f"    {size} = {names[slot]} // {n}" for size, (slot, n) in self._sources.items())
        # The tests keep their order, so that none divides by what an earlier one shows to be zero.
        tests = [f"{size} >= {size.bounds[0]}" for size in self._sources]
        tests += (f"{names[slot]} == {expr}" for slot, expr in self._exprs.items())
        tests += map(str, self.guards.conditions)
        lines += (f"    if not {test}: return None" for test in tests)
        lines.append(f"    return ({''.join(f'{size}, ' for size in self.guards.sizes)})")
        scope: dict[str, Any] = {}
        exec(compile("\n".join(lines), "<guards>", "exec"), scope)
        return cast(Matcher, scope["match"])

    @property
    def guards_coordinates(self) -> bool:
        """Whether any guard depends on the rank. Like `matcher`, it is for after planning."""
        guarded = (*self._exprs.values(), *(x.expr for x in self.guards.conditions))
        ours = {size for size, ((kind, _, _), _) in self._sources.items() if kind == "coordinate"}
        return any(not ours.isdisjoint(symbols(x)) for x in guarded)

    def _coordinate(self, axis: int, ranks: int) -> Int:
        slot = ("coordinate", 0, axis)
        return 0 if ranks == 1 else self._symbol(slot, 1, 0, ranks - 1)

    def _note_multiples(
        self, position: int, parameter: TensorParameter, argument: TensorArgument
    ) -> None:
        """Notes the divisors that the tensor's sizes would best have.

        A multiple of the number of ranks gives even shards, and a multiple of the vector width
        gives rows that can be vectorised.
        """
        ones = (1,) * len(argument.shape)
        counts = even_shape(ones, parameter.sharding) if parameter.sharding else ones
        for axis, (size, count) in enumerate(zip(argument.shape, counts)):
            is_row = (
                axis == len(ones) - 1
                if self._sharded
                else self._integers["stride", position, axis] == 1
            )
            if not isinstance(parameter.shape[axis], int):
                vector = _vector(parameter) if is_row else 1
                self._multiples.setdefault(size, set()).update((count, count * vector))
                self._shard_counts.setdefault(size, set()).add(count)

    def _add_dynamic_sizes(self, declared: Mapping[tuple[int, int], Int]) -> None:
        """Makes a symbol for each of the definition's, and derives the other sizes from them."""
        slots = {
            slot: x
            for place, x in declared.items()
            for slot in (("size", *place), ("number", *place))
            if abs(self._integers.get(slot, 0)) > 1
        }
        ours: dict[Symbol, Int] = {}
        for slot, x in slots.items():
            if isinstance(symbol := as_atom(x), Symbol):
                value = self._integers[slot]
                # A length that looks padded is planned as such. Any other plan serves those too.
                is_padded = value % _MAX_VECTOR == 0 and not self._sharded
                divisors = self._multiples if is_padded else self._shard_counts
                ours.setdefault(symbol, self._shared_symbol(slot, divisors.get(value, ())))
        for slot, x in slots.items():
            if symbols(x) <= ours.keys() and current(substitute(x, ours)) == self._integers[slot]:
                self._exprs[slot] = substitute(x, ours)

    def _fix_sizes(self) -> dict[Symbol, Int]:
        for first, second in itertools.combinations(self._shared.values(), 2):
            # A call in which they are equal would be traced with one symbol, so it must not match.
            differ(first, second)
        varying = {self._exprs[slot] for slot in self._vary if slot in self._exprs}
        steady = (
            expr
            for expr in self._shared.values()
            if not (expr in varying or self._is_dynamic(expr))
        )
        return {size: specialise(size.expr) for expr in steady for size in symbols(expr)}

    def _tensor(self, position: int, parameter: TensorParameter, argument: TensorArgument) -> Input:
        axes, sharding = range(len(argument.shape)), parameter.sharding
        local = shape = tuple(
            self._integer(("size", position, axis), free=not isinstance(parameter.shape[axis], int))
            for axis in axes
        )
        if sharding and (coordinates := self._coordinates_in.get(sharding.mesh)):
            local = local_shape(sharding.mesh, shape, sharding.placements, coordinates)
        layout = (
            _dense_like(argument, local)
            if argument.device.type == "meta"
            else self._layout(position, local, _vector(parameter))
        )
        return Input(
            position, TensorType(parameter.dtype, shape), layout, argument.alignment, sharding
        )

    def _layout(self, position: int, shape: Shape, vector: int) -> Layout:
        """Returns the strides. A dense one follows from the sizes, and needs no symbol."""
        slots = [("stride", position, axis) for axis in range(len(shape))]
        dense: Int = 1  # the next stride, if there is no gap
        for slot in sorted(slots, key=self._integers.__getitem__):
            stride = self._integers[slot]
            if stride and stride == current(dense):
                self._exprs[slot] = dense
            elif stride < 2 or not (slot in self._vary or self._is_dynamic(dense)):
                self._exprs[slot] = stride
            else:
                is_ragged = self.guards.slack > 1 and stride % vector
                self._exprs[slot] = self._multiple(slot, () if is_ragged else {vector})
            dense = self._exprs[slot] * shape[slot[2]] if stride else dense
        return Layout(tuple(self._exprs[slot] for slot in slots))

    def _is_dynamic(self, x: Int) -> bool:
        return not self._dynamic.isdisjoint(symbols(x))

    def _integer(self, slot: Slot, *, free: bool = True) -> Int:
        """A slot's constant or symbol. -1, 0 and 1 stay constants, as they change the graph."""
        if slot in self._exprs:
            return self._exprs[slot]
        self._exprs[slot] = value = self._integers[slot]
        if free and (self._sharded or slot in self._vary) and abs(value) > 1:
            self._exprs[slot] = self._shared_symbol(slot, self._multiples.get(value, ()))
        return self._exprs[slot]

    def _shared_symbol(self, slot: Slot, wanted: Collection[int]) -> Int:
        if (value := self._integers[slot]) not in self._shared:
            self._shared[value] = self._multiple(slot, wanted)
        return self._shared[value]

    def _multiple(self, slot: Slot, wanted: Collection[int]) -> Int:
        """Returns a new symbol times those of the `wanted` divisors that this call's value has."""
        divisor = math.lcm(*(n for n in wanted if self._integers[slot] % n == 0))
        sign = -1 if self._integers[slot] < 0 else 1
        expr = self._symbol(slot, sign * divisor, 2 if divisor == 1 else 1, None)
        for n in sorted(wanted):
            divides(n, expr)  # so that a call which could run faster gets a plan of its own
        return expr

    def _symbol(self, slot: Slot, divisor: int, low: int, high: int | None) -> Int:
        size = self.guards.size(self._integers[slot] // divisor, low, high)
        self._sources[size] = (slot, divisor)
        return size.expr * divisor


def plain_input(position: int, parameter: Parameter) -> Input:
    """Returns the graph's input for a number or an object."""
    if isinstance(parameter, ObjectParameter):
        return Input(position, OBJECT, Layout((1,)))
    return Input(position, TensorType(parameter.dtype.widest, ()))


def _is_size(parameter: Parameter) -> bool:
    integer = parameter.dtype.category is Category.INTEGER
    return isinstance(parameter, NumberParameter) and parameter.shapes_graph and integer


def _vector(parameter: TensorParameter) -> int:
    return min(MAX_ACCESS_BYTES // parameter.dtype.itemsize, _MAX_VECTOR)
