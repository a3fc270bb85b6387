"""Kernel IR: the loops, predicates, buffers and barriers that one thread runs.

`lowering/` builds a `KernelIR` from a schedule, and `printer.py` prints it as CUDA C++, which is
its only printed form. A kernel's body is a list of `Statement`s. They compute with typed
`ScalarExpr`s, while indices and predicates stay symbolic integer expressions (`ir/expr.py`).
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from distfuse.codegen.elements import Mask
from distfuse.codegen.schedule import Axis, Binding, Memory
from distfuse.codegen.source import TmaTile
from distfuse.ir.dtypes import DType, Number
from distfuse.ir.expr import Int, Symbol, bounds, terms, total

TILE_COUNTER = "tile_counter"  # see lowering/tile_scheduler.py


@dataclass(frozen=True, slots=True, eq=False)
class Array:
    """A kernel parameter in global memory, a buffer in shared memory, or an array of registers."""

    name: str
    dtype: DType
    memory: Memory
    size: Int  # in elements, or in packs if `pack` is set
    alignment: int = 16
    pack: int | None = None  # elements per `Pack`, for registers that vector loads fill
    realigned: bool = False  # whether a pack holds the aligned vectors around a misaligned one
    aliased: bool = False  # whether another parameter, or another block, writes to this memory


@dataclass(frozen=True, slots=True, eq=False)
class TensorMap:
    """A TMA descriptor of an input. Its fastest axis comes first, and has stride 1."""

    name: str
    array: Array
    offset: Int
    extents: tuple[Int, ...]
    strides: tuple[Int, ...]  # of all axes but the fastest
    tile: TmaTile


@dataclass(frozen=True, slots=True)
class PeerGroup:
    """A kernel parameter with the addresses of a group's arenas (`Peers` in include/peers.h)."""

    name: str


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
    """An index expression used as a scalar value."""

    expr: Int
    dtype: DType | None  # None: the kernel's index type


@dataclass(frozen=True, slots=True)
class Read:
    array: Array
    index: Int
    lane: Int | None = None  # within a pack


@dataclass(frozen=True, slots=True)
class CudaExpr:
    """A CUDA C++ expression, as a `str.format` template and its arguments."""

    template: str
    args: tuple[ScalarExpr, ...]


@dataclass(frozen=True, slots=True)
class Select:
    mask: Mask
    then: ScalarExpr
    otherwise: ScalarExpr


ScalarExpr: TypeAlias = Variable | Literal | Position | Read | CudaExpr | Select


@dataclass(frozen=True, slots=True)
class Declare:
    array: Array
    zeroed: bool = False


@dataclass(frozen=True, slots=True)
class PeerArray:
    """Declares a global array in the symmetric buffer at `offset`, for peer loads or stores.

    It is this rank's own buffer as the last exchange filled it, or this rank's entry in a
    `member`'s buffer for the next. Signals and waits are `Primitive`s of include/peer.cuh.
    """

    array: Array
    group: PeerGroup
    epoch: Variable
    offset: Int
    member: Int | None = None
    is_pulled: bool = False  # If so, it is this rank's own buffer for the next exchange.


@dataclass(frozen=True, slots=True)
class Let:
    variable: Variable
    value: ScalarExpr


@dataclass(frozen=True, slots=True)
class LetIndex:
    """Binds a run-time value to a symbol, so that later index expressions can use it."""

    symbol: Symbol
    value: ScalarExpr


@dataclass(frozen=True, slots=True)
class Hoist:
    """Evaluates the divisions by run-time sizes in these indices, for the rest of its block.

    The compiler would repeat them under each predicate, since a division is not safe to speculate.
    """

    indices: tuple[Int, ...]


@dataclass(frozen=True, slots=True)
class Write:
    array: Array
    index: Int
    value: ScalarExpr
    adds: bool = False  # whether it is an atomic add instead of a store


@dataclass(frozen=True, slots=True)
class VectorAccess:
    """A vectorised access to `lanes` adjacent elements of global or shared memory."""

    array: Array
    index: Int
    lanes: int
    access_bytes: int
    wanted: tuple[Int, Int] | None = None  # the range of lanes in bounds, if not all are
    inside: bool = True  # whether the masked lanes, too, lie within the array


@dataclass(frozen=True, slots=True)
class LoadPack:
    """A vector load into `packs[index]`, which is skipped where `mask` does not hold."""

    packs: Array
    index: Int
    source: VectorAccess
    mask: Mask
    realigns: bool  # whether it loads the aligned vectors around a misaligned one


@dataclass(frozen=True, slots=True)
class StorePack:
    """A vector store. It converts to the target's type, in pairs where that is faster."""

    target: VectorAccess
    elements: Array


@dataclass(frozen=True, slots=True)
class CopyAsync:
    """A `cp.async` from global to shared memory, which writes zeros where `mask` does not hold."""

    target: VectorAccess
    source: VectorAccess
    mask: Mask


@dataclass(frozen=True, slots=True)
class Primitive:
    """A call to a device function of the headers in `include/`."""

    name: str
    args: tuple[Array | TensorMap | PeerGroup | ScalarExpr | Int, ...] = ()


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
class Break:
    """Leaves the innermost loop."""


@dataclass(frozen=True, slots=True)
class Barrier:
    """A barrier of the whole block: `__syncthreads()`."""


Statement: TypeAlias = (
    Declare
    | PeerArray
    | Let
    | LetIndex
    | Hoist
    | Write
    | LoadPack
    | StorePack
    | CopyAsync
    | Primitive
    | For
    | If
    | Break
    | Barrier
)


@dataclass(frozen=True, slots=True)
class KernelIR:
    name: str
    inputs: tuple[Array | Variable, ...]
    outputs: tuple[Array, ...]
    parallel: dict[Binding, Axis]  # the block's and the grid's axes
    shared: dict[Array, int]  # with their offsets in bytes
    shared_bytes: int
    resident: int  # blocks per SM, for `__launch_bounds__`
    index_type: DType
    body: Sequence[Statement]
    keeps_loads_early: bool = False  # by a fence, which loads through `__restrict__` could cross
    uses_pdl: bool = False
    before_wait: Sequence[Statement] = ()  # loads that need not wait for the last kernel
    starts_next: bool = False  # whether it lets the next kernel start at once
    scratch: tuple[tuple[Array, bool], ...] = ()  # workspaces, and whether each starts as zeros
    tensor_maps: tuple[TensorMap, ...] = ()
    headers: tuple[str, ...] = ()  # besides the one that all kernels include
    needs_wgmma: bool = False
    trades_registers: bool = False  # whether its warpgroups use setmaxnreg
    claims_tiles: bool = False  # whether its last parameter is `TILE_COUNTER`
    peer_groups: tuple[PeerGroup, ...] = ()

    def extent(self, binding: Binding) -> Int:
        return self.parallel[binding].extent if binding in self.parallel else 1


def surely(condition: Int, unrolled: Collection[Axis]) -> Int | None:
    """Returns a condition on the unrolled loops alone that implies this one, if it ever holds.

    The compiler evaluates that, and so keeps the predicate only in the iterations at an edge. It
    does not find such bounds itself.
    """
    known = total(
        coefficient * monomial[0].expr
        for monomial, coefficient in terms(condition).items()
        if len(monomial) == 1 and monomial[0] in unrolled
    )
    least = bounds(condition - known)[0]
    if isinstance(known, int) or isinstance(condition - known, int) or math.isinf(least):
        return None
    return known + int(least) if bounds(known)[1] + least >= 0 else None


def lane_limits(
    wanted: tuple[Int, Int], lanes: Int, unrolled: Collection[Axis]
) -> tuple[ScalarExpr, ...]:
    """Returns the range of a vector's wanted lanes, as constants where `surely` proves them all."""
    (start, end), limits = wanted, list[ScalarExpr]()
    for limit, widest, reaches in ((start, 0, -start), (end, lanes, end - lanes)):
        sure, position = surely(reaches, unrolled), Position(limit, None)
        limits.append(
            position if sure is None else Select((sure,), Position(widest, None), position)
        )
    return tuple(limits)


def when(mask: Mask, *body: Statement) -> Sequence[Statement]:
    """Wraps `body` in an `If`, unless the mask is empty."""
    return [If(mask, body)] if mask else body


def unrolled(axes: Sequence[Axis], body: Sequence[Statement]) -> Sequence[Statement]:
    for axis in reversed(axes):
        body = [For(axis, True, body)] if axis.extent != 1 else body
    return body


def accesses(item: Statement | ScalarExpr) -> Iterator[tuple[Array, bool]]:
    """Yields each array that `item` touches, and whether it writes to it."""
    parts: Sequence[Statement | ScalarExpr] = ()
    match item:
        case Read(array) | LoadPack(source=VectorAccess(array)):
            yield array, False
        case StorePack(VectorAccess(array)) | CopyAsync(VectorAccess(array)):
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
        case CudaExpr(args=parts) | For(body=parts):
            pass
    for part in parts:
        yield from accesses(part)
