"""Schedulers choose schedules, by heuristics alone. They emit no code."""

from distfuse.codegen.domain import find_domain
from distfuse.codegen.gpu import GpuSpec
from distfuse.codegen.schedule import Schedule
from distfuse.codegen.schedulers import columns, pointwise, rows
from distfuse.codegen.segment import Segment


def choose_schedule(segment: Segment, gpu: GpuSpec) -> Schedule:
    domain = find_domain(segment)
    assert domain, "the segmenter makes only segments that have a domain"
    if not domain.reductions:
        return pointwise.build(domain, pointwise.choose(segment, domain, gpu))
    if columns.suits(segment, domain):
        return columns.build(domain, columns.choose(domain))
    return rows.build(segment, domain, rows.choose(segment, domain))
