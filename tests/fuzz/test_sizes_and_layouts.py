"""Well-conditioned random programs at changing sizes and layouts, checked to a fixed tolerance.

RANDOM_PROGRAMS=1000 asks for more of them.
"""

import os
import random
from dataclasses import replace

import pytest

import distfuse as df
from distfuse.hardware import H100
from distfuse.runtime.jit import planning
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


def record(program):
    with df.FusionDefinition() as fd:
        inputs = [fd.define_tensor([-1] * program.ndim) for _ in range(2)]
        for output in program.define(fd.ops, *inputs):
            fd.add_output(output)
    return fd


@pytest.mark.parametrize("seed", SEEDS)
def test_any_sizes_and_layouts(seed, device):
    rng, program = random.Random(seed), Program(seed, length=5)
    fd = record(program)
    for _ in range(3):  # the first call has constant sizes, and the others symbolic ones
        shape = random_shape(rng)
        inputs = [random_tensor(rng, shape, device) for _ in range(2)]
        assert_matches(fd.execute(inputs), program.reference(*map(widened, inputs)), scale=1)


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("seed", SEEDS)
def test_sizes_that_fill_a_small_gpu(seed, device, monkeypatch):
    monkeypatch.setattr(planning, "gpu_for", lambda device: replace(H100, multiprocessors=2))
    rng, program = random.Random(seed), Program(seed, length=3, matmuls=False)
    fd = record(program)
    for _ in range(2):
        shape = rng.sample(rng.choice(LARGE_SHAPES), 3)
        inputs = [random_tensor(rng, shape, device) for _ in range(2)]
        expected = program.reference(*map(widened, inputs))
        assert_matches(fd.execute(inputs), expected, scale=4)
