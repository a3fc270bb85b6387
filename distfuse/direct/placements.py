"""Turns what scheduling has said beyond one kernel into the definition that `execute` runs.

A snapshot goes in, and an entry comes out. Loops, bindings and caches within a kernel do not count
here, since the automatic schedulers choose those.
"""

from __future__ import annotations

from dataclasses import replace

from distfuse.direct.recording import Snapshot
from distfuse.direct.scheduling import Scheduling
from distfuse.frontend.record.cache import entry_of
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.trace.records import Record, Ref
from distfuse.ir.errors import ScheduleError
from distfuse.ir.shapes import inverse


def is_placed(scheduling: Scheduling) -> bool:
    """Whether any tensor has a mesh or a stream."""
    return any(x.mesh or x.parallel for x in scheduling.placements.values())


def placed_entry(snapshot: Snapshot) -> FusionEntry:
    if not snapshot.steps:
        return snapshot.entry
    scheduling = Scheduling(snapshot.entry.records, snapshot.steps)
    if is_placed(scheduling):
        raise ScheduleError("Meshes and streams are not supported by distfuse.direct.")
    return entry_of([_laid_out(record, scheduling) for record in snapshot.entry.records])


def _laid_out(record: Record, scheduling: Scheduling) -> Record:
    """Gives an output the strides of its allocation domain."""
    if record.name != "add_output" or "stride_order" not in record.arguments:
        return record
    output = record.arguments["output"]
    assert isinstance(output, Ref)
    own = scheduling.views[output]
    if (axes := scheduling.placements[own].allocation) is None:
        return record
    order = replace(own, loops=[*axes]).order_of_loops()
    return replace(record, arguments={"output": output, "stride_order": inverse(order[::-1])})
