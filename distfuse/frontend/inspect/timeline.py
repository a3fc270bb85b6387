"""Attributes the GPU events in a torch.profiler trace to the steps of a host program.

`profile.py` records the trace, and turns each step's events into a `KernelProfile`.
"""

from __future__ import annotations

import itertools
import json
import os
import tempfile
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

Event: TypeAlias = dict[str, Any]  # in Chrome's trace format; times are in microseconds


def events_of(profiler: torch.profiler.profile) -> list[Event]:
    """Exports the trace and reads it, since only that form has each launch's details."""
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
        with open(path, encoding="utf-8", errors="replace") as file:
            events: list[Event] = json.load(file)["traceEvents"]
    return events


def work_by_step(events: Sequence[Event], kernels: Sequence[str | None]) -> list[list[Event]]:
    """Returns the GPU events of each step.

    `kernels` has a name for each step that launches a generated kernel, and None for any other
    step. Each of those takes the events of one outermost PyTorch op. If ops are left over before
    the next generated kernel, the last such step takes them too.
    """
    work: list[list[Event]] = [[] for _ in kernels]
    step = 0
    for batch in _batches(events, set(kernels)):
        if batch[0]["name"] in kernels[step:]:
            step = kernels.index(batch[0]["name"], step)
        elif not (step < len(kernels) and kernels[step] is None):
            if step and kernels[step - 1] is None:
                work[step - 1] += batch
            continue
        work[step] += batch
        step += 1
    return work


def _batches(events: Sequence[Event], ours: set[str | None]) -> list[list[Event]]:
    """The GPU's work in the order of launch, grouped by the outermost op that launched it."""

    def of_kind(*kinds: str) -> list[Event]:
        return [event for event in events if event.get("cat") in kinds]

    ops = sorted(of_kind("cpu_op"), key=lambda op: op["ts"])
    launched = {e["args"]["correlation"]: e["ts"] for e in of_kind("cuda_runtime", "cuda_driver")}

    def cause(event: Event) -> int:
        time = None if event["name"] in ours else launched.get(event["args"]["correlation"])
        around = (op for op in ops if time is not None and 0 <= time - op["ts"] <= op["dur"])
        return id(next(around, event))

    work = of_kind("kernel", "gpu_memcpy", "gpu_memset")
    work.sort(key=lambda event: event["args"]["correlation"])
    return [list(batch) for _, batch in itertools.groupby(work, cause)]
