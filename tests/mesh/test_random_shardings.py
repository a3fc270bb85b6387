"""Random programs with random shardings. RANDOM_PROGRAMS=5000 asks for more of them."""

import math
import os
import random

import pytest
import torch

import distfuse as df
from distfuse.planner.host_ir import Communicate
from tests.programs import Program
from tests.support import assert_matches, widened

FIRST = int(os.environ.get("FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("RANDOM_PROGRAMS", 16)))
FEEDING_ONLY_EMPTY_SHARDS = (1757, 4620)  # seeds where a rank computes what only those would read
MESH_SHAPES = [(2,), (3,), (4,), (5,), (7,), (12,), (2, 2), (2, 3), (3, 2), (4, 3), (1, 4), (2, 6)]
MESH_SHAPES += [(2, 2, 2), (2, 3, 2), (3, 1, 2), (2, 2, 3), (1,)]


def random_mesh(choose, ranks):
    shape = choose.choice([shape for shape in MESH_SHAPES if math.prod(shape) <= ranks])
    return df.DeviceMesh(torch.tensor(choose.sample(range(ranks), math.prod(shape))).view(shape))


def random_sharding(choose, mesh):
    dims = {name: choose.randrange(4) for name in choose.sample(mesh.names, len(mesh.names))}
    return mesh.sharding(*([n for n in dims if dims[n] == d] for d in range(3)))


class Case:
    """A third have several meshes. Half have sizes that mostly divide, so that chunks apply."""

    def __init__(self, seed, ranks=None):
        self.seed, choose = seed, random.Random(seed)
        self.program = Program(seed, length=choose.randint(1, 4), indexing=True)
        self.ranks = ranks or math.prod(choose.choice(MESH_SHAPES))
        self.meshes = [random_mesh(choose, self.ranks) for _ in range(choose.choice([1, 1, 3]))]
        self.shardings = [random_sharding(choose, choose.choice(self.meshes)) for _ in range(2)]
        sizes = choose.choice([[1, 2, 3, 4, 5, 8, 12, 16, 33], [4, 8, 12, 24, 24]])
        self.shapes = [[choose.choice(sizes) for _ in range(3)] for _ in range(2)]

    def define(self):
        choose = random.Random(self.seed)

        def annotate(x):
            if choose.random() < 0.3:
                x = fd.ops.in_chunks(x, choose.randrange(3), choose.choice([2, 3, 4]))
            if choose.random() < 0.35:
                x = fd.ops.reshard(x, random_sharding(choose, choose.choice(self.meshes)))
            return x

        with df.FusionDefinition() as fd:
            inputs = [annotate(fd.define_tensor([-1] * 3, sharding=s)) for s in self.shardings]
            for output in self.program.define(fd.ops, *inputs, annotate=annotate):
                fd.add_output(output)
        return fd

    def inputs(self, shape):
        generator = torch.Generator().manual_seed(self.seed)
        return [torch.randn(shape, generator=generator) for _ in range(2)]

    def expected(self):
        return [self.program.reference(*map(widened, self.inputs(shape))) for shape in self.shapes]

    def run(self, expected):
        """Every rank checks its own shards, so replicas must agree."""
        fd, device = self.define(), df.Communicator.instance().device
        for shape, wanted in zip(self.shapes, expected):
            whole = [x.to(device) for x in self.inputs(shape)]
            results = fd.execute(list(map(df.distribute, whole, self.shardings)))
            shards = [df.distribute(x, y.sharding).local for x, y in zip(wanted, results)]
            assert [y.shape for y in results] == [x.shape for x in wanted]
            assert_matches([y.local for y in results], shards, scale=1)

    def gradients(self):
        """Of half the outputs' squares, whose gradients are the outputs themselves."""
        inputs = [widened(x).requires_grad_() for x in self.inputs(self.shapes[0])]
        outputs = self.program.reference(*inputs)
        return torch.autograd.grad(outputs, inputs, outputs, materialize_grads=True)

    def differentiate(self, expected):
        device = df.Communicator.instance().device
        whole = [x.to(device) for x in self.inputs(self.shapes[0])]
        inputs = list(map(df.distribute, whole, self.shardings))
        leaves = [x.local.requires_grad_() for x in inputs]
        outputs = [y.local for y in self.define()(*inputs)]
        gradients = torch.autograd.grad(outputs, leaves, outputs, materialize_grads=True)
        shards = [df.distribute(x, s).local for x, s in zip(expected, self.shardings)]
        assert_matches(gradients, shards, scale=max(1, *(x.abs().max().item() for x in expected)))


@pytest.mark.parametrize("seed", SEEDS)
def test_simulated_ranks_match_the_unsharded_result(seed):
    case = Case(seed)
    expected = case.expected()
    df.simulate(lambda: case.run(expected), ranks=case.ranks)
    if seed % 4 == 0:
        case.define().verify([torch.empty(case.shapes[0], device="meta")] * 2)


@pytest.mark.parametrize("seed", sorted({*SEEDS, *FEEDING_ONLY_EMPTY_SHARDS}))
def test_sharded_gradients_match_the_unsharded_ones(seed):
    case = Case(seed)
    expected = case.gradients()
    df.simulate(lambda: case.differentiate(expected), ranks=case.ranks)


@pytest.mark.mpi
@pytest.mark.parametrize("seed", SEEDS[:12])
@pytest.mark.slow(ranks=4)
def test_real_ranks_match_the_unsharded_result(seed, communicator):
    case = Case(seed, communicator.size())
    case.run(case.expected())
    if seed < FIRST + 4:
        case.differentiate(case.gradients())


@pytest.mark.parametrize("seed", SEEDS[:8])
def test_collectives_do_not_depend_on_a_ranks_history(seed):
    case = Case(seed, ranks=4)

    def collectives(history):
        df.FusionCache.reset()
        fusion = case.define()._built().fusion
        for shape in history:
            inputs = list(map(df.distribute, case.inputs(shape), case.shardings))
            fusion.prepare(inputs, None)  # plans, but communicates nothing
        planned = fusion.planned(inputs)
        nodes = [s.node for s, _ in planned.program.executed() if isinstance(s, Communicate)]
        tensors = ([*n.args, *n.results] for n in nodes)
        shapes = [[[*map(planned.evaluate, x.shape)] for x in own] for own in tensors]
        return planned.program.communications, [str(n.op) for n in nodes], shapes

    def script():
        assert collectives(case.shapes[1:]) == collectives([[4, 6, 8], *case.shapes])

    df.simulate(script, ranks=4)
