"""Parallelised models, DTensor and `torch.distributed` on simulated ranks."""

import copy
import random
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import distfuse as df


class Model(nn.Module):
    def __init__(self, drops_layers):
        super().__init__()
        self.up, self.down = nn.Linear(6, 10).double(), nn.Linear(10, 6).double()
        self.drops_layers = drops_layers

    def forward(self, x):
        hidden = self.up(x).tanh()
        if self.drops_layers and torch.rand(()) < 0.5:  # a graph break
            hidden = hidden * random.uniform(0, 1)
        return (x + self.down(hidden)).square().mean()


def train(model, x):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.1), []
    for _ in range(3):
        losses.append(model(x))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def test_a_layout_trains_as_in_one_process_and_its_checkpoint_opens_on_another(tmp_path):
    original, x = Model(drops_layers=True), torch.randn(5, 6, dtype=torch.float64)

    def seeded(model):
        torch.manual_seed(0), random.seed(0)
        return train(model, x)

    def script():
        mesh = df.DeviceMesh([[0, 1], [2, 3]], names=("dp", "tp"))
        shardings = {"up.weight": mesh.sharding("tp", None), "down.w*": mesh.sharding(None, "tp")}
        model = copy.deepcopy(original)
        df.parallelize(model, shardings, inputs={"x": mesh.sharding("dp")}, fully_shard="dp")
        losses = seeded(model)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        return losses, df.full_state_dict(model)

    def reopen():
        model = copy.deepcopy(original)
        df.parallelize(model, inputs={"x": df.DeviceMesh(range(3)).sharding("x")}, fully_shard="x")
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        return df.full_state_dict(model)

    eager = copy.deepcopy(original)
    expected = seeded(eager), eager.state_dict()
    torch.testing.assert_close(df.simulate(script, 4), [expected] * 4)
    torch.testing.assert_close(df.simulate(reopen, 3), [expected[1]] * 3)


def test_dtensor_and_torch_distributed_work_and_leave_the_process_as_it_was():
    whole = torch.arange(35.0).view(5, 7)
    before = dist.is_initialized(), sys.excepthook, random.getstate()

    def script():
        mesh = df.DeviceMesh(range(3)).to_torch()
        x, rank = distribute_tensor(whole, mesh, [Shard(0)]), dist.get_rank()
        square = (x.T @ x).redistribute(placements=[Shard(1)]).redistribute(placements=[Shard(0)])
        mean, taken = torch.tensor([float(rank)]), torch.empty(3 * (rank + 1))
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        dist.all_to_all_single(taken, torch.full((6,), float(rank)), [rank + 1] * 3, [1, 2, 3])
        dist.barrier()
        assert taken.tolist() == [k for k in range(3) for _ in range(rank + 1)]
        return square.redistribute(placements=[Replicate()]).to_local(), mean, random.random()

    for _ in range(2):  # Nothing that PyTorch caches for one simulation may serve the next.
        results = df.simulate(script, 3)
        torch.testing.assert_close(results, [(whole.T @ whole, torch.ones(1), results[0][2])] * 3)
    assert (dist.is_initialized(), sys.excepthook, random.getstate()) == before


def test_a_weight_that_one_rank_reads_alone_is_an_error():
    def script():
        mesh, model = df.DeviceMesh([0, 1]), Model(drops_layers=False)
        df.parallelize(model, {"up.weight": mesh.sharding("x", None)})
        if mesh.coordinate("x"):
            model.up.weight.full_tensor()

    with pytest.raises(df.DistfuseError, match="rank 1: waiting in all-gather"):
        df.simulate(script, 2)
