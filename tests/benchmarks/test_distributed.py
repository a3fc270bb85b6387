"""What the comparison with DTensor counts. Its times are not tested."""

import pytest
import torch

from benchmarks import distributed
from benchmarks.traffic import watch
from examples.transformer_block import TOLERANCES, Config


@pytest.mark.mpi
@torch.no_grad()
def test_we_send_no_more_than_dtensor(communicator):
    c, ranks = Config(length=16), communicator.size()
    steps = distributed.engines(c, communicator)
    del steps[distributed.COMPILED]
    assert distributed.largest_difference(steps) < 2 * TOLERANCES[c.dtype]
    ours, theirs = (watch(step, communicator.device, ranks) for step in steps.values())
    # Two all-gathers and two reduce-scatters of the activations.
    activations = c.batch * c.length * c.width * c.dtype.itemsize
    assert 0 < ours.bytes_sent <= theirs.bytes_sent == 4 * activations * (ranks - 1) // ranks
