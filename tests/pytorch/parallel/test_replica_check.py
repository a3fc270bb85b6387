"""Arguments and replicas that differ between ranks are refused by name; rounding is not."""

import pytest
import torch
from torch import nn

import distfuse as df
from distfuse.pytorch.parallel.replicas.replica_check import ReplicaCheck
from distfuse.pytorch.parallel.replicas.round_robin import MAX_TURNS, RoundRobin
from tests.pytorch.models import column_then_row, mlp
from tests.pytorch.modules import rows


@pytest.fixture
def device(communicator):
    return communicator.device


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 4)

    def forward(self, input_ids, batch):
        total = (self.table(input_ids) * batch["x"]).sum()
        batch["x"].zero_()
        return total


def refusal(call, call_again=None):
    """Returns the message of the error that this call raises, or on a GPU the next one."""
    with pytest.raises(df.DistfuseError) as caught:
        call().sum().item()
        assert df.Communicator.instance().device.type == "cuda"
        (call_again or call)()
    return str(caught.value)


@pytest.mark.mpi
def test_arguments_are_checked_on_every_call(mesh_of, device):
    mesh = mesh_of(dp=2)
    model = df.parallelize(Scores().to(device), inputs={"input_ids": mesh.sharding("dp", None)})
    tokens, x = torch.arange(12, device=device).view(4, 3), torch.randn(4, 3, 4, device=device)
    rank = mesh.coordinate("dp")

    @torch.no_grad()
    def call(tokens=tokens, x=x):
        return model(tokens, batch={"x": x.clone()})

    call(), call(x=x * (1 + 2e-7 * rank))
    message = refusal(lambda: call(tokens + rank * (tokens == 7)), call)
    assert "input_ids: rank 0 against rank 1" in message and "from_local" in message
    assert "input_ids" in refusal(lambda: call(tokens.roll(rank, 0)), call)
    assert "batch['x']" in refusal(lambda: call(x=x.roll(rank, 0) * 1e-12), call)
    call()


@pytest.mark.mpi
@pytest.mark.parametrize(("dp", "tp"), [(2, 1), (2, 2)])
@pytest.mark.parametrize("name", ["0.weight", "2.bias", "count"])
def test_replicas_that_drift_are_named(name, dp, tp, mesh_of, device, communicator):
    mesh, model, x = mesh_of(dp, tp), mlp().to(device), torch.randn(4, 8, device=device)
    model.register_buffer("count", torch.zeros((), dtype=torch.int64, device=device))
    df.parallelize(model, column_then_row(mesh), inputs=rows(mesh))
    for parameter in model.parameters():
        parameter.detach().to_local().mul_(1 + 1e-6 * mesh.coordinate("dp"))
    model(x), model(x)
    if communicator.rank() == (last := dp * tp - 1):
        value = model.state_dict()[name]
        (value if name == "count" else value.to_local()).add_(1)
    message = refusal(lambda: model(x))
    assert f"{name}: rank {tp - 1 if name == '0.weight' else 0} against rank {last}." in message


def test_the_rota_reads_every_element_and_few_at_a_time():
    sizes = [9_000_001, 0, 1, *[300_000] * 100, *[64] * 3000]
    state = {str(k): torch.zeros(n, dtype=torch.uint8) for k, n in enumerate(sizes)}
    rota = RoundRobin(df.DeviceMesh([0, 1]))
    for _ in range(MAX_TURNS):
        pieces = [piece.local.fill_(1) for piece in rota.next_turn(state)]
        assert sum(x.numel() for x in pieces) < sum(sizes) / 60 and len(pieces) <= 32
    assert all(x.all() for x in state.values())


def test_the_last_call_of_a_simulated_job_is_checked(device):
    def script():
        check, rank = ReplicaCheck(df.DeviceMesh([2, 0, 1])), df.Communicator.instance().rank()
        for step in range(4):
            with check.around_call({"x": torch.ones(step, device=device)}, dict):
                pass
        with check.around_call({"x": torch.full([3], rank // 2, device=device)}, dict):
            pass

    with pytest.raises(df.DistfuseError, match="x: rank 2 against ranks 0, 1"):
        df.simulate(script, ranks=3, device=device)


@pytest.mark.gpu
@pytest.mark.mpi
def test_a_warm_check_does_not_wait_for_the_gpu_and_stays_out_of_graphs(mesh_of, device):
    check, x = ReplicaCheck(mesh_of(dp=2)), torch.ones(5, device=device)

    def call():
        with check.around_call({"x": x}, lambda: {"buffer": x}):
            return x * 2

    call(), call(), call()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        call()
    torch.cuda._sleep(2 * 10**9)
    (slept := torch.cuda.Event()).record()
    call(), call(), call()
    assert not slept.query()
