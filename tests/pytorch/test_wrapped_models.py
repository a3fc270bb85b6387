"""The `torch.compile` backend on models that PyTorch has distributed itself."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.pytorch.models import assert_same_gradients, mlp
from tests.support import assert_matches, widened, work_in

pytestmark = pytest.mark.mpi


class Model(torch.nn.Sequential):
    def forward(self, x):  # after a wrapper's graph break, Dynamo would skip `torch.nn`'s own
        return self[2](self[1](self[0](x)))


def under_ddp(model, mesh):
    return DistributedDataParallel(model, process_group=mesh.get_group())


def under_fsdp(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("wrap", [under_ddp, under_fsdp])
def test_data_parallel(wrap, mesh_of, communicator, compile):
    mesh, model = mesh_of(dp=2).to_torch()["dp"], Model(*mlp()).to(communicator.device)
    reference, x = copy.deepcopy(model).cpu().double(), torch.randn(6, 8).to(communicator.device)
    compiled = compile(wrap(model, mesh))
    for _ in range(2):
        compiled(x.chunk(2)[communicator.rank()]).square().mean().backward()
        reference(widened(x)).square().mean().backward()
    assert_same_gradients(model, reference)
    assert "Launch" in work_in("\n".join(compiled.plans))


@pytest.mark.parametrize("by_sequence", [False, True])
def test_dtensors_collectives_become_ours(by_sequence, mesh_of, communicator, compile):
    mesh, model = mesh_of(tp=2).to_torch()["tp"], mlp().to(communicator.device)
    reference, x = copy.deepcopy(model).cpu().double(), torch.randn(6, 8).to(communicator.device)
    layout = torch.distributed.tensor.Shard(0) if by_sequence else None
    styles = {
        "0": ColwiseParallel(input_layouts=layout),
        "2": RowwiseParallel(output_layouts=layout),
    }
    compiled = compile(parallelize_module(model, mesh, styles), fullgraph=True)
    own = (lambda x: x.chunk(2)[communicator.rank()]) if by_sequence else (lambda x: x)
    y, expected = compiled(own(x)), reference(widened(x))
    for result in (y, expected):
        result.square().sum().backward()
    assert_matches([y.detach()], own(expected.detach()))
    assert_same_gradients(model, reference)
    steps = set(work_in("\n".join(compiled.plans)))
    assert steps >= ({"AllGather", "ReduceScatter"} if by_sequence else {"AllReduce"})
    assert "PyTorch" not in steps
