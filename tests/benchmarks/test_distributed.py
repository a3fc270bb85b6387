"""What the comparisons with DTensor and FSDP2 count. Their times are not tested."""

import pytest
import torch

from benchmarks import distributed, fsdp_step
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


@pytest.mark.mpi
def test_a_step_sends_no_more_than_fsdp2(communicator):
    if communicator.size() != 2:
        pytest.skip("more ranks show nothing new")
    c = fsdp_step.Config(1, 8, 1, 2, 8, 32, 256)
    kinds = fsdp_step.Ours, fsdp_step.Fsdp2
    steps, results, _ = zip(*(distributed.warmed_up(kind, c, communicator) for kind in kinds))
    torch.testing.assert_close(*results, rtol=distributed.STEP_TOLERANCE, atol=0)
    ours, theirs = (watch(step, communicator.device, 2) for step in steps)
    # FSDP2 gathers the layer twice and the rest once in bfloat16, and scatters all in float32.
    layer, model = (
        sum(x.numel() for x in m.parameters())
        for m in (steps[1].model.model.layers, steps[1].model)
    )
    # It also all-reduces the count of tokens, the loss, and each gradient's norm.
    scalars = 8 + 4 + 4 * len([*steps[1].model.parameters()])
    assert 0 < ours.bytes_sent <= theirs.bytes_sent == layer + 3 * model + scalars
    assert ours.collectives <= 2 * theirs.collectives == 2 * (3 + 2 + 3)
