"""The work of an attention kernel: its tiles, their order, and the blocks that each one visits.

A block is *empty* if the mask is false throughout, *full* if it is true throughout, and otherwise
*partial*. A tile takes one step for each block that is not empty. If the mask is a band, those are
a range, which follows from the tile's position. Otherwise they come from the op's block list.

Tiles are numbered by sections of heads whose blocks fit in L2 together. Within a section, the tiles
with the most work under a causal mask come first, so that the short ones fill the gaps at the end.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Mask
from distfuse.codegen.lowering.context import Context
from distfuse.ir.expr import Int, Symbol, ceildiv, maximum, minimum, provably_le
from distfuse.ir.graph import Value
from distfuse.ir.guards import specialise
from distfuse.ir.ops.attention.flash import Flash
from distfuse.ir.shapes import Index


class Tiles:
    """Its indices refer to the current tile, once `fields` are bound to what `locate` gives."""

    def __init__(self, context: Context) -> None:
        (node,) = context.segment.nodes
        assert isinstance(node.op, Flash)
        self._context, self.op, self.results = context, node.op, node.results
        self.config, self.operands = node.op.config, node.op.unpack(node.args)
        q, keys, _ = self.operands.inputs
        self.scores_shape = (*q.shape[:3], keys.shape[2])
        self.group = specialise(q.shape[1]) // specialise(keys.shape[1])
        self.is_transposed, band = node.op.part.is_transposed, node.op.band
        self.rows, self.columns = self.scores_shape[2:][:: -1 if self.is_transposed else 1]
        # The band's limits on column - row.
        flipped = (None if x is None else -x for x in (band.high, band.low))
        self.low, self.high = flipped if self.is_transposed else (band.low, band.high)
        # A tile of keys takes its steps for each query head of the group.
        self.members = self.group if self.is_transposed else 1
        self.span = self.config.rows // self.config.heads  # a tile's rows in each of its heads
        # A unit is the heads of one tile: a key head, or some of the query heads that share one.
        self._per_group = 1 if self.is_transposed else -(-self.group // self.config.heads)
        self._units = specialise(keys.shape[1]) * self._per_group
        self._per_unit = ceildiv(self.rows, self.span)
        self.count = q.shape[0] * self._units * self._per_unit * self.config.splits

        self.fields: dict[Symbol, int] = {}  # each with its place among the published ones
        self.batch = self._field("batch", q.shape[0])
        self._unit = self._field("unit", self._units)
        self._tile = self._field("tile", self._per_unit)
        self.split = self._field("split", self.config.splits)
        self._first, self.steps = self._field("first"), self._field("steps")
        self._partial = self._field("partial", None if self.operands.block_list else 1)
        self.corner = self._tile * self.span
        self.key_head = self._unit // self._per_group
        self.member = self._unit % self._per_group * self.config.heads  # within its group
        self.query_head = self.key_head * self.group + self.member
        if self.config.heads == 1 and not self.is_transposed:
            self.query_head = self._unit

    def _field(self, name: str, extent: Int | None = None) -> Int:
        if extent == 1:
            return 0
        symbol = Symbol(name, 0, None if extent is None else extent - 1)
        self.fields[symbol] = len(self.fields)
        return symbol.expr

    def locate(self, number: Int) -> list[k.Statement]:
        """Binds the fields to those of the tile with this number."""
        statements: list[k.Statement] = []
        fields: dict[Int, Symbol] = {x.expr: x for x in self.fields}

        def bind(field: Int, value: Int | k.Read) -> None:
            scalar = value if isinstance(value, k.Read) else k.Position(value, None)
            statements.extend([k.LetIndex(fields[field], scalar)] if field != 0 else [])

        def let(value: Int | k.Read, low: int = 0) -> Int:
            if isinstance(value, int):
                return value
            symbol = Symbol(self._context.name("index"), low)
            fields[symbol.expr] = symbol
            bind(symbol.expr, value)
            return symbol.expr

        splits, units = self.config.splits, self.scores_shape[0] * self._units
        bind(self.split, number % splits)
        together = let(self._units_together(), low=1)
        earlier = let(number // (splits * together * self._per_unit) * together)
        here = let(minimum(together, units - earlier), low=1)
        within = let(number // splits - earlier * self._per_unit)
        rank, unit = within // here, let(earlier + within % here)
        bind(self.batch, unit // self._units)
        bind(self._unit, unit % self._units)
        bind(self._tile, rank if self.is_transposed else self._per_unit - 1 - rank)

        first: Int = 0
        if listed := self.operands.block_list:
            bind(self._partial, self._from_list(listed[1], 0))
            end = let(self._from_list(listed[1], 1))
        else:
            last = self.columns - 1
            if self.low is not None:
                first = let(maximum(self.corner + self.low, 0) // self.config.columns)
            if self.high is not None:
                last = minimum(last, self.corner + self.span - 1 + self.high)
            end = last // self.config.columns + 1
        if splits > 1:
            share = let(ceildiv(maximum(end - first, 0), splits))
            first += self.split * share
            end = minimum(end, first + share)
        bind(self._first, first)
        bind(self.steps, maximum(end - first, 0))
        return statements

    def _units_together(self) -> Int:
        """Returns the size of a section. All are about equally large."""
        q, keys, values = self.operands.inputs
        row_bytes = specialise(q.shape[3] + values.shape[3]) * q.dtype.itemsize * self.members
        most = maximum(self.config.l2_bytes // row_bytes // self.columns, 1)
        groups = keys.shape[0] * keys.shape[1]
        return ceildiv(groups, ceildiv(groups, most)) * self._per_group

    def _from_list(self, table: Value, entry: Int) -> k.Read:
        batches, heads = table.shape[:2]
        head = self.key_head if heads == self.operands.inputs[1].shape[1] else self.query_head
        index = 0 if batches == 1 else self.batch, 0 if heads == 1 else head, self._tile, entry
        return k.Read(*self.element(table, index))

    def element(self, value: Value, index: Index) -> tuple[k.Array, Int]:
        """Returns the array of an operand or a result, and the address of one of its elements."""
        context = self._context
        array = context.outputs.get(value) or context.inputs[value]
        storage = context.segment.outputs.get(value) or context.segment.inputs[value]
        assert storage and isinstance(array, k.Array)
        return array, storage.layout.address(index)

    def block_at(self, step: Int) -> tuple[k.Statement, Int]:
        """Returns the statement that finds the block of a step, and the block's number."""
        block, listed = Symbol(self._context.name("block")), self.operands.block_list
        at = self._first + step
        value = self._from_list(listed[0], at) if listed else k.Position(at, None)
        return k.LetIndex(block, value), block.expr

    def is_full(self, step: Int, block: Int) -> Mask:
        """A block that reaches past the last column is never full."""
        if self.operands.block_list:
            return (self._first + step - self._partial,)
        width = self.config.columns
        limits = [] if self.columns % width == 0 else [self.columns - (block + 1) * width]
        if self.low is not None:
            limits.append(block * width - (self.corner + self.span - 1) - self.low)
        if self.high is not None:
            limits.append(self.corner + self.high - ((block + 1) * width - 1))
        return tuple(limits)


def needed(conditions: Sequence[Int]) -> Mask:
    return tuple(x for x in conditions if not provably_le(0, x))
