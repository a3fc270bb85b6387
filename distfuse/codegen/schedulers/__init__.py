"""Schedulers choose schedules, by heuristics alone. They emit no code."""

from distfuse.codegen.domain import find_domain
from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.schedule import Schedule
from distfuse.codegen.schedulers import columns, pointwise, rows, scatter
from distfuse.codegen.segment import Segment
from distfuse.ir.ops.indexing import Scatter


def choose_schedule(segment: Segment, gpu: GpuSpec) -> Schedule:
    first = next(iter(segment.outputs))
    if isinstance(first.node.op, Scatter):
        return scatter.build(first)
    domain = find_domain(segment)
    assert domain, "the segmenter makes only segments that have a domain"
    if not domain.reductions:
        return pointwise.build(domain, pointwise.choose(segment, domain, gpu))
    if columns.suits(segment, domain):
        return columns.build(domain, columns.choose(domain))
    return rows.build(segment, domain, rows.choose(segment, domain))
