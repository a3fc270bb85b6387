"""Refuses a load or store that the lowering would make narrower, or slower, than was asked."""

from __future__ import annotations

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.codegen.kernel_ir import Array
from distfuse.codegen.lowering.loops import Loops
from distfuse.codegen.lowering.spans import find_span
from distfuse.codegen.schedule import Memory, Schedule
from distfuse.codegen.segment import Segment
from distfuse.codegen.source import KernelSource
from distfuse.frontend.scheduling.workpiece import Workpiece
from distfuse.ir.errors import ScheduleError
from distfuse.ir.ops.pointwise import Copy


def check_vectors(segment: Segment, schedule: Schedule) -> None:
    """Of the stages that cache an input or store an output."""
    staged = {stage.targets[0].value for stage in schedule.stages}
    for stage in schedule.stages:
        (target,), nest = stage.targets, stage.nest
        source = value = target.value
        while isinstance(source.node.op, Copy) and (source is value or source not in staged):
            (source,) = source.node.args
        storage = segment.outputs.get(value) or segment.inputs.get(source)
        loops = Loops(nest, [loop.axis for loop in nest.loops], 0)
        if not storage or not loops.lane:
            continue
        address = loops.resolve(storage.layout.address(target.index(nest.roots, value.shape)))
        array = Array("", value.dtype, Memory.GLOBAL, 0, storage.alignment)
        found, lanes = find_span(array, address, (), loops.lane), loops.lane.extent
        assert isinstance(lanes, int)
        if not found or found[0].access_bytes < min(lanes * value.dtype.itemsize, MAX_ACCESS_BYTES):
            raise ScheduleError(
                f"a vector of {lanes} cannot be aligned in {value}, which has strides "
                f"{list(storage.layout.strides)} and starts at a multiple of {storage.alignment} "
                "bytes"
            )


def check_asynchronous_copies(workpiece: Workpiece, source: KernelSource) -> None:
    wanted = [x for x in workpiece.tensors.values() if x.is_async]
    if source.text.count("copy_pack<") < len(wanted):
        raise ScheduleError(
            "cp_async needs shared memory, every thread, and aligned vectors of 16 bytes, for "
            f"each of {', '.join(map(str, wanted))}"
        )
