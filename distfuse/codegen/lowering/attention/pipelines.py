"""Attention's pipelines in shared memory, each of which carries tiles of a few operands by TMA.

`stage.py` makes three: one for the tile, and one for each of the two operands that have blocks.
Those two are read at different times, so separate pipelines free their stages sooner.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.gpu import SWIZZLE_BYTES, WARP, WARPGROUP
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.pipeline_barriers import PipelineBarriers
from distfuse.codegen.matmul_operands import PANEL, VECTOR
from distfuse.codegen.schedule import Memory
from distfuse.codegen.source import TmaTile
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.guards import specialise
from distfuse.ir.ops.attention.flash import FlashConfig

WARPGROUP_ROWS = 64
_TMA_ALIGNMENT = 128


class SmemTile:
    """Holds `rows` rows of each of `heads` heads of a tensor [batch, heads, length, width].

    A row of statistics, which have no width, is one number.
    """

    def __init__(
        self, context: Context, value: Value, rows: int, heads: int, num_stages: int
    ) -> None:
        array, storage = context.inputs[value], context.segment.inputs[value]
        assert storage and isinstance(array, k.Array)
        is_matrix = value.ndim == 4
        self.width = specialise(value.shape[3]) if is_matrix else 1
        self.panels, self._num_stages = -(-self.width // PANEL), num_stages
        tile = TmaTile(value.dtype.itemsize, (*[PANEL] * is_matrix, rows, heads, 1), is_matrix)
        self.size = self.panels * math.prod(tile.extents)
        alignment = SWIZZLE_BYTES if is_matrix else _TMA_ALIGNMENT
        size = num_stages * self.size
        self.array = context.array("smem", value.dtype, Memory.SHARED, size, alignment)
        # An axis of extent 1 may have any stride, but TMA checks it all the same.
        strides = [VECTOR if n == 1 else x for n, x in zip(value.shape, storage.layout.strides)]
        layout = storage.layout.offset, value.shape[::-1], tuple(strides[-2::-1])
        self.map = k.TensorMap(context.name("tensor_map"), array, *layout, tile)
        context.tensor_maps.append(self.map)

    def offset(self, iteration: Int) -> Int:
        return iteration % self._num_stages * self.size


class Pipeline(PipelineBarriers):
    """One thread fills it, and one lane of each consumer warp empties it."""

    def __init__(
        self,
        context: Context,
        config: FlashConfig,
        values: Sequence[Value],
        num_stages: int,
        rows: int,
        heads: int = 1,
    ) -> None:
        warps = config.rows // WARPGROUP_ROWS * WARPGROUP // WARP
        super().__init__(context, num_stages, fills=1, releases=warps)
        self.tiles = [SmemTile(context, x, rows, heads, num_stages) for x in values]

    def fill(self, iteration: Int, row: Int, head: Int, batch: Int) -> list[k.Statement]:
        """Loads the tiles that start at `row` into a stage that the producer has acquired."""
        nbytes = sum(x.size * x.array.dtype.itemsize for x in self.tiles)
        statements = [self.producer_expect(iteration, nbytes)]
        mbarrier = self.full, iteration % self.num_stages
        for tile in self.tiles:
            for panel in range(tile.panels):
                place = tile.array, tile.offset(iteration) + panel * tile.size // tile.panels
                corner = *[panel * PANEL] * tile.map.tile.swizzled, row, head, batch
                statements.append(
                    k.Primitive("tma_load<1>", (*place, tile.map, *mbarrier, *corner))
                )
        return statements
