"""Gradients that accumulate under `no_sync`."""

import pytest
import torch

import distfuse as df
from benchmarks.traffic import group_calls
from tests.pytorch.models import mlp
from tests.pytorch.modules import check_step, rows, with_reference
from tests.support import assert_matches, widened

pytestmark = pytest.mark.mpi


@pytest.fixture
def device(communicator):
    return communicator.device


@pytest.fixture
def models(mesh_of, device):
    mesh, (model, reference) = mesh_of(dp=2), with_reference(mlp(), device)
    return df.parallelize(model, inputs=rows(mesh)), reference


def accumulate(model, reference, x):
    with model.no_sync():
        model(x).square().sum().backward()
    reference(widened(x)).square().sum().backward()


@pytest.mark.parametrize("fully_shard", [None, "dp"])
def test_gradients_accumulate_without_sums(fully_shard, mesh_of, device):
    mesh, (model, reference) = mesh_of(dp=2), with_reference(mlp(), device)
    df.parallelize(model, inputs=rows(mesh), fully_shard=fully_shard)
    batches = torch.randn(4, 6, 8, device=device)
    model(batches[0])  # the first call also checks the ranks' arguments
    with group_calls() as calls, model.no_sync():
        for x in batches[:3]:
            model(x).square().sum().backward()
            reference(widened(x)).square().sum().backward()
    assert {kind for kind, _ in calls} == {"all_gather"}  # of outputs and weights
    check_step(model, reference, batches[3])


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_drops_partial_gradients(set_to_none, options, models, device):
    model, reference = models
    model[0].bias.register_hook(lambda gradient: gradient)  # so that one is an ordinary DTensor
    accumulate(model, reference, torch.randn(4, 8, device=device))
    for m in models:
        torch.optim.AdamW(m.parameters(), **options).zero_grad(set_to_none)
    check_step(model, reference, torch.randn(4, 8, device=device))


def test_a_parameter_that_is_added_later_keeps_its_own_sum(models, device):
    """It is a plain tensor, which the graph takes before the DTensors."""
    model, reference = models
    for m in models:
        old = m[0].bias
        m[0].bias = torch.nn.Parameter(torch.ones(old.shape, dtype=old.dtype, device=old.device))
    accumulate(model, reference, torch.randn(4, 8, device=device))
    check_step(model, reference, torch.randn(4, 8, device=device))


def test_a_penalty_and_a_hook_add_their_part(models, device):
    model, reference = models
    for m in models:
        m[0].bias.register_hook(lambda gradient: gradient * 3)
    for x in torch.randn(2, 4, 8, device=device):
        with model.no_sync():
            (model(x).sum() + model[0].weight.full_tensor().square().sum()).backward()
        (reference(widened(x)).sum() + reference[0].weight.square().sum()).backward()
    check_step(model, reference, x)


def test_autograd_grad_leaves_partial_gradients_alone(models, device):
    model, reference = models
    accumulate(model, reference, x := torch.randn(4, 8, device=device))
    leaf = x.clone().requires_grad_()
    torch.autograd.grad(model(leaf).sum(), leaf)
    with model.no_sync():
        (ours,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    (theirs,) = torch.autograd.grad(reference(widened(x)).sum(), reference[0].weight)
    assert_matches([ours.full_tensor()], theirs)
    check_step(model, reference, x)


def test_reading_a_partial_gradient_is_refused_and_loses_nothing(models, device):
    model, reference = models
    accumulate(model, reference, x := torch.randn(4, 8, device=device))
    for read in (
        torch.optim.AdamW(model.parameters()).step,
        lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda: model[0].weight.grad.div_(2),
    ):
        with pytest.raises(df.DistfuseError, match="outside no_sync"):
            read()
    check_step(model, reference, x)
