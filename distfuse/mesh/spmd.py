"""The SPMD program: the steps that all ranks take together, in one order.

`insert_reshards.py` builds it, the passes of `overlap/` rewrite it, and `rank_builder.py` turns it
into one rank's graph. Its values are global tensors with a placement for each mesh axis, and
nothing in it depends on the rank. So every rank decides alike, and since all communicate in the
program's order, they cannot deadlock. A row-parallel linear layer prints as:

    %0: f32[4, 16] {tp: Shard(1)} = argument 0
    %1: f32[8, 16] {tp: Shard(1)} = argument 1
    %2: f32[4, 8] {tp: Partial(sum)} = Linear(%0, %1)
    %3: f32[4, 8] {tp: Replicate} = AllReduce[tp, sum](%2)
    return %3
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import memoised
from distfuse.ir.graph import Node, Origin, Value
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.ops.collectives import Collective, Combining
from distfuse.ir.ops.leaves import OFFSET, SEED, Input
from distfuse.ir.ops.library import Library
from distfuse.ir.placement import Mesh, Partial, Placement, Placements, Routed, Shard
from distfuse.ir.shapes import Shape
from distfuse.ir.tensor_type import TensorType
from distfuse.mesh.accumulate import local_dtype
from distfuse.mesh.reshard import Transition
from distfuse.mesh.shards import local_shape
from distfuse.mesh.strategies import AxisChoice


class ShardedValue(NamedTuple):
    """A global tensor in one sharding. Resharding makes another copy of the same `value`."""

    value: Value
    mesh: Mesh
    placements: Placements

    def __hash__(self) -> int:
        return hash(self.value)  # A value has few copies, and placements are slow to hash.

    @property
    def dtype(self) -> DType:
        return local_dtype(*self)

    @property
    def largest_shard(self) -> TensorType:
        return TensorType(self.dtype, _first_shard(self.mesh, self.value.shape, self.placements))


@memoised
def _first_shard(mesh: Mesh, shape: Shape, placements: Placements) -> Shape:
    return local_shape(mesh, shape, placements, (0,) * len(placements))


@dataclass(frozen=True, eq=False)
class SpmdStep:
    reads: tuple[ShardedValue, ...]
    writes: tuple[ShardedValue, ...]
    origin: Origin


@dataclass(frozen=True, eq=False)
class ComputeStep(SpmdStep):
    """Every rank of a mesh runs the node on its own shards."""

    node: Node
    choices: tuple[AxisChoice, ...]
    exchange: str = ""  # what the ranks send meanwhile, as in `context/` and `experts/`


@dataclass(frozen=True, eq=False)
class ReshardStep(SpmdStep):
    """A value changes its placement along one mesh axis, by a collective or locally."""

    transition: Transition
    collective: type[Collective] | None
    with_matmul: bool = False  # see `overlap/peer_matmuls.py`
    has_slack: bool = False  # see `overlap/slack.py`

    def collective_op(self) -> Collective:
        assert self.collective
        mesh, axis = self.reads[0].mesh, self.transition.axis
        marks = {"with_matmul": self.with_matmul, "has_slack": self.has_slack}
        if isinstance(partial := self.transition.before[axis], Partial):
            assert issubclass(self.collective, Combining)
            return self.collective(mesh, axis, partial.combiner, **marks)
        return self.collective(mesh, axis, **marks)


@dataclass(frozen=True, eq=False)
class SendRecvStep(SpmdStep):
    """A value goes to another mesh."""


@dataclass(frozen=True, eq=False)
class BucketStep(SpmdStep):
    """Several collectives of one group are launched as one."""

    reshards: tuple[ReshardStep, ...]
    of_weights: bool = False  # or of their gradients; see `overlap/weight_buckets.py`


@dataclass(frozen=True, eq=False)
class LoopStep(SpmdStep):
    """These steps run once for each of `count` chunks.

    The chunks act as one more mesh axis. Each step maps to its *chunkings*: the placements along
    that axis of its reads, and then of its writes.
    """

    count: int
    steps: dict[SpmdStep, tuple[Placement, ...]]


@dataclass(frozen=True)
class SpmdProgram:
    inputs: dict[Value, ShardedValue]  # without those that belong to no mesh
    steps: list[SpmdStep]
    outputs: tuple[ShardedValue, ...]
    notes: tuple[str, ...] = ()  # for `explain`, on overlaps that were not applied
    free_layouts: frozenset[int] | None = None  # see `replicas.py`

    def __str__(self) -> str:
        """One line per step, with global shapes. Meshes are named only if there are several."""
        values = [*self.inputs.values(), *(x for step in self.steps for x in step.writes)]
        has_several_meshes = len({x.mesh for x in values}) > 1
        numbers: dict[ShardedValue, int] = {}

        def names(values: Iterable[ShardedValue]) -> str:
            return ", ".join(f"%{numbers[x]}" for x in values)

        def declare(x: ShardedValue) -> str:
            axes = ", ".join(f"{n}: {_show(p)}" for n, p in zip(x.mesh.names, x.placements))
            type_, mesh = TensorType(x.dtype, x.value.shape), f" on {x.mesh}" * has_several_meshes
            return f"%{numbers.setdefault(x, len(numbers))}: {type_} {{{axes}}}{mesh}"

        def lines(steps: Iterable[SpmdStep]) -> Iterator[str]:
            for step in steps:
                if isinstance(step, BucketStep):
                    yield from ("bucket:", *(f"  {line}" for line in lines(step.reshards)))
                elif isinstance(step, LoopStep):
                    yield f"for chunk in range({step.count}):"
                    yield from (f"  {line}" for line in lines(step.steps))
                else:
                    results = ", ".join(map(declare, step.writes))
                    yield f"{results} = {_operation(step, names(step.reads))}"

        inputs = [f"{declare(x)} = {_argument(x.value)}" for x in self.inputs.values()]
        return "\n".join([*inputs, *lines(self.steps), f"return {names(self.outputs)}"])


def communicates(step: SpmdStep) -> bool:
    if isinstance(step, ReshardStep):
        return step.collective is not None
    return not isinstance(step, ComputeStep) or bool(step.exchange)


def _operation(step: SpmdStep, operands: str) -> str:
    if isinstance(step, ReshardStep):
        return f"{step.collective_op() if step.collective else 'LocalReshard'}({operands})"
    if not isinstance(step, ComputeStep):
        return f"SendRecv({operands})"
    if len(step.reads) < len(step.node.args):  # it reads an input that belongs to no mesh
        return _argument(step.node.args[0])
    # The result's type already shows the sharding that a `Reshard` asks for.
    call = f"{'Reshard' if isinstance(step.node.op, Reshard) else step.node.op}({operands})"
    return f"{call} with {step.exchange}" if step.exchange else call


def _argument(value: Value) -> str:
    op = value.node.op
    assert isinstance(op, Input)
    special = {SEED: "random seed", OFFSET: "random offset"}
    return special.get(op.position, f"argument {op.position}")


def _show(placement: Placement) -> str:
    match placement:
        case Shard(dim, outer):
            return f"Shard({dim})" if outer == 1 else f"Shard({dim}, outer={outer})"
        case Routed(dim, dispatched=dispatched):
            return f"Routed({dim}{', dispatched' * dispatched})"
        case Partial(combiner):
            return f"Partial({combiner})"
    return "Replicate"


def is_library_call(step: SpmdStep) -> bool:
    return isinstance(step, ComputeStep) and isinstance(step.node.op, Library)
