"""Builds one rank's part of a reshard along one mesh axis, for the partitioner.

Collectives take equal shapes, and split or join along their first axis. So the rank's shard is
padded and permuted before the collective, and permuted back and sliced after it. Those are views,
which fuse into the neighbouring kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int
from distfuse.ir.graph import Value
from distfuse.ir.guards import at_most
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.pointwise import Where
from distfuse.ir.ops.views import Permute, Reshape, Slice
from distfuse.ir.placement import Mesh, Partial, Placements, Shard
from distfuse.ir.shapes import Shape, with_entry
from distfuse.mesh.reshard import Transition
from distfuse.mesh.shards import block, digits, local_shape, ragged_axes


@dataclass(frozen=True)
class LocalReshard:
    """One transition on one rank. The collective runs between `pack` and `unpack`."""

    b: Builder
    mesh: Mesh
    coordinates: Sequence[Int]
    shape: Shape  # global
    transition: Transition

    def without_collective(self, x: Value) -> Value:
        """Applies a transition that needs no communication."""
        b, axis, local = self.b, self.transition.axis, self._local
        match self.transition.after[axis]:
            case _ if self._ranks == 1:
                return x
            case Shard() if not self._is_ragged(self.transition.after):
                mine = b.add(Slice(0, self.coordinates[axis], 1), self.pack(x))
                return b.add(Reshape(local), mine)
            case Shard(dim) as shard:
                outer, _ = self._digits(shard, x.shape[dim])
                start, _ = block(x.shape[dim] // outer, self._ranks, self.coordinates[axis])
                return self._resized(x, dim, local[dim], outer, start)
            case Partial(combiner):
                first = compose.apply(b, fn.EQ, b.constant(self.coordinates[axis], DType.i64), 0)
                return compose.apply(b, Where(), first, x, combiner.identity(x.dtype))
        raise AssertionError(self.transition)

    def pack(self, x: Value) -> Value:
        """Pads `x` to the largest shard. To shard it, stacks its parts on a new axis 0."""
        b = self.b
        old = self.transition.before[self.transition.axis]
        new = self.transition.after[self.transition.axis]
        if isinstance(old, Shard) and self._is_ragged(self.transition.before):
            outer, length = self._digits(old, self._local[old.dim])
            x = self._resized(x, old.dim, outer * length, outer)
        if not isinstance(new, Shard):
            return x
        outer, length = self._digits(new, x.shape[new.dim])
        groups = outer if self._is_ragged(self.transition.after) else 1
        padded = self._resized(x, new.dim, outer * self._ranks * length, groups)
        split = b.add(Reshape(with_entry(x.shape, new.dim, outer, self._ranks, length)), padded)
        order = (new.dim + 1, *(d for d in range(split.ndim) if d != new.dim + 1))
        stack = (self._ranks, *with_entry(x.shape, new.dim, outer * length))
        return b.add(Reshape(stack), b.add(Permute(order), split))

    def unpack(self, x: Value) -> Value:
        """The inverse of `pack`. If the value was sharded, `x` has its parts along axis 0."""
        b, old, local = self.b, self.transition.before[self.transition.axis], self._local
        if isinstance(old, Shard):
            dim, part = old.dim, x.shape[1:]
            outer, length = self._digits(old, local[dim])
            split = b.add(Reshape((self._ranks, *with_entry(part, dim, outer, length))), x)
            order = (*range(1, dim + 2), 0, *range(dim + 2, split.ndim))
            whole = with_entry(part, dim, outer * self._ranks * length)
            x = b.add(Reshape(whole), b.add(Permute(order), split))
            if self._is_ragged(self.transition.before):
                x = self._resized(x, dim, local[dim], outer)
        new = self.transition.after[self.transition.axis]
        if isinstance(new, Shard) and self._is_ragged(self.transition.after):
            x = self._resized(x, new.dim, local[new.dim], self._digits(new, x.shape[new.dim])[0])
        for dim, extent in enumerate(local):
            x = self._resized(x, dim, extent)
        return x

    @property
    def _ranks(self) -> int:
        return self.mesh.shape[self.transition.axis]

    @property
    def _local(self) -> Shape:
        return local_shape(self.mesh, self.shape, self.transition.after, self.coordinates)

    def _digits(self, shard: Shard, extent: Int) -> tuple[Int, Int]:
        """The digits of the old or the new shard, in a tensor that the other shards as well."""
        before, axis = self.transition.before, self.transition.axis
        both = (*before, self.transition.after[axis])
        which = axis if shard == before[axis] else len(before)
        return digits(self.mesh.with_axis(self._ranks), self.shape, both, which, extent)

    def _is_ragged(self, placements: Placements) -> bool:
        p = placements[axis := self.transition.axis]
        return isinstance(p, Shard) and axis in ragged_axes(
            self.mesh, self.shape, placements, p.dim
        )

    def _resized(self, x: Value, dim: int, extent: Int, outer: Int = 1, start: Int = 0) -> Value:
        """Slices or pads an axis to `extent`, alike in each of its `outer` parts.

        The padding is never read.
        """
        b = self.b
        if outer != 1:
            parts = b.add(Reshape(with_entry(x.shape, dim, outer, x.shape[dim] // outer)), x)
            resized = self._resized(parts, dim + 1, extent // outer, start=start)
            return b.add(Reshape(with_entry(x.shape, dim, extent)), resized)
        if start != 0 or at_most(extent, x.shape[dim]):
            return b.add(Slice(dim, start, extent), x)
        return compose.pad(b, x, dim, 0, extent - x.shape[dim], b.constant(0, x.dtype))
