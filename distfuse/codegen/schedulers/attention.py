"""The scheduler for attention's kernels, which chooses each one's `FlashConfig`.

The planner calls `choose` when it makes the `Flash` ops, since a block list depends on the tile
size. The largest tiles that the register file and shared memory allow are the fastest on an H200;
`benchmarks/attention.py --sweep` times the `candidates`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from distfuse.codegen.gpu import WARPGROUP
from distfuse.codegen.matmul_operands import PANEL
from distfuse.codegen.schedule import Axis, Binding, Memory, Nest, Schedule, Stage, Target
from distfuse.hardware import GpuSpec
from distfuse.ir.expr import Int, ceildiv, minimum
from distfuse.ir.graph import Node
from distfuse.ir.guards import current, roughly_at_most, specialise, within_octave
from distfuse.ir.ops.attention.flash import Flash, FlashConfig, Part
from distfuse.ir.ops.attention.op import AttentionPass
from distfuse.ir.shapes import Shape

MAX_WIDTH = 256  # of a head: the most columns that a wgmma has
# By a tile's rows, how many of a consumer's registers may hold accumulators, scores and weights.
_REGISTERS = {64: 192, 128: 192, 192: 128}
_FORMULA_REGISTERS = 32  # what a formula needs beyond those, if it loads for each score, or draws
_MAX_STAGES, _MBARRIER_BYTES = 4, 512
_SHORT, _LONG = 64, 2048  # queries
_SHARED_QUERIES = 512  # from which more tiles are worth copying the keys and summing the results
_MIN_BLOCKS = 2  # of one split


@dataclass(frozen=True, slots=True)
class Problem:
    """An attention pass, and the shapes of its q, k and v."""

    op: AttentionPass
    shapes: tuple[Shape, ...]

    @property
    def widths(self) -> tuple[int, int]:
        """The widths of k and v on the chip, in whole panels."""
        keys, values = (-(-specialise(x[3]) // PANEL) * PANEL for x in self.shapes[1:])
        return keys, values

    @property
    def group(self) -> int:
        return specialise(self.shapes[0][1]) // specialise(self.shapes[1][1])


def backward_parts(problem: Problem) -> tuple[Part, ...]:
    """The gradients of k and v share a kernel, unless the registers cannot hold both."""
    return Part.DQ, *([Part.DK_DV] if sum(problem.widths) <= 256 else [Part.DK, Part.DV])


def candidates(problem: Problem, part: Part, gpu: GpuSpec) -> Iterator[FlashConfig]:
    """Yields the configurations that fit the GPU, each with the deepest pipelines that do."""
    for rows, columns, tile_stages in itertools.product((128, 192, 64), (128, 96, 64, 32), (2, 1)):
        stages = _deepest(problem, part, gpu, rows * tile_stages, columns)
        if stages and _registers(problem, part, columns) <= _REGISTERS[rows]:
            for ping_pong in (True, False) if rows > 64 else (False,):
                yield FlashConfig(rows, columns, stages, tile_stages, ping_pong)


def choose(problem: Problem, part: Part, gpu: GpuSpec) -> FlashConfig:
    op, queries, rows = problem.op, problem.shapes[0][2], 128
    is_forward = part is Part.FORWARD
    # A narrow head's exponentials take as long as its matmuls, and a third warpgroup hides them.
    # Its larger tiles would waste too much of a short sequence, or of a window.
    is_plain = not (op.score or op.captures) and op.band.low is None
    if is_forward and max(problem.widths) == PANEL and is_plain and roughly_at_most(_LONG, queries):
        rows = 192
    if is_forward and roughly_at_most(queries, _SHORT):
        rows = 64
    config = next(
        x
        for x in candidates(problem, part, gpu)
        if x.rows == rows
        and x.columns != 96  # which would need finer blocks than the other kernels of the mask
        and (x.tile_stages == 1 or min(x.num_stages) > 1)
    )
    # The other kernels measure faster without turns, but for dQ of wide heads.
    takes_turns = is_forward or (part is Part.DQ and max(problem.widths) > PANEL)
    config = replace(config, ping_pong=takes_turns)
    return _for_few_queries(problem, config, gpu) if is_forward else config


def _for_few_queries(problem: Problem, config: FlashConfig, gpu: GpuSpec) -> FlashConfig:
    """Fills a tile with several heads of a group, and the GPU with several splits of the keys."""
    queries, keys = (shape[2] for shape in problem.shapes[:2])
    heads = 1
    while config.rows == 64 and heads < problem.group and 2 * heads * current(queries) <= 64:
        heads *= 2
    config = replace(config, heads=heads)
    tiles = _tile_count(problem.shapes, Part.FORWARD, config)
    least = _MIN_BLOCKS * config.columns
    if not (roughly_at_most(2 * least, keys) and roughly_at_most(2 * tiles, gpu.multiprocessors)):
        return config
    within_octave(keys)
    splits = min(gpu.multiprocessors // current(tiles), current(keys) // least)
    return replace(config, splits=splits)


def key_copies(problem: Problem, part: Part, gpu: GpuSpec) -> int:
    """Returns how many tiles should share the query heads of one tile of keys.

    Few key heads, as under tensor parallelism, make too few tiles for their gradients. The GPU
    needs more tiles than it has SMs, since a causal mask makes the first twice the average.
    """
    if problem.group == 1 or not roughly_at_most(_SHARED_QUERIES, problem.shapes[0][2]):
        return 1
    tiles = _tile_count(problem.shapes, part, choose(problem, part, gpu))
    divisors = (n for n in range(1, problem.group) if problem.group % n == 0)
    enough = (n for n in divisors if roughly_at_most(3 * gpu.multiprocessors, 2 * n * tiles))
    return next(enough, problem.group)


def _registers(problem: Problem, part: Part, columns: int) -> int:
    """A block takes a register for two scores' dots, and one for four scores' weights."""
    keys, values = problem.widths
    summed = {Part.FORWARD: values, Part.DV: values, Part.DK_DV: keys + values}.get(part, keys)
    block = columns * 3 // 4 if part in (Part.FORWARD, Part.DV) else columns
    is_costly = problem.op.dropout or problem.op.loads_for_each_score
    return summed // 2 + block + _FORMULA_REGISTERS * bool(is_costly)


def _deepest(
    problem: Problem, part: Part, gpu: GpuSpec, rows: int, columns: int
) -> tuple[int, int] | None:
    """Returns the depths of the blocks' pipelines, beside tiles of `rows` in all, if any fit."""
    keys, values = (2 * width for width in problem.widths)  # bytes in a row
    tile = keys if part in (Part.FORWARD, Part.DV) else keys + values
    first = keys + 8 * part.is_transposed  # with the statistics
    depths = [(n, m) for n in range(_MAX_STAGES, 1, -1) for m in (n, n - 1)]
    # One stage is enough for an operand that a step is done with as soon as it has its dots.
    depths = depths if part in (Part.DQ, Part.DK) else depths[:-1]
    free = gpu.shared_bytes - _MBARRIER_BYTES - rows * tile
    return next(((n, m) for n, m in depths if (n * first + m * values) * columns <= free), None)


def _tile_count(shapes: tuple[Shape, ...], part: Part, config: FlashConfig) -> Int:
    (batch, heads, queries, _), (_, key_heads, keys, _) = shapes[:2]
    if part.is_transposed:
        return batch * key_heads * ceildiv(keys, config.rows)
    units = specialise(key_heads) * -(-specialise(heads) // specialise(key_heads) // config.heads)
    return batch * units * ceildiv(queries, config.rows // config.heads) * config.splits


def build(node: Node, gpu: GpuSpec) -> Schedule:
    """Returns one stage, whose loops are the persistent blocks and the producer's threads."""
    op = node.op
    assert isinstance(op, Flash)
    tiles = _tile_count(tuple(x.shape for x in node.args), op.part, op.config)
    nest = Nest.over(Axis("block", minimum(tiles, gpu.multiprocessors)), Axis("thread", WARPGROUP))
    targets = tuple(Target(value, tuple(range(value.ndim))) for value in node.results)
    stage = Stage(
        targets, nest.bind(Binding.GRID_X, Binding.BLOCK_X), Memory.GLOBAL, mainloop=op.config
    )
    return Schedule("attention", (stage,))
