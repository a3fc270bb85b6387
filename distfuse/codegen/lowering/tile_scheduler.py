"""Dynamic tile scheduling: how the persistent blocks of a kernel share out its tiles.

A block's first tile is its own number, and it claims each later one from the *tile counter* in
global memory. So a block that starts late, because another kernel holds its SM, delays only one
tile. The last claim of a launch sets the counter back to zero, so that no launch needs a memset.
The backend passes the counter, which no kernel on another stream uses.

Attention calls `claim`, and passes the tile on with its operands. A matmul has a `TileScheduler`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.schedule import Axis, Binding, Memory
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, Symbol
from distfuse.ir.guards import specialise


def claim(context: Context, tiles: Int, blocks: Int) -> k.ScalarExpr:
    """Claims a tile, and returns the number of the claim.

    One thread of a block must evaluate it exactly once for each of the block's tiles.
    """
    if tiles == blocks:
        return k.Position(0, None)
    context.claims_tiles = True
    return k.CudaExpr(f"wrapping_increment({k.TILE_COUNTER}, {{0}})", (k.Position(tiles, None),))


def tile_of(claim: k.ScalarExpr, blocks: Int) -> k.ScalarExpr:
    """Returns the tile that a claim gets, which is past the last one if none was left."""
    return k.CudaExpr("{0} + {1}", (k.Position(blocks, None), claim))


class TileOrder(Protocol):
    """Tiles whose number and places are known only at run time."""

    tiles: Int

    def locate(self, tile: k.ScalarExpr) -> Sequence[k.Statement]:
        """Looks up the tile that comes next, which may be past the last."""

    def bind(self) -> Sequence[k.Statement]:
        """Makes that tile the present one."""


class TileScheduler:
    """Runs the iterations of a loop that is bound to the grid's x on fewer, persistent clusters.

    Each warp role has its own copy of the loop over tiles. The leader, one thread of a cluster's
    first block, claims the next tile while the present one loads, and publishes it in a circular
    buffer in the shared memory of each block. An entry has a "full" mbarrier but no "empty" one:
    the caller promises that the leader is never `depth` tiles ahead of a reader.
    """

    def __init__(
        self,
        context: Context,
        clusters: Int | None,
        depth: int,
        corner: tuple[Int, ...],
        order: TileOrder | None = None,
    ) -> None:
        self._context, self._depth = context, depth
        self._locate = k.Hoist(corner)  # the tile's first batch, row and column
        self._tile, self._rank = (context.parallel[x] for x in (Binding.GRID_X, Binding.CLUSTER))
        self.grid = self._tile  # the launch's x
        self.done: Int = 0  # how many tiles the block has finished
        self._order, self._tiles = order, order.tiles if order else self._tile.extent
        self.is_persistent = clusters is not None and clusters != self._tiles
        assert self.is_persistent or not order
        if clusters is not None and self.is_persistent:
            self.grid = Axis("block", clusters)
            self._loop = Axis(context.name("tiles_done"), self._tile.extent)
            self.done = self._loop.index
            self._full = context.mbarrier_array("claims_full", depth, 1)
            self._claims = context.array("claims", DType.i32, Memory.SHARED, depth)
            self._claim = context.array("claim", DType.i32, Memory.REGISTERS, 1)
            self._next = context.array("next_tile", DType.i32, Memory.REGISTERS, 1)

    def each_tile(
        self, body: Sequence[k.Statement], last: Sequence[k.Statement] = ()
    ) -> Sequence[k.Statement]:
        """Repeats `body`, which must `receive`. `last` follows it for the block's last tile."""
        if not self.is_persistent:
            return [self._locate, *body, *last]
        following, read = Symbol("following", 0), k.Read(self._next, 0)
        leave = k.If((following.expr - self._tiles,), [*last, k.Break()])
        enter = self._order.bind() if self._order else [k.LetIndex(self._tile, read)]
        loop = [*enter, self._locate, *body, k.LetIndex(following, read), leave]
        first = self._set_next(k.Position(self.grid.index, None))
        has_tile = (self._tiles - 1 - self.grid.index,) if self._order else ()
        return k.when(has_tile, k.Declare(self._next), *first, k.For(self._loop, False, loop))

    def _set_next(self, tile: k.ScalarExpr) -> list[k.Statement]:
        located = self._order.locate(k.Read(self._next, 0)) if self._order else []
        return [k.Write(self._next, 0, tile), *located]

    def claim(self) -> Sequence[k.Statement]:
        """Starts to claim the next tile. Nothing waits for the answer before `publish`."""
        if not self.is_persistent:
            return []
        number = claim(self._context, self._tiles, self.grid.extent)
        first = (-self._rank.index,) * (self._rank.extent != 1)
        return [k.Declare(self._claim), *k.when(first, k.Write(self._claim, 0, number))]

    def publish(self) -> Sequence[k.Statement]:
        """Tells every warp of the cluster what the leader has claimed."""
        if not self.is_persistent:
            return []
        entry, number = self.done % self._depth, k.Read(self._claim, 0)
        if self._rank.extent == 1:
            arrive = k.Primitive("mbarrier_arrive", (self._full, entry))
            return [k.Write(self._claims, entry, number), arrive]
        sends = (
            k.Primitive("dsmem_store", (self._claims, entry, number, self._full, entry, rank))
            for rank in range(specialise(self._rank.extent))
        )
        expect = k.Primitive("mbarrier_arrive_expect_tx", (self._full, entry, DType.i32.itemsize))
        return [expect, *k.when((-self._rank.index,), *sends)]

    def receive(self) -> Sequence[k.Statement]:
        """Waits until the next tile is published, and reads it."""
        if not self.is_persistent:
            return []
        entry, parity = self.done % self._depth, self.done // self._depth % 2
        return [
            k.Primitive("mbarrier_wait", (self._full, entry, parity)),
            *self._set_next(tile_of(k.Read(self._claims, entry), self.grid.extent)),
        ]

    def has_next(self) -> k.ScalarExpr:
        """Whether `receive` has found another tile for the block."""
        return k.CudaExpr("{0} < {1}", (k.Read(self._next, 0), k.Position(self._tiles, None)))
