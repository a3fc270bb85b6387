"""Random programs through the whole pipeline. RANDOM_PROGRAMS=1000 asks for more of them."""

import os
import random
from dataclasses import replace

import pytest
import torch

import distfuse as df
from distfuse.codegen.gpu import H100
from distfuse.plan.host_ir import Communicate
from distfuse.runtime import distributed_tensor, fusion
from tests.programs import Program, random_shape, random_tensor
from tests.support import assert_matches, widened

SEEDS = range(int(os.environ.get("RANDOM_PROGRAMS", 12)))
LARGE_SHAPES = [
    (2, 33, 517),
    (1, 1031, 40),
    (3, 1, 20011),
    (40, 41, 24),
    (4, 1024, 16),
    (1, 67, 777),
]


def record(program, shardings):
    with df.FusionDefinition() as fd:
        inputs = [fd.define_tensor([-1] * program.ndim, sharding=s) for s in shardings]
        for output in program.define(fd.ops, *inputs):
            fd.add_output(output)
    return fd


def random_sharding(choose, mesh):
    dims = {name: choose.randrange(4) for name in choose.sample(mesh.names, len(mesh.names))}
    return mesh.sharding(*([n for n in dims if dims[n] == d] for d in range(3)))


@pytest.mark.parametrize("seed", SEEDS)
def test_collectives_do_not_depend_on_a_ranks_history(seed, monkeypatch):
    choose, program = random.Random(seed), Program(seed, length=4)
    mesh = df.DeviceMesh([[0, 1], [2, 3]])
    shardings = [random_sharding(choose, mesh) for _ in range(2)]
    shapes = [[choose.choice([2, 4, 4, 6, 8]) for _ in range(3)] for _ in range(4)]
    monkeypatch.setattr(fusion, "make_executable", lambda *_: None)  # the other ranks are absent

    def collectives(rank, history):
        df.FusionCache.reset()
        for module in (fusion, distributed_tensor):
            monkeypatch.setattr(module, "own_coordinates", lambda mesh: mesh.coordinates(rank))
        runner = record(program, shardings)._built().fusion
        for shape in history:
            inputs = [df.distribute(torch.empty(shape), s) for s in shardings]
            plan, values = runner._prepare(object(), inputs, None)
        sizes = {f"s{k}": value for k, value in enumerate(values)}
        nodes = [step.node for step in plan.program.steps if isinstance(step, Communicate)]
        return [(n.op, eval(str(n.args[0].shape), sizes)) for n in nodes]

    assert collectives(0, shapes[-1:]) == collectives(3, shapes) == collectives(1, shapes[2:])


@pytest.mark.parametrize("seed", SEEDS)
def test_any_sizes_and_layouts(seed, device):
    choose, program = random.Random(seed), Program(seed, length=5)
    fd = record(program, [None, None])
    for _ in range(3):  # the first call has constant sizes, and the others symbolic ones
        shape = random_shape(choose)
        inputs = [random_tensor(choose, shape, device) for _ in range(2)]
        assert_matches(fd.execute(inputs), program.reference(*map(widened, inputs)), scale=1)


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("seed", SEEDS)
def test_sizes_that_fill_a_small_gpu(seed, device, monkeypatch):
    monkeypatch.setattr(fusion, "gpu_for", lambda device: replace(H100, multiprocessors=2))
    choose, program = random.Random(seed), Program(seed, length=3, products=False)
    fd = record(program, [None, None])
    for _ in range(2):
        shape = choose.sample(choose.choice(LARGE_SHAPES), 3)
        inputs = [random_tensor(choose, shape, device) for _ in range(2)]
        expected = program.reference(*map(widened, inputs))
        assert_matches(fd.execute(inputs), expected, scale=4)


@pytest.mark.mpi
@pytest.mark.parametrize("seed", SEEDS)
def test_any_shardings(seed, communicator):
    choose, program, size = random.Random(seed), Program(seed, length=4), communicator.size()
    ranks = torch.tensor(choose.sample(range(size), size))
    mesh = df.DeviceMesh(ranks.reshape(choose.choice([(-1,), (2, -1), (-1, 1)])))

    shardings = [random_sharding(choose, mesh) for _ in range(2)]
    fd = record(program, shardings)
    for _ in range(3):
        shape = random_shape(choose)
        whole = [torch.randn(shape).to(communicator.device) for _ in range(2)]
        results = fd.execute(list(map(df.distribute, whole, shardings)))
        assert_matches(results, program.reference(*map(widened, whole)), scale=1)
