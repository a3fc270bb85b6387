"""Finds a segment's matmuls, and describes their operands as strided matrices for TMA.

Matmul and linear nodes go in, with the layouts of the stored inputs. A `Matmuls` comes out, or None
if our kernel cannot read the operands in place. The planner asks in order to decide which operands
to copy first; the matmul scheduler and its lowering use the description.

A GEMM's M, N and K are called `rows`, `columns` and `depth`, and its A and B `left` and `right`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.schedule import Pairing
from distfuse.codegen.segment import Segment, Storage, Strided, strided_in
from distfuse.hardware import GpuSpec
from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Node, Value, upstream
from distfuse.ir.guards import at_most, divides, equal, less, specialise
from distfuse.ir.ops.grouped_matmul import GatheringMatmul, GroupedMatmul
from distfuse.ir.ops.library import Gemm, Linear
from distfuse.ir.ops.peer import Pull, Send, scatters
from distfuse.ir.ops.reduce import TileDeviations, TileReduce
from distfuse.ir.ops.scaled_matmul import ScaledMatmul
from distfuse.ir.shapes import Dims, Shape

VECTOR = 8  # elements in 16 bytes, to which the rows of an operand must be aligned
# A tile's K, and the width of a swizzled panel in shared memory (128 bytes), in 16-bit elements.
# It cannot be tuned, since include/matmul.cuh assumes it.
PANEL = 64
_MAX_EXTENT = 2**31 - 2**10  # TMA coordinates have 32 bits
_MAX_GROUPS = 1024  # Each block keeps a table of them.


@dataclass(frozen=True, slots=True)
class Matrix:
    """An operand, as a strided view of the input `base`."""

    base: Value
    offset: Int
    transposed: bool  # whether M or N is the contiguous axis, rather than K
    pitch: Int  # the leading dimension: the stride of the other axis
    batch_stride: Int  # 0 if all batches share it
    # If the rows that are `pitch` apart are read through indices: those, and the number of rows.
    gather: tuple[Strided, Int] | None = None


@dataclass(frozen=True, slots=True)
class Groups:
    """The groups of a grouped matmul. If they cut M, each has a batch of the right operand.

    If they cut K, they are the result's batches.
    """

    cuts: str
    offsets: Strided
    count: int
    padding: int  # They are likely to cover only one in this many positions.


@dataclass(frozen=True, slots=True)
class Matmuls:
    """One batched GEMM, or two that share their left operand (a dual GEMM, as in SwiGLU)."""

    results: tuple[Value, ...]
    batches: Int
    rows: Int
    columns: Int
    depth: Int  # K
    left: Matrix
    rights: tuple[Matrix, ...]
    biases: tuple[Strided | None, ...]
    scales: tuple[tuple[Strided, Strided], ...] = ()  # of float8: A's and each B's
    # Whether each K tile's sum is added to the accumulators outside the tensor cores, whose float8
    # sums have fewer bits than float32.
    promotes: bool = False
    # If the kernel pulls the left operand's rows from several ranks, or sends the result's to them.
    pulled_from: int = 0
    sent_to: int = 0
    # For each `TileReduce` of the epilogue: 0 for rows, 1 for columns.
    reduced: tuple[int, ...] = ()
    groups: Groups | None = None
    # If the epilogue takes the one result's columns in pairs. `columns` then counts the pairs.
    pairing: Pairing | None = None

    def paired(self, pairing: Pairing | None) -> Matmuls:
        return replace(self, columns=self.columns // 2, pairing=pairing) if pairing else self

    @property
    def suits_tma(self) -> bool:
        """Whether TMA can load the operands that are not gathered."""
        if not self.groups or self.groups.cuts == "m":
            return True
        are_transposed = self.left.transposed and self.rights[0].transposed
        return self.trims or (are_transposed and at_most(2 * self.k_tile, self.depth))

    @property
    def trims(self) -> bool:
        """Whether the groups cut a contiguous K, so that TMA's tiles must be trimmed to them."""
        is_k_contiguous = not (self.left.transposed or self.rights[0].transposed)
        return self.groups is not None and self.groups.cuts == "k" and is_k_contiguous

    def needs_cp_async(self, gpu: GpuSpec) -> bool:
        is_gathered = bool(self.left.gather or self.rights[0].gather)
        return is_gathered or not (gpu.has_wgmma and self.suits_tma)

    @property
    def k_tile(self) -> int:
        return PANEL * 2 // self.left.base.dtype.itemsize

    @property
    def extents(self) -> Shape:
        return self.batches, self.rows, self.columns, self.depth

    @property
    def is_fixed(self) -> bool:
        return all(isinstance(extent, int) for extent in self.extents)


def is_16_bit_matmul(node: Node) -> bool:
    return isinstance(node.op, Gemm) and node.args[0].dtype in (DType.f16, DType.bf16)


def is_matmul(node: Node) -> bool:
    return isinstance(node.op, Gemm | GroupedMatmul)


def suits_tensor_cores(node: Node) -> bool:
    is_narrow = is_16_bit_matmul(node) or isinstance(node.op, ScaledMatmul)
    if isinstance(node.op, GroupedMatmul):
        itemsize = 1 if _scales(node) else 2
        is_narrow = (
            node.args[0].dtype.itemsize == itemsize
            and node.op.to in (DType.f16, DType.bf16, DType.f32)
            and at_most(node.args[2].shape[0], _MAX_GROUPS)
        )
    return is_narrow and all(less(0, product(x.shape)) for x in node.args)


def find_matmuls(segment: Segment) -> Matmuls | None:
    """Returns the segment's matmuls, if one mainloop can compute them straight from its inputs."""
    pulled = segment.pulled
    stored = segment.inputs | {pulled: segment.outputs[pulled]} if pulled else segment.inputs
    match [matmul_in(stored, node) for node in segment.nodes if is_matmul(node)]:
        case [Matmuls() as found]:
            pass
        case [Matmuls() as a, Matmuls() as b] if _is_pair(a, b):
            results, rights = a.results + b.results, a.rights + b.rights
            biases, scales = a.biases + b.biases, a.scales + b.scales
            found = replace(a, results=results, rights=rights, biases=biases, scales=scales)
        case _:
            return None
    for op in (value.node.op for value in segment.outputs):
        if isinstance(op, Send) and scatters(op.collective):
            found = replace(found, sent_to=op.collective.ranks)
    steps = {(n.op, n.args) for n in segment.nodes if isinstance(n.op, TileReduce)}
    steps |= {(op.needs, args) for op, args in steps if isinstance(op, TileDeviations)}
    found = replace(found, reduced=tuple(sorted(op.dims[0] for op, _ in steps)))
    if found.groups and (pulled or found.sent_to):
        return None
    if not pulled:
        return found
    if not _only_rows_are_pulled(found, segment):
        return None
    return replace(found, pulled_from=specialise(pulled.shape[0]))


def _only_rows_are_pulled(matmuls: Matmuls, segment: Segment) -> bool:
    """Whether nothing reads the pulled tensor but the loads of A, which take it row by row."""
    left, pulled = matmuls.left, segment.pulled
    gemms = [value.node for value in matmuls.results]
    others = [x for x in segment.outputs if x is not pulled] + [
        x for n in gemms for x in n.args[1:]
    ]
    elsewhere = upstream(others, {*segment.inputs, *matmuls.results}.__contains__)
    return (
        left.base is pulled
        and (left.offset, left.transposed, matmuls.batches) == (0, False, 1)
        and left.pitch == matmuls.depth
        and not any(isinstance(node.op, Pull) for node in elsewhere)
    )


def _is_pair(a: Matmuls, b: Matmuls) -> bool:
    """Whether one MMA can compute both, with their right operands concatenated along N."""
    lie_alike = a.rights[0].transposed == b.rights[0].transposed
    types = {(x.results[0].dtype, x.rights[0].base.dtype, x.promotes) for x in (a, b)}
    round_alike = len(types) == 1
    is_left_shared = (a.left, a.groups) == (b.left, b.groups) and not a.rights[0].gather
    lie_alike &= not b.rights[0].gather
    return is_left_shared and a.extents == b.extents and lie_alike and round_alike


def matmul_in(stored: Mapping[Value, Storage | None], node: Node) -> Matmuls | None:
    """Describes one matmul node, or returns None if its inputs cannot be read in place."""
    if not suits_tensor_cores(node):
        return None
    left, right = (as_matrices(stored, node, operand) for operand in range(2))
    vectors: list[Strided] = []
    for value in node.args[2:]:
        if not (strided := strided_in(stored, value)) or not strided.layout.is_dense(value.shape):
            return None
        vectors.append(strided)
    batches, rows, depth = _extents(node, 0)
    extents = batches, rows, _extents(node, 1)[1], depth
    if not left or not right or not all(at_most(n, _MAX_EXTENT) for n in extents):
        return None
    if isinstance(node.op, GroupedMatmul):
        return _grouped(node, left, right, vectors)
    scales: tuple[tuple[Strided, Strided], ...] = ()
    if isinstance(node.op, ScaledMatmul):
        scales, vectors = ((vectors[0], vectors[1]),), vectors[2:]
    bias = vectors[0] if vectors else None
    if bias and bias.base.dtype.itemsize != 2:
        return None
    promotes = isinstance(node.op, ScaledMatmul) and not node.op.fast_accum
    return Matmuls(node.results, *extents, left, (right,), (bias,), scales, promotes)


def _scales(grouped: Node) -> Sequence[Value]:
    return grouped.args[3 : len(grouped.args) - isinstance(grouped.op, GatheringMatmul)]


def _grouped(node: Node, left: Matrix, right: Matrix, vectors: Sequence[Strided]) -> Matmuls | None:
    op, (*batches, rows, columns) = node.op, node.results[0].shape
    assert isinstance(op, GroupedMatmul)
    groups = Groups(op.cuts, vectors[0], specialise(node.args[2].shape[0]), op.padding)
    matrices, depth = [left, right], node.args[0].shape[1]
    if isinstance(op, GatheringMatmul):
        height = node.args[op.operand].shape[op.gathered_axis(op.operand) or 0]
        matrices[op.operand] = replace(matrices[op.operand], gather=(vectors[-1], height))
        depth = depth if op.cuts == "m" else node.args[-1].shape[0]
    # Tiles are numbered in 32 bits too, and the narrowest has 16 columns.
    if not all(
        at_most(n, _MAX_EXTENT) for n in (rows, depth, (rows // 64 + _MAX_GROUPS) * columns // 16)
    ):
        return None
    scales = ((vectors[1], vectors[2]),) if _scales(node) else ()
    extents = product(batches), rows, columns, depth
    promotes = bool(scales) and not op.fast_accum
    return Matmuls(
        node.results,
        *extents,
        matrices[0],
        (matrices[1],),
        (None,),
        scales,
        promotes,
        groups=groups,
    )


def readable_order(node: Node, operand: int) -> Dims:
    """Returns an order of the operand's axes in memory in which our kernel can read it."""
    batch, kept, summed = _axes(node, operand)
    if not isinstance(node.op, GroupedMatmul):
        return tuple(range(node.args[operand].ndim))
    is_transposed = node.op.cuts == "k" and node.args[operand].dtype.itemsize == 2
    return (*batch, *summed, *kept) if is_transposed else (*batch, *kept, *summed)


def as_matrices(stored: Mapping[Value, Storage | None], node: Node, operand: int) -> Matrix | None:
    """Describes an operand, or returns None if TMA cannot read it in its present layout."""
    value, strided = node.args[operand], strided_in(stored, node.args[operand])
    storage = stored[strided.base] if strided else None
    if not strided or not storage or storage.alignment < MAX_ACCESS_BYTES:
        return None
    strides = [_folded(value.shape, strided.layout.strides, dims) for dims in _axes(node, operand)]
    (batch, kept, summed), (_, length, depth) = strides, _extents(node, operand)
    if batch is None or kept is None or summed is None:
        return None
    vector = MAX_ACCESS_BYTES // value.dtype.itemsize
    for transposed, (fastest, width), (pitch, height) in (
        (False, (summed, depth), (kept, length)),
        (True, (kept, length), (summed, depth)),
    )[: value.dtype.itemsize]:  # The tensor cores cannot transpose float8.
        if not _may_lie(node, operand, transposed):
            continue
        pitch = vector if height == 1 else pitch
        is_aligned = all(divides(vector, n) for n in (strided.layout.offset, pitch, batch))
        if (width == 1 or fastest == 1) and is_aligned and less(0, pitch):
            return Matrix(strided.base, strided.layout.offset, transposed, pitch, batch)
    return None


def _may_lie(node: Node, operand: int, transposed: bool) -> bool:
    """A group of M, like a gathered row, may start anywhere, so its axis cannot be contiguous."""
    if not isinstance(op := node.op, GroupedMatmul):
        return True
    if op.cuts == "m":
        return operand == 1 or not transposed
    return transposed or op.gathered_axis(operand) is None


def _axes(node: Node, operand: int) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """Returns the operand's axes that make up the batch, M or N, and K."""
    *leading, column = range(node.args[operand].ndim)
    if operand == 0 and node.args[1].ndim == 2:
        return [], leading, [column]
    *batch, row = leading
    if operand == 0:
        return batch, [row], [column]
    return (batch, [row], [column]) if isinstance(node.op, Linear) else (batch, [column], [row])


def _extents(node: Node, operand: int) -> Shape:
    shape = node.args[operand].shape
    return tuple(product(shape[d] for d in dims) for dims in _axes(node, operand))


def _folded(shape: Shape, strides: Sequence[Int], dims: Sequence[int]) -> Int | None:
    """Returns the stride of these axes merged into one, or None if they cannot be merged."""
    dims = [d for d in dims if shape[d] != 1]
    if all(equal(strides[outer], shape[d] * strides[d]) for outer, d in pairwise(dims)):
        return strides[dims[-1]] if dims else 0
    return None
