"""Prints the CUDA source and the schedules of host programs, for `last_cuda_code` and its kin."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from distfuse.codegen.generate import GeneratedKernel
from distfuse.codegen.schedule import Axis, GroupedTiles, Merge, Shift, Split, Transform
from distfuse.codegen.source import INCLUDE_DIR
from distfuse.planner import host_ir as h
from distfuse.planner.inspect import report

_INCLUDE = re.compile(r"^#include <(\w+\.cuh)>\n", re.MULTILINE)


def cuda_code(programs: Sequence[h.Program], *, with_headers: bool) -> str:
    texts = dict.fromkeys(kernel.source.text for kernel in _kernels(programs))
    text = "\n".join(texts) or "// This call launches no generated kernel.\n"
    return _with_headers(text, set()) if with_headers else text


def schedules(programs: Sequence[h.Program], *, with_transforms: bool) -> str:
    """Prints each program's steps, and then the stages of each of its kernels."""
    sections = []
    for program in programs:
        sections.append(report.show(program, bookkeeping=False))
        sections += ("\n  ".join(_lines(k, with_transforms)) for k in _kernels([program]))
    return "\n\n".join(sections) + "\n"


def _lines(kernel: GeneratedKernel, with_transforms: bool) -> Iterator[str]:
    source, schedule = kernel.source, kernel.schedule
    yield (
        f"{source.name}: {schedule.scheduler} scheduler, grid {list(kernel.grid)}, "
        f"block {list(source.block)}, {source.shared_bytes} bytes of shared memory"
    )
    yield from str(schedule).splitlines()
    if with_transforms:
        steps = (step for stage in schedule.stages for step in stage.nest.steps)
        yield from dict.fromkeys(map(_transform, steps))


def _transform(step: Transform) -> str:
    match step:
        case Split(whole, outer, inner):
            return f"split {_sized(whole)} into {_sized(outer)} and {_sized(inner)}"
        case Merge(whole, outer, inner, band):
            bands = f", in bands of {band}" * (band > 1)
            return f"merge {_sized(outer)} and {_sized(inner)} into {_sized(whole)}{bands}"
        case Shift(whole, shifted, amount):
            return f"shift {_sized(whole)} by {amount} into {_sized(shifted)}"
        case GroupedTiles(whole, rows, within, across):
            tiles = f"at most {_sized(whole)} and {_sized(within)}"
            return f"cut {_sized(rows)} and {_sized(across)} by the groups into {tiles}"


def _sized(axis: Axis) -> str:
    return f"{axis}({axis.extent})"


def _kernels(programs: Iterable[h.Program]) -> list[GeneratedKernel]:
    return [s.kernel for program in programs for s in program.written() if isinstance(s, h.Launch)]


def _with_headers(text: str, seen: set[str]) -> str:
    """Replaces each `#include` of one of our headers by its text, the first time only."""

    def expand(include: re.Match[str]) -> str:
        if include[1] in seen:
            return ""
        seen.add(include[1])
        header = (INCLUDE_DIR / include[1]).read_text(encoding="utf-8")
        return _with_headers(header.replace("#pragma once\n", ""), seen)

    return _INCLUDE.sub(expand, text)
