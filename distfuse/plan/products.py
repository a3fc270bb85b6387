"""Which matrix products become kernels of our own, and which stay calls to cuBLAS."""

from __future__ import annotations

import os
from collections.abc import Iterable
from enum import Enum

from distfuse.codegen.domain import Domain, find_domain
from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.matrices import VECTOR, product_in, suits_tensor_cores
from distfuse.codegen.schedulers import matmul_times
from distfuse.codegen.schedulers.accesses import misalignment, streams
from distfuse.codegen.segment import Segment
from distfuse.ir.errors import DistfuseError
from distfuse.ir.expr import Int
from distfuse.ir.graph import Node
from distfuse.ir.guards import at_most, current
from distfuse.ir.ops.library import Product

# Below these, cuBLAS has kernels of other kinds, and little could be gained.
_MIN_FLOPS, _MIN_EXTENT = 10**9, 256
_LAUNCH, _MEMORY_RATE = 2.0, 3.2e6  # of a kernel that follows another, in microseconds
# Alone, ours only hides its stores, which counts where sums are short. The estimates must be clear.
_MAX_DEPTH, _MARGIN = 1024, 1.035


class Matmuls(Enum):
    AUTO = "auto"
    FUSED = "fused"
    LIBRARY = "library"

    @staticmethod
    def asked_for() -> Matmuls:
        name = os.environ.get("DISTFUSE_MATMUL") or "auto"
        if name not in [x.value for x in Matmuls]:
            raise DistfuseError(f"DISTFUSE_MATMUL is {name!r}. Set it to auto, fused or library.")
        return Matmuls(name)


class Choice:
    """The segmenter's questions about products. Unless one is forced, estimates answer them."""

    def __init__(self, matmuls: Matmuls, gpu: GpuSpec) -> None:
        self._is_forced, self._gpu = matmuls is Matmuls.FUSED, gpu
        self._is_off = matmuls is Matmuls.LIBRARY or not (self._is_forced or gpu.has_wgmma)

    def considers(self, node: Node) -> bool:
        if self._is_off or not isinstance(node.op, Product) or node.args[0].dtype.itemsize != 2:
            return False
        return (self._is_forced or at_most(_MIN_FLOPS, _flops(node))) and suits_tensor_cores(node)

    def may_join(self, alone: Segment) -> bool:
        products = product_in(alone.inputs, alone.nodes[-1])
        if products is None or self._is_forced:
            return products is not None
        return at_most(_MIN_EXTENT, products.rows) and at_most(_MIN_EXTENT, products.columns)

    def wins_alone(self, alone: Segment) -> bool:
        """Only at fixed sizes: the next ones might fill our tiles badly."""
        if self._is_forced:
            return True
        domain = find_domain(alone)
        assert domain and domain.products
        if not isinstance(_flops(alone.nodes[-1]), int) or not _is_coalesced(alone, domain):
            return False
        if current(domain.products.depth) > _MAX_DEPTH:
            return False
        ours = matmul_times.fastest(domain, self._gpu).time
        return _MARGIN * ours < matmul_times.library_time(domain.products, self._gpu)

    def gains(self, merged: Segment, parts: Iterable[Segment]) -> bool:
        if self._is_forced:
            return True
        domain = find_domain(merged)
        assert domain and domain.products
        if not _is_coalesced(merged, domain):
            return False
        if matmul_times.fastest(domain, self._gpu).time >= sum(map(self._time, parts)):
            return False
        # Tiles that suit this size would leave the GPU idle at a much smaller one.
        flops = _flops(domain.products.results[0].node)
        return at_most(current(flops) // 2, flops)

    def _time(self, segment: Segment) -> float:
        domain = find_domain(segment)
        if domain is None or domain.products is None:
            tensors = [*(x for x, storage in segment.inputs.items() if storage), *segment.outputs]
            return _LAUNCH + sum(current(x.type.nbytes) for x in tensors) / _MEMORY_RATE
        ours = matmul_times.fastest(domain, self._gpu).time
        is_alone = tuple(segment.outputs) == domain.products.results
        return (
            min(ours, matmul_times.library_time(domain.products, self._gpu)) if is_alone else ours
        )


def _flops(node: Node) -> Int:
    assert isinstance(node.op, Product)
    return node.op.flops(*(x.shape for x in node.args))


def _is_coalesced(segment: Segment, domain: Domain) -> bool:
    """Whether the large tensors run along a tile's rows in aligned vectors, as estimates assume."""
    column = domain.roots[-1]
    return all(
        x.is_contiguous(column, VECTOR) and misalignment([x], column, VECTOR) == 0
        for x in streams(segment, domain, column)
    )
