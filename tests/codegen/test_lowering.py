"""Schedules built by hand, which no scheduler would make, through the one lowering."""

import dataclasses
import inspect

import pytest
import torch

from distfuse.codegen import lowering
from distfuse.codegen.generate import generate
from distfuse.codegen.schedule import Axis, Binding, Memory, Nest, Schedule, Stage, Target
from distfuse.hardware import H100
from distfuse.ir.errors import KernelError, ScheduleError
from distfuse.ir.ops.reduce import Reduce
from distfuse.runtime.backends import cuda, emulator, nvrtc
from tests.support import define, launches

TILE = 16
ROWS, COLUMNS = 40, 23  # whole tiles fit along neither
B = Binding


def transpose_segment():
    """out = exp(x).T, stored row-major."""
    x = torch.randn(ROWS, COLUMNS)

    def function(ops, x):
        return ops.reshape(ops.permute(ops.exp(x), [1, 0]), [-1]) + 0.0

    (launch,) = launches(define(function, [x]), [x])
    return x, launch.segment


def tiled(*bindings):
    nest = Nest.over(Axis("r", ROWS), Axis("c", COLUMNS)).split(1, TILE).split(0, TILE)
    return nest.reorder(0, 2, 1, 3).bind(B.GRID_Y, B.GRID_X, *bindings)


def through_a_tile(segment, memory=Memory.SHARED):
    """Threads run along x's rows as they fill the tile, and along its columns as they read it."""
    (x,), (out,) = segment.inputs, segment.outputs
    exp = next(node for node in segment.nodes if node.args == (x,)).results[0]
    fill = Stage((Target(exp, (0, 1)),), tiled(B.BLOCK_Y, B.BLOCK_X), memory)
    nest = Nest.over(Axis("c", COLUMNS), Axis("r", ROWS)).split(1, TILE).split(0, TILE)
    nest = nest.reorder(2, 0, 1, 3).bind(B.GRID_Y, B.GRID_X, B.BLOCK_Y, B.BLOCK_X)
    return Schedule("transpose", (fill, Stage((Target(out, (0,)),), nest, Memory.GLOBAL)))


def run(kernel, x, source=None, **options):
    source, out = source or kernel.source, x.new_full([x.numel()], torch.nan)
    launch = cuda.load(source, x.device) if x.is_cuda else emulator.load(source, **options)
    launch(*kernel.grid, x, out)
    return out.cpu()


@pytest.mark.parametrize(
    "where", ["forward", "reverse", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_shared_stage_is_read_by_other_threads_than_wrote_it(where):
    x, segment = transpose_segment()
    kernel = generate(segment, H100, through_a_tile(segment))
    assert kernel.source.text.count("block_barrier();") == 1
    assert kernel.source.shared_bytes == TILE * TILE * 4
    assert nvrtc.compile_cubin(kernel.source, "sm_80").spill_bytes == 0
    result = (
        run(kernel, x.cuda()) if where == "cuda" else run(kernel, x, reverse=where == "reverse")
    )
    torch.testing.assert_close(result, x.double().exp().T.flatten().float())


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("right", "planted", "complaint"),
    [
        ("block_barrier();", "", "race|a barrier is missing"),
        (f"< {ROWS}", f"<= {ROWS}", "out-of-bounds"),
    ],
)
def test_the_emulator_exposes_a_planted_fault(right, planted, complaint, reverse):
    x, segment = transpose_segment()
    kernel = generate(segment, H100, through_a_tile(segment))
    assert right in kernel.source.text
    faulty = dataclasses.replace(kernel.source, text=kernel.source.text.replace(right, planted))
    with pytest.raises(KernelError, match=complaint):
        run(kernel, x, faulty, reverse=reverse)


def test_another_threads_registers_cannot_be_read():
    _, segment = transpose_segment()
    with pytest.raises(ScheduleError, match="kept in registers"):
        generate(segment, H100, through_a_tile(segment, Memory.REGISTERS))


def test_a_tile_refilled_in_a_loop_waits_for_its_readers():
    x, segment = transpose_segment()
    stages = []
    for stage, depth in zip(through_a_tile(segment).stages, (2, 0)):
        nest = stage.nest.bind(B.GRID_X, B.SERIAL, B.BLOCK_Y, B.BLOCK_X)
        stages.append(dataclasses.replace(stage, nest=nest, depth=depth))
    kernel = generate(segment, H100, Schedule("transpose", tuple(stages)))
    assert kernel.source.text.count("block_barrier();") == 2
    torch.testing.assert_close(run(kernel, x), x.double().exp().T.flatten().float())


def test_a_block_that_no_gpu_runs_is_refused():
    _, segment = transpose_segment()
    nest = Nest.over(Axis("i", ROWS * COLUMNS)).split(0, 64).split(0, 32)
    nest = nest.bind(B.GRID_X, B.BLOCK_Y, B.BLOCK_X)
    stage = Stage((Target(*segment.outputs, (0,)),), nest, Memory.GLOBAL)
    with pytest.raises(ScheduleError, match="2048 threads"):
        generate(segment, H100, Schedule("wide", (stage,)))


def test_the_worked_example_is_what_the_lowering_makes():
    x = torch.empty(1000, 64, device="meta")
    (launch,) = launches(define(lambda ops, x: ops.sqrt(ops.sum(x, [1])), [x]), [x])
    (total,) = (node.results[0] for node in launch.segment.nodes if isinstance(node.op, Reduce))
    row, column = Axis("row", 1000), Axis("col", 64)
    full = Nest.over(row, column).split(1, 32).bind(B.GRID_X, B.SERIAL, B.BLOCK_X)
    stages = (
        Stage((Target(total, (0, 1)),), full, Memory.REGISTERS, depth=1),
        Stage(
            (Target(*launch.segment.outputs, (0,)),), Nest.over(row).bind(B.GRID_X), Memory.GLOBAL
        ),
    )
    schedule = Schedule("example", stages)
    printed = str(schedule) + generate(launch.segment, H100, schedule).source.text
    shown = [line for line in inspect.getdoc(lowering).splitlines() if line.startswith("    ")]
    assert shown
    assert [line for line in shown if line.partition("//")[0].strip() not in printed] == []
