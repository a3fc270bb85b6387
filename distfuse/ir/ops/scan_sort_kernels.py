"""The generated kernels that the ops of scan_sort.py become, in a rank's graph.

`planner/passes/scans_and_sorts.py` makes them. Each is one launch on contiguous tensors. No kernel
waits for the whole grid, so a long axis is cut into chunks: one kernel gives each chunk's total,
and a second starts each chunk from the totals before it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, ceildiv
from distfuse.ir.op import Combiner, Evaluate, Factors, Opaque
from distfuse.ir.ops.scan_sort import Cumulative, Histogram, InvertPermutation, TopK
from distfuse.ir.shapes import Shape
from distfuse.ir.tensor_type import TensorType

KEYS_PER_CHUNK = 2048


@dataclass(frozen=True)
class ScanOrSortKernel(Opaque):
    name: ClassVar[str]  # of the kernel

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.local(shapes)


@dataclass(frozen=True)
class RowTopK(ScanOrSortKernel):
    """`TopK` of a matrix's rows. Of equal elements, it takes those that PyTorch does on the device.

    On a GPU those are the earliest. The kernel sorts its results whether or not it is asked to.
    """

    name = "top_k"
    k: Int
    largest: bool
    sorted: bool

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        return tuple(TensorType(dtype, (x.shape[0], self.k)) for dtype in (x.dtype, DType.i64))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return TopK(1, self.k, self.largest, self.sorted).reference(evaluate, *args)


@dataclass(frozen=True)
class ChunkedScan(ScanOrSortKernel):
    """Scans axis 1 of [outer, length, inner], in the type `wide`, and rounds the results to `to`.

    With a `chunk` length, a second operand has the running total at the end of each chunk.
    """

    name = "scan"
    combiner: Combiner
    wide: DType
    to: DType
    chunk: int | None = None

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.to, operands[0].shape),)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        return self.to.cast(
            Cumulative(1, self.combiner).reference(evaluate, self.wide.cast(args[0]))
        )


@dataclass(frozen=True)
class ChunkTotals(ChunkedScan):
    """Gives only the total of each chunk."""

    name = "scan_totals"

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        outer, length, inner = operands[0].shape
        return (TensorType(self.to, (outer, ceildiv(length, self.chunk or length), inner)),)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        chunks = self.wide.cast(args[0]).split(self.chunk or args[0].shape[1], 1)
        return self.to.cast(torch.stack([self.combiner.torch_form(x, 1) for x in chunks], 1))


@dataclass(frozen=True)
class ChunkHistograms(ScanOrSortKernel):
    """Gives the `Histogram` of each chunk of each row, as int32 [rows, chunks, bins]."""

    name = "histogram"
    bins: int

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        rows, length = operands[0].shape
        return (TensorType(DType.i32, (rows, ceildiv(length, KEYS_PER_CHUNK), self.bins)),)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        keys = F.pad(args[0].long(), (0, -args[0].shape[1] % KEYS_PER_CHUNK), value=-1)
        chunks = keys.unflatten(1, (-1, KEYS_PER_CHUNK))
        return Histogram(self.bins).reference(evaluate, chunks).int()


@dataclass(frozen=True)
class CountingSort(ScanOrSortKernel):
    """Sorts rows of keys in [0, bins) stably. Rows of several chunks come with their histograms.

    It returns the order, the inverse of that, and the int32 position at which each bin ends.
    """

    name = "counting_sort"
    bins: int

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        order = TensorType(DType.i64, operands[0].shape)
        return order, order, TensorType(DType.i32, (order.shape[0], self.bins))

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        order = args[0].argsort(dim=1, stable=True)
        ends = Histogram(self.bins).reference(evaluate, args[0]).cumsum(1, dtype=torch.int32)
        return order, InvertPermutation(1).reference(evaluate, order), ends
