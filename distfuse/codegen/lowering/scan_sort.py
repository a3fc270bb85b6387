"""Lowers a scan, a top-k, a histogram or a counting sort to a call of `include/scan_sort.cuh`.

The stage's nest gives the lanes of a group and the items of a lane (schedulers/scan_sort.py).
"""

from __future__ import annotations

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.lowering.context import Context
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.lowering.lowered import LoweredStage
from distfuse.codegen.schedule import Memory
from distfuse.ir.dtypes import DType
from distfuse.ir.ops.scan_sort_kernels import (
    ChunkedScan,
    ChunkHistograms,
    ChunkTotals,
    CountingSort,
    RowTopK,
)

_NOTHING = k.CudaExpr("nullptr", ())


def lower_scan_or_sort(context: Context, loops: Loops) -> LoweredStage:
    (node,) = context.segment.nodes
    x, earlier, *_ = (*(context.inputs[arg] for arg in node.args), _NOTHING)
    results, shape = [context.outputs[value] for value in node.results], node.args[0].shape
    block, warps, lanes, items = (loop.axis for loop in loops.all)
    group = loops.resolve(loops.nest.roots[0].index)
    context.headers.append("scan_sort.cuh")
    match node.op:
        case RowTopK(count, largest):
            name = f"top_k_of_row<{lanes.extent}, {items.extent}, {str(largest).lower()}>"
            call = k.Primitive(name, (x, *results, group, *shape, count))
        case ChunkedScan(combiner, wide, _, chunk):
            only_totals = str(isinstance(node.op, ChunkTotals)).lower()
            body = combiner.function.cuda(wide, wide).format("a", "b")
            function = k.CudaExpr(f"[]({wide} a, {wide} b) -> {wide} {{{{ return {body}; }}}}", ())
            identity = k.Literal(combiner.identity(wide), wide)
            arguments = x, earlier, *results, group, *shape, chunk or shape[1], identity, function
            call = k.Primitive(
                f"scan_chunk<{lanes.extent}, {items.extent}, {only_totals}, {wide}>", arguments
            )
        case ChunkHistograms(bins) | CountingSort(bins):
            counts = context.array("counts", DType.i32, Memory.SHARED, (warps.extent + 1) * bins)
            sorts = isinstance(node.op, CountingSort)
            name = f"{'sort' if sorts else 'count'}_chunk<{warps.extent}, {items.extent}, {bins}>"
            call = k.Primitive(
                name, (x, *[earlier] * sorts, *results, counts, block.index, shape[1])
            )
    return LoweredStage([call])
