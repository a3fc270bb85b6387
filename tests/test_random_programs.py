"""Random programs through the whole pipeline. RANDOM_PROGRAMS=1000 asks for more of them."""

import os
import random

import pytest
import torch

import distfuse as df
from tests.programs import Program, random_shape, random_tensor
from tests.support import assert_matches, widened

SEEDS = range(int(os.environ.get("RANDOM_PROGRAMS", 12)))


def record(program, shardings):
    with df.FusionDefinition() as fd:
        inputs = [fd.define_tensor([-1] * program.ndim, sharding=s) for s in shardings]
        for output in program.define(fd.ops, *inputs):
            fd.add_output(output)
    return fd


@pytest.mark.parametrize("seed", SEEDS)
def test_any_sizes_and_layouts(seed, device):
    choose, program = random.Random(seed), Program(seed, length=5)
    fd = record(program, [None, None])
    for _ in range(3):  # the first call has constant sizes, and the others symbolic ones
        shape = random_shape(choose)
        inputs = [random_tensor(choose, shape, device) for _ in range(2)]
        assert_matches(fd.execute(inputs), program.reference(*map(widened, inputs)), scale=1)


@pytest.mark.mpi
@pytest.mark.parametrize("seed", SEEDS)
def test_any_shardings(seed, communicator):
    choose, program, size = random.Random(seed), Program(seed, length=4), communicator.size()
    ranks = torch.tensor(choose.sample(range(size), size))
    mesh = df.DeviceMesh(ranks.reshape(choose.choice([(-1,), (2, -1), (-1, 1)])))

    def random_sharding():
        dims = {name: choose.randrange(4) for name in choose.sample(mesh.names, len(mesh.names))}
        return mesh.sharding(*([n for n in dims if dims[n] == d] for d in range(3)))

    shardings = [random_sharding(), random_sharding()]
    fd = record(program, shardings)
    for _ in range(3):
        shape = random_shape(choose)
        whole = [torch.randn(shape).to(communicator.device) for _ in range(2)]
        results = fd.execute(list(map(df.distribute, whole, shardings)))
        assert_matches(results, program.reference(*map(widened, whole)), scale=1)
