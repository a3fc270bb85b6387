"""Segments without reductions: one flat index, in the order of the first output's memory."""

from __future__ import annotations

from dataclasses import dataclass

from distfuse.codegen.domain import Domain
from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.schedule import Binding, Memory, Nest, Schedule, Stage
from distfuse.codegen.schedulers.common import vector_width
from distfuse.codegen.segment import Segment
from distfuse.ir.guards import less

_THREADS = 128
_BLOCKS_PER_MULTIPROCESSOR = 16  # that many fill it


@dataclass(frozen=True, slots=True)
class PointwiseParams:
    vector: int  # elements per access
    unroll: int  # accesses that a thread has in flight to each tensor
    threads: int


def choose(segment: Segment, domain: Domain, gpu: GpuSpec) -> PointwiseParams:
    (root,) = domain.roots
    vector = vector_width(segment, domain, root)
    one_wave = gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR * _THREADS * vector
    return PointwiseParams(vector, 2 if less(one_wave, root.extent) else 1, _THREADS)


def build(domain: Domain, params: PointwiseParams) -> Schedule:
    nest = (
        Nest.over(*domain.roots)
        .split(0, params.unroll * params.threads * params.vector)
        .split(1, params.vector)
        .split(1, params.threads)
        .bind(Binding.GRID_X, Binding.UNROLL, Binding.BLOCK_X, Binding.VECTOR)
    )
    targets = tuple(work.target for work in domain.outputs)
    return Schedule("pointwise", (Stage(targets, nest, Memory.GLOBAL),))
