"""Kernel IR: the loops, predicates, buffers and barriers that one thread runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from distfuse.codegen.elements import Mask
from distfuse.codegen.schedule import Axis, Binding, Memory
from distfuse.codegen.source import TmaTile
from distfuse.ir.dtypes import DType, Number
from distfuse.ir.expr import Int, Symbol


@dataclass(frozen=True, slots=True, eq=False)
class Array:
    name: str
    dtype: DType
    memory: Memory
    size: Int  # in elements, or in packs
    alignment: int = 16
    pack: int | None = None  # registers that keep this many elements as they were loaded
    skewed: bool = False  # whether the packs are the aligned vectors around misaligned ones
    aliased: bool = False  # whether another parameter, or another block, writes to this memory


@dataclass(frozen=True, slots=True, eq=False)
class TensorMap:
    """An input as the copy engine sees it. Axes go from the fastest up, whose stride is 1."""

    name: str
    array: Array
    offset: Int
    extents: tuple[Int, ...]
    strides: tuple[Int, ...]  # of the other axes
    box: TmaTile


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    dtype: DType


@dataclass(frozen=True, slots=True)
class Literal:
    value: Number
    dtype: DType


@dataclass(frozen=True, slots=True)
class Position:
    """An integer expression as a value."""

    expr: Int
    dtype: DType | None  # None: the kernel's index type


@dataclass(frozen=True, slots=True)
class Read:
    array: Array
    index: Int
    lane: Int | None = None  # within a pack


@dataclass(frozen=True, slots=True)
class Call:
    template: str
    args: tuple[Scalar, ...]


@dataclass(frozen=True, slots=True)
class Select:
    mask: Mask
    then: Scalar
    otherwise: Scalar


Scalar: TypeAlias = Variable | Literal | Position | Read | Call | Select


@dataclass(frozen=True, slots=True)
class Declare:
    array: Array
    zeroed: bool = False


@dataclass(frozen=True, slots=True)
class Let:
    variable: Variable
    value: Scalar


@dataclass(frozen=True, slots=True)
class LetIndex:
    symbol: Symbol
    value: Scalar


@dataclass(frozen=True, slots=True)
class Write:
    array: Array
    index: Int
    value: Scalar
    adds: bool = False  # atomically


@dataclass(frozen=True, slots=True)
class Span:
    """`lanes` adjacent elements of global or shared memory."""

    array: Array
    index: Int
    lanes: int
    access_bytes: int
    wanted: tuple[Int, Int] | None = None  # the range of lanes that exist, if not all do
    inside: bool = True  # whether the other lanes, too, lie within the array


@dataclass(frozen=True, slots=True)
class LoadPack:
    packs: Array
    index: Int
    source: Span
    mask: Mask


@dataclass(frozen=True, slots=True)
class StorePack:
    """Converts the elements if their type is not the target's, in pairs where that is faster."""

    target: Span
    elements: Array


@dataclass(frozen=True, slots=True)
class CopyAsync:
    """Zeros where `mask` does not hold."""

    target: Span
    source: Span
    mask: Mask


@dataclass(frozen=True, slots=True)
class Primitive:
    """A call to a function of the headers."""

    name: str
    args: tuple[Array | TensorMap | Scalar | Int, ...] = ()


@dataclass(frozen=True, slots=True)
class For:
    axis: Axis
    unrolled: bool
    body: Sequence[Statement]


@dataclass(frozen=True, slots=True)
class If:
    mask: Mask
    body: Sequence[Statement]
    otherwise: Sequence[Statement] = ()


@dataclass(frozen=True, slots=True)
class Barrier:
    """Of the whole block."""


Statement: TypeAlias = (
    Declare
    | Let
    | LetIndex
    | Write
    | LoadPack
    | StorePack
    | CopyAsync
    | Primitive
    | For
    | If
    | Barrier
)


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    inputs: tuple[Array | Variable, ...]
    outputs: tuple[Array, ...]
    parallel: dict[Binding, Axis]  # the block's and the grid's axes
    shared: dict[Array, int]  # with their offsets in bytes
    shared_bytes: int
    resident: int  # blocks per multiprocessor
    index_type: DType
    body: Sequence[Statement]
    uses_pdl: bool = False
    scratch: tuple[tuple[Array, bool], ...] = ()  # global memory, and whether it starts as zeros
    maps: tuple[TensorMap, ...] = ()
    headers: tuple[str, ...] = ()  # besides the one that all kernels include
    needs_wgmma: bool = False

    def extent(self, binding: Binding) -> Int:
        return self.parallel[binding].extent if binding in self.parallel else 1


def when(mask: Mask, *body: Statement) -> Sequence[Statement]:
    return [If(mask, body)] if mask else body


def unrolled(axes: Sequence[Axis], body: Sequence[Statement]) -> Sequence[Statement]:
    for axis in reversed(axes):
        body = [For(axis, True, body)] if axis.extent != 1 else body
    return body


def accesses(item: Statement | Scalar) -> Iterator[tuple[Array, bool]]:
    """Each array that `item` touches, and whether it writes to it."""
    parts: Sequence[Statement | Scalar] = ()
    match item:
        case Read(array) | LoadPack(source=Span(array)):
            yield array, False
        case StorePack(Span(array)) | CopyAsync(Span(array)):
            yield array, True
        case Primitive(args=args):
            yield from ((arg, True) for arg in args if isinstance(arg, Array))
        case Write(array, _, value):
            yield array, True
            parts = (value,)
        case Let(_, value) | LetIndex(_, value):
            parts = (value,)
        case Select(_, then, otherwise):
            parts = (then, otherwise)
        case If(_, body, otherwise):
            parts = (*body, *otherwise)
        case Call(args=parts) | For(body=parts):
            pass
    for part in parts:
        yield from accesses(part)
