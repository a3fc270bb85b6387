"""Lists what a mesh's axes may be used for, and has solver.py propose a layout for each use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from distfuse.cost_model import link_along
from distfuse.ir.errors import DistfuseError
from distfuse.ir.graph import Node, Value
from distfuse.ir.guards import current
from distfuse.ir.placement import Placements, Replicate, Sharding
from distfuse.pytorch.choosing.batch import Batch
from distfuse.pytorch.choosing.blocks import Blocks
from distfuse.pytorch.choosing.joint import JointGraph
from distfuse.pytorch.choosing.judge import Step
from distfuse.pytorch.choosing.keywords import Choice
from distfuse.pytorch.choosing.options import Options
from distfuse.pytorch.choosing.solver import Roles, Solution, Solver, expert_weights
from distfuse.pytorch.planning.optimizer import StateSizes
from distfuse.runtime.tensor.device_mesh import DeviceMesh


class Proposal(NamedTuple):
    roles: Roles
    solution: Solution
    choice: Choice
    nodes: int  # in the whole model's graph

    def uses(self, axis: int) -> list[str]:
        """Says what a mesh axis shards."""
        roles, found = self.roles, []
        if axis in roles.batch:
            found = ["batch", "experts"] if axis == roles.experts else ["batch"]
        else:
            for what, named in (
                ("weights", self.choice.parameters),
                ("activations", self.choice.outputs),
            ):
                found += [what] * any(x.placements[axis] != Replicate() for _, x in named)
        return found + ["FSDP"] * (axis == roles.fully_shard)

    def __str__(self) -> str:
        axes = enumerate(self.roles.mesh.shape)
        return " x ".join(f"{n} ({', '.join(self.uses(a)) or 'nothing'})" for a, n in axes)


class Proposer:
    def __init__(
        self, blocks: Blocks, batch: Batch, step: Step, progress: Callable[[str], object]
    ) -> None:
        self._blocks, self._batch, self._step, self._progress = blocks, batch, step, progress
        self.state = StateSizes(step.optimizer) if step.optimizer else None
        self._graphs: dict[int, JointGraph | None] = {}  # by the samples of a replica
        self._options: dict[tuple[int, DeviceMesh], Options] = {}

    def roles(self, mesh: DeviceMesh, *, usual: bool) -> Iterator[Roles]:
        """Usually an axis between nodes shards the batch, if that is long enough."""
        size, hardware = self._batch.size, self._step.hardware
        axes = [a for a, n in enumerate(mesh.shape) if n > 1]
        across = [a for a in axes if link_along(hardware, mesh, a) != hardware.intra_node]
        for count in reversed(range(len(axes) + 1)):
            for batch in itertools.combinations(axes, count):
                plain = Roles(mesh, batch, None)
                is_usual = all(
                    size % (plain.replicas * mesh.shape[a]) for a in across if a not in batch
                )
                if is_usual != usual or plain.replicas > size:
                    continue
                if graph := self.graph(self.samples(plain)):
                    counts = math.gcd(*(current(x.shape[0]) for x in expert_weights(graph)))
                    experts = [a for a in batch if counts and counts % mesh.shape[a] == 0]
                    for pair in itertools.product([None, *axes], [None, *experts]):
                        yield Roles(mesh, batch, *pair)

    def samples(self, roles: Roles) -> int:
        return -(-self._batch.size // roles.replicas)

    def graph(self, samples: int) -> JointGraph | None:
        """Returns None if the model takes the whole batch, but not so many samples."""
        if samples not in self._graphs:
            self._progress(f"tracing a replica with a batch of {samples:,}")
            blocks, step, graph = self._blocks, self._step, None
            try:
                with blocks.shortened(dict.fromkeys(blocks.repeated, 2)):
                    example = self._batch.of(samples)
                    graph = JointGraph(blocks, example, step.hardware.gpu, **step.traced_types)
            except DistfuseError:
                if samples == self._batch.size:
                    raise
            self._graphs[samples] = graph
            if graph is None:
                self.graph(self._batch.size)
        return self._graphs[samples]

    def propose(self, roles: Roles, memory: float | None) -> Iterator[Proposal]:
        """Without a `memory`, it proposes the layout that takes the least."""
        graph = self.graph(samples := self.samples(roles))
        assert graph, "`roles` has traced it"
        if (key := (samples, roles.mesh)) not in self._options:
            self._progress(f"solving on a mesh of {[*roles.mesh.shape]} for a batch of {samples:,}")
            self._options[key] = Options(graph, roles.mesh, self._step.hardware)
        solver = Solver(self._options[key], self._blocks, roles, self.state)
        for overlaps in True, False:
            if (solution := solver.solve(memory, overlaps=overlaps)) is None:
                return
            choice = _choice(solver, solution, self._batch, samples)
            yield Proposal(roles, solution, choice, sum(graph.copies.values()))
            if solution.is_hidden or not roles.others:
                return


def _choice(solver: Solver, solution: Solution, batch: Batch, samples: int) -> Choice:
    """Keeps of the strategies what `parallelize` can be told. Propagation finds the rest again."""
    roles, graph, strategies = solver.roles, solver.options.graph, solution.strategies
    mesh = roles.mesh
    by_batch = [mesh.names[a] for a in roles.batch]

    def placements(x: Value) -> Placements:
        return strategies[graph.tied[x.node]].results[x.node.results.index(x)]

    def is_needed(boundary: Node) -> bool:
        (x,), (y,) = boundary.args, boundary.results
        around = map(graph.group.get, (boundary, *graph.users[y]))
        return placements(x) != placements(y) or any(z and z.members[1:] for z in around)

    def annotation(x: Value) -> Sharding:
        own = Sharding(mesh, placements(x), x.ndim)
        entries = [[mesh.names[a] for a in sorted(own.axes_on(d))] for d in range(x.ndim)]
        entries[x.shape.index(samples) if samples in x.shape else 0][:0] = by_batch
        return mesh.sharding(*entries)

    in_use = {
        name: solver.in_use(x, strategies[graph.tied[x.node]])
        for x, name in graph.parameters.items()
    }
    ends = {
        y: x.results[0] for x, y in graph.boundaries.items() if x in graph.forward and is_needed(x)
    }
    is_any_cut = any(placements(x) != mesh.replicated for x in ends.values())
    # `parallelize` finds the mesh in its shardings, so even replicated inputs are named.
    rows = mesh.sharding(by_batch) if by_batch else mesh.sharding()
    return Choice(
        mesh,
        tuple((name, x) for name, x in in_use.items() if x.placements != mesh.replicated),
        tuple((name, rows) for name in batch.names or ["*"]),
        tuple((group, annotation(x)) for group, x in ends.items() if is_any_cut),
        None if roles.fully_shard is None else mesh.names[roles.fully_shard],
    )
