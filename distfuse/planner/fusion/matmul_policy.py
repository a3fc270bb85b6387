"""Decides which matmuls become generated kernels, and which stay calls to cuBLAS.

The segmenter asks a `MatmulPolicy` about each matmul, and about each merge that would give it an
epilogue. `DISTFUSE_MATMUL` selects the policies, and a matmul falls to the first that considers it.
By default, large ones go by the estimates of `codegen/schedulers/matmul_times.py`, in microseconds.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

from distfuse.codegen.domain import Domain, find_domain
from distfuse.codegen.matmul_operands import (
    VECTOR,
    is_16_bit_matmul,
    matmul_in,
    suits_tensor_cores,
)
from distfuse.codegen.schedulers import matmul_times, skinny
from distfuse.codegen.schedulers.accesses import misalignment, streams
from distfuse.codegen.segment import Segment
from distfuse.cost_model import launch_time, memory_time
from distfuse.hardware import GpuSpec
from distfuse.ir.environment import mode_from
from distfuse.ir.expr import Int, product
from distfuse.ir.graph import Node
from distfuse.ir.guards import current, roughly_at_most, within_octave
from distfuse.ir.ops.grouped_matmul import GroupedMatmul
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.reduce import TileReduce
from distfuse.ir.ops.scaled_matmul import ScaledMatmul

# Below these sizes cuBLAS has specialised kernels, and little could be gained.
_MIN_FLOPS, _MIN_EXTENT = 10**9, 256
# Without an epilogue, our kernel gains only by hiding its stores, which matters where K is short.
# It must then win by a clear margin.
_MAX_DEPTH, _MARGIN = 1024, 1.035
# In this range of times a tie is enough, since our launch saves the host about 10 microseconds.
# Below it the estimates are too rough.
_SHORT, _TIE = (18, 60), 1.02


class MatmulMode(Enum):
    AUTO = "auto"
    FUSED = "fused"
    LIBRARY = "library"

    @staticmethod
    def from_environment() -> MatmulMode:
        return MatmulMode(mode_from("DISTFUSE_MATMUL", "fused", "library"))

    def policies(self, gpu: GpuSpec) -> Sequence[MatmulPolicy]:
        if self is MatmulMode.FUSED:
            return [MatmulPolicy(gpu)]
        is_tuned = self is MatmulMode.AUTO and gpu.has_wgmma
        return [Skinny(gpu), Grouped(gpu), ByEstimates(gpu)] if is_tuned else []


def policy_for(node: Node, policies: Sequence[MatmulPolicy]) -> MatmulPolicy | None:
    return next((x for x in policies if x.considers(node)), None)


def insists(node: Node, policies: Sequence[MatmulPolicy]) -> bool:
    """Whether to copy the matmul's operands if our kernel cannot read them in place."""
    is_dense_float8 = isinstance(node.op, ScaledMatmul)  # It has the layouts that cuBLAS needs.
    return not is_dense_float8 and any(x.copies_operands and x.considers(node) for x in policies)


class MatmulPolicy:
    """Answers the segmenter's questions. This base class fuses every matmul that it can."""

    copies_operands = True

    def __init__(self, gpu: GpuSpec) -> None:
        self._gpu = gpu

    def considers(self, node: Node) -> bool:
        """Whether the node is a matmul that might become a kernel."""
        return suits_tensor_cores(node) and (
            self._gpu.has_wgmma or node.args[0].dtype.itemsize == 2
        )

    def may_join(self, alone: Segment) -> bool:
        """Whether our kernel can read the matmul's operands in their layouts.

        Tiles and estimates are for the present sizes, so this guards the plan to similar ones.
        """
        matmuls = matmul_in(alone.inputs, node := next(iter(alone.outputs)).node)
        if matmuls and roughly_at_most(_MIN_FLOPS, _flops(node)):
            for extent in matmuls.extents:
                within_octave(extent)
        return matmuls is not None

    def may_reduce(self, *, is_read_anyway: bool) -> bool:
        """Whether to try a reduction of the matmul's result in its epilogue."""
        return True

    def wins_alone(self, alone: Segment) -> bool:
        """Whether to use our kernel even if nothing fuses with the matmul."""
        return True

    def gains(self, merged: Segment, *parts: Segment) -> bool:
        """Whether one kernel for `merged` is better than running its `parts` apart."""
        return True


class Skinny(MatmulPolicy):
    """Takes every matmul of a few rows that the skinny kernel can run, with any epilogue."""

    copies_operands = False

    def considers(self, node: Node) -> bool:
        return skinny.has_skinny_sizes(node) and super().considers(node)

    def may_join(self, alone: Segment) -> bool:
        return skinny.domain_of(alone) is not None

    def may_reduce(self, *, is_read_anyway: bool) -> bool:
        return False

    def gains(self, merged: Segment, *parts: Segment) -> bool:
        return skinny.domain_of(merged) is not None


class ByEstimates(MatmulPolicy):
    """Takes the large matmuls for which it estimates our kernel to be faster."""

    copies_operands = False

    def considers(self, node: Node) -> bool:
        if not (is_16_bit_matmul(node) or isinstance(node.op, ScaledMatmul)):
            return False
        *rows, columns = node.results[0].shape
        is_large = roughly_at_most(_MIN_FLOPS, _flops(node)) and roughly_at_most(
            _MIN_EXTENT, columns
        )
        rows = rows[-1:] if node.args[1].ndim > 2 else rows
        return is_large and roughly_at_most(_MIN_EXTENT, product(rows)) and super().considers(node)

    def may_reduce(self, *, is_read_anyway: bool) -> bool:
        return not is_read_anyway

    def wins_alone(self, alone: Segment) -> bool:
        """Whether our kernel beats cuBLAS with no epilogue to fuse.

        That needs fixed sizes, since another call's might fill our tiles badly.
        """
        domain = find_domain(alone)
        assert domain and domain.matmuls
        if not domain.matmuls.is_fixed or not _is_coalesced(alone, domain):
            return False
        ours = matmul_times.fastest(domain, self._gpu).time
        theirs = matmul_times.library_time(domain.matmuls, self._gpu)
        if _SHORT[0] < theirs < _SHORT[1]:
            return ours < _TIE * theirs
        return current(domain.matmuls.depth) <= _MAX_DEPTH and _MARGIN * ours < theirs

    def gains(self, merged: Segment, *parts: Segment) -> bool:
        domain = find_domain(merged)
        assert domain
        ours = matmul_times.fastest(domain, self._gpu).time
        return _is_coalesced(merged, domain) and ours < sum(map(self._time, parts))

    def _time(self, segment: Segment) -> float:
        domain = find_domain(segment)
        if domain is None or domain.matmuls is None:
            tensors = [*(x for x, storage in segment.inputs.items() if storage), *segment.outputs]
            memory = memory_time(self._gpu, sum(current(x.type.nbytes) for x in tensors))
            # A reduction that moves into an epilogue leaves the launch of its second step behind.
            launches = not any(isinstance(node.op, TileReduce) for node in segment.nodes)
            return (launch_time(self._gpu, queued=True) * launches + memory).microseconds(current)
        ours = matmul_times.fastest(domain, self._gpu).time
        if tuple(segment.outputs) == domain.matmuls.results and not domain.matmuls.groups:
            return min(ours, matmul_times.library_time(domain.matmuls, self._gpu))
        return ours


class Grouped(ByEstimates):
    """Takes every grouped matmul, for most of which PyTorch would read the offsets on the host.

    The estimates only choose its epilogue.
    """

    copies_operands = True

    def considers(self, node: Node) -> bool:
        return isinstance(node.op, GroupedMatmul) and suits_tensor_cores(node)

    def wins_alone(self, alone: Segment) -> bool:
        return True


def _flops(node: Node) -> Int:
    assert isinstance(node.op, Library)
    return node.op.flops(*(x.shape for x in node.args))


def _is_coalesced(segment: Segment, domain: Domain) -> bool:
    """Whether the large tensors run along a tile's rows in aligned vectors, as estimates assume."""
    column = domain.roots[-1]
    return all(
        (x.is_contiguous(column, VECTOR) and misalignment([x], column, VECTOR) == 0)
        or x.is_interleaved(column)
        for x in streams(segment, domain, column)
    )
