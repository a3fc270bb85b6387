"""What a script does to parameters and gradients between steps has the effect it has in eager."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, parallel
from torch.nn import init
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import distfuse as df
from tests.pytorch import models
from tests.pytorch.modules import Function, check_step, with_reference

pytestmark = pytest.mark.mpi


@pytest.fixture
def device(communicator):
    return communicator.device


@pytest.fixture
def grid(communicator):
    """Two axes where there are four ranks, and otherwise a second axis of one rank."""
    ranks = torch.arange(communicator.size())
    return df.DeviceMesh(ranks.view(2, 2) if len(ranks) == 4 else ranks[:, None], ("a", "b"))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def plain(x, dtype=None):
    """Returns a plain tensor of the shape of `x`, from the rank's own generator."""
    return torch.randn(x.shape, device=x.device, dtype=dtype)


def indices(x, *values):
    return torch.tensor(values, device=x.device)


def assign(x, name, value):
    setattr(x, name, value)


def put(x, index, value):
    x[index] = value


def swap_and_restore(p):
    backup, p.data = p.data, plain(p)
    swapped = p.mul_(2).clone()
    p.data = backup
    return swapped


def views_that_outlive_a_write(p):
    row, column, flat = p[-1], p[:, 0], p.view(-1)
    p.mul_(2)
    row.add_(1), column.mul_(3), flat[1:3].neg_()
    torch._foreach_add_([p], 1.0)
    return [row.clone(), column.sum(), flat[-2:]]


def a_saved_view(p):
    torch.save(view := p.as_strided((2,), (1,), 1), file := io.BytesIO())
    copied = copy.deepcopy(view)
    p.zero_()
    return [copied, torch.load(io.BytesIO(file.getvalue()), weights_only=False)]


def rebound_view(p):
    row = p[0]
    row.data = plain(row)
    return row.mul_(2)


@torch.inference_mode()
def in_inference_mode(p):
    p[:3].zero_(), p.chunk(2, 1)[1][0].fill_(2), p.narrow(1, 1, 1).add_(3), p.T[-1].neg_()
    p.reshape(-1)[1], p[:, :2].T.reshape(-1)[0] = 9, 7  # The second writes to a copy, or to a row.
    return p[-1].to(torch.float64)


def into_a_plain_parameter(p):
    q = nn.Parameter(plain(p))
    q.data = p.data[-1:].clone()
    return q


HABITS = [
    in_inference_mode,
    into_a_plain_parameter,
    lambda p: [p.sum() + 1, p.sum().add_(1), p.norm().pow_(2), p.mean().clamp_(min=0.1)],
    lambda p: [p.norm() * -2, p.norm() + p.grad.norm(), p.max().neg(), p.sum(0).fill_(1)],
    lambda p: [(x := p.sum(0), x.data.clamp_(0, 1))[0], p.mean(0).cumsum_(0)],
    lambda p: p.fill_(p.sum()).copy_(p.grad.sum(0)),
    lambda p: assign(p, "data", p.data - 0.5 * p.grad),
    lambda p: assign(p, "data", plain(p)),
    lambda p: assign(p, "data", plain(p, torch.float64)),
    lambda p: assign(p, "data", p.data.half()),
    lambda p: assign(p, "data", torch.cat([p.data, plain(p)[:1]])),
    lambda p: assign(p, "data", p.data.T),
    lambda p: assign(p, "data", p.data[-1:]),
    lambda p: assign(p.grad, "data", p.grad.data.clamp(-0.1, 0.1)),
    lambda p: assign(p, "grad", plain(p)),
    lambda p: assign(p, "grad", p.grad.flip(0, 1)),
    lambda p: vector_to_parameters(parameters_to_vector([p, p.grad]).flip(0), [p, p.grad]),
    swap_and_restore,
    lambda p: p.set_(plain(p)),
    lambda p: p.data.copy_(plain(p)),
    lambda p: p.copy_(nn.Parameter(plain(p)[0])),
    lambda p: p.mul_(plain(p) > 0),
    lambda p: p.lerp_(plain(p), 0.25),
    lambda p: p.masked_fill_(plain(p) > 0, 2),
    lambda p: torch.zeros(p.shape, device=p.device).add_(p, alpha=2),
    lambda p: torch.zeros((), device=p.device).add_(p.norm()),
    lambda p: torch.where(plain(p) > 0, p, p.grad),
    lambda p: torch.add(p.grad.flip(0), plain(p), out=p.data),
    lambda p: torch.add(p.grad, p, out=p.data),
    lambda p: put(p.data, -1, plain(p)[0]),
    lambda p: put(p, (0, 1), 5),
    lambda p: put(p, (slice(None), None, slice(1, None, 2)), 5),
    lambda p: put(p, plain(p) > 0, 0),
    lambda p: put(p, p < 0, 0),
    lambda p: put(p.grad, [0, -1], 0),
    lambda p: put(p.grad, (..., indices(p, 2, 0)), plain(p)[:, :2]),
    lambda p: put(p.view(-1), -2, 7),
    lambda p: put(p.data.flatten(), slice(1, -1), 7),
    lambda p: put(p, 0, p.grad[-1]),
    lambda p: p.data[:3].zero_(),
    lambda p: p[1:1].zero_(),
    lambda p: p[-1].data.fill_(0),
    lambda p: p[-1].detach().sqrt_(),
    lambda p: [x.fill_(k) for k, x in enumerate(p.chunk(3, 1))],
    lambda p: [x.mul_(k) for k, x in enumerate(p)],
    lambda p: p.narrow(1, 1, 2).t()[1].add_(1),
    lambda p: p.diagonal().fill_(1),
    lambda p: p.T[1:].mul_(2),
    lambda p: p[:, 1:].fill_diagonal_(4),
    lambda p: p.unfold(1, 2, 2)[..., 0].zero_(),
    lambda p: p[-1].view(torch.int16)[1::2].zero_(),
    lambda p: p[None].expand(2, -1, -1)[1, -1] * 1,
    lambda p: p.data.t_()[0].zero_(),
    lambda p: p.data.as_strided_((2,), (1,), 1).zero_(),
    lambda p: p.data.unsqueeze_(0)[0, -1].zero_(),
    lambda p: torch._foreach_mul_([p[:, 0], p[:, 1]], 2.0),
    views_that_outlive_a_write,
    a_saved_view,
    rebound_view,
    lambda p: p.index_fill_(1, indices(p, 0, 2), 3),
    lambda p: p.index_add_(0, indices(p, 0), plain(p)[:1]),
    lambda p: p.scatter_(1, p.argmax(1, keepdim=True), 0),
    lambda p: p.triu_(),
    lambda p: p.cumsum_(0),
    lambda p: p.renorm_(2, 0, 0.5),
    lambda p: p.div_(p.norm(dim=0, keepdim=True)),
    lambda p: p.sub_(p.mean()).div_(p.std()),
    lambda p: p.addmm_(p.grad @ p.T, p.grad),
    lambda p: torch.tensor([p.sum().item(), p.norm().item(), p[0, -1].item(), bool((p > 1).any())]),
    lambda p: [p.mean(0), p.var(1), p.median(), p.abs().flatten().kthvalue(2).values, p.prod()],
    lambda p: [p[p > 0], p.count_nonzero(), (p > -9).all(), *p.topk(2), *p.aminmax()],
    lambda p: [p.max(), p.amin(0), p.argmax(), *p.max(0), p.norm(math.inf), p.norm(-1)],
    lambda p: [torch.equal(p, p.grad), torch.allclose(p, whole(p)), torch.equal(p, whole(p))],
    lambda p: p.add_(torch.randn_like(p)),
    lambda p: p.mul_(torch.bernoulli(p.sigmoid())),
    lambda p: p[-1].normal_(),
    lambda p: p.exponential_(generator=torch.Generator(p.device).manual_seed(torch.initial_seed())),
    lambda p: init.constant_(p, 3),
    lambda p: init.sparse_(p, 0.5),
    lambda p: init.trunc_normal_(p, a=-1, b=1),
    lambda p: init.trunc_normal_(p, a=0, b=0.5),
    lambda p: init.dirac_(p[..., None]),
    *(init.eye_, init.orthogonal_, init.uniform_, init.normal_, init.zeros_, init.ones_),
    *(init.xavier_uniform_, init.xavier_normal_, init.kaiming_uniform_, init.kaiming_normal_),
]


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 8), ("a", None)),
        ((4, 8), ("b", "a")),
        ((5, 3), (("a", "b"), None)),
        ((5, 3), (None, "a")),
        ((1, 3), ("a", "b")),
        ((4, 3), (None, None)),
    ],
    ids=str,
)
@pytest.mark.slow(ranks=4)
def test_habits_act_as_in_eager_with_the_first_ranks_seed(shape, axes, grid, communicator, device):
    weight, gradient = torch.randn(2, *shape, device=device)
    sharding, failures = grid.sharding(*axes), []
    model = df.parallelize(Function(None, w=weight.clone()), {"w": sharding})
    for number, habit in enumerate(HABITS):
        ours, theirs = copy.deepcopy(model.w), nn.Parameter(weight.clone())
        found = []
        for p, seed in ((theirs, number), (ours, number + 1000 * communicator.rank())):
            p.grad = gradient.clone()
            torch.manual_seed(seed)
            with torch.no_grad():
                result = habit(p)
                results = result if isinstance(result, list) else [result]
                found.append([whole(x) for x in (p, p.grad, *results)])
                found[-1] = [x.clone() if torch.is_tensor(x) else x for x in found[-1]]
        try:
            torch.testing.assert_close(found[1], found[0], equal_nan=True)
            for x in (ours, ours.grad):
                assert type(x) is DTensor and df.from_dtensor(x).sharding == sharding
        except AssertionError as error:
            failures.append(f"line {habit.__code__.co_firstlineno}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("fully_shard", [None, "dp"])
def test_the_next_call_sees_what_was_assigned(fully_shard, mesh_of, device):
    mesh, (model, reference) = mesh_of(dp=2), with_reference(models.mlp(), device)
    df.parallelize(model, inputs={"input": mesh.sharding("dp", None)}, fully_shard=fully_shard)
    x = torch.randn(4, 8, device=device)
    for _ in range(2):
        check_step(model, reference, x)
        for m in (model, reference):
            for p in m.parameters():
                p.data, p.grad = p.data - 0.01 * p.grad, None
            m[0].weight.data[1:3] = 0.5
    reference.load_state_dict(df.full_state_dict(model))
    check_step(model.double(), reference, x.double())


def test_reset_parameters_gives_eagers_values(grid, device):
    def build():
        layers = nn.Embedding(5, 4, padding_idx=3), nn.MultiheadAttention(4, 2), nn.LSTM(4, 3)
        return nn.Sequential(*layers, nn.Conv2d(2, 3, 1), nn.LayerNorm(4)).to(device)

    def reset(module):
        for name in ("reset_parameters", "_reset_parameters"):
            getattr(module, name, lambda: None)()

    model, reference = build(), build()
    df.parallelize(model, {"0.weight": grid.sharding(None, "b")}, fully_shard="a")
    for m in (model, reference):
        torch.manual_seed(1)
        m.apply(reset)
    torch.testing.assert_close(df.full_state_dict(model), reference.cpu().state_dict())


@pytest.mark.parametrize("tied", [False, True])
def test_a_transformers_model_is_initialised_again_and_resized(tied, mesh_of, device):
    options = {"num_hidden_layers": 1, "tie_word_embeddings": tied, "pad_token_id": 1}
    mesh, model = mesh_of(dp=2), models.llama(**options).to(device)
    reference, size = copy.deepcopy(model), model.config.vocab_size + 3
    df.parallelize(model, inputs={"input_ids": mesh.sharding("dp", None)}, fully_shard="dp")
    for m in (model, reference):
        torch.manual_seed(1)
        m.apply(m._init_weights)
        m.resize_token_embeddings(size, mean_resizing=tied)
    embedding = model.get_input_embeddings().weight
    assert len(embedding) == size and embedding.to_local().numel() < embedding.numel()
    tokens = torch.arange(size - 8, size, device=device).view(2, 4)
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits.clone(), reference(tokens).logits)
    torch.testing.assert_close(df.full_state_dict(model), reference.cpu().state_dict())


def test_replicated_parameters_may_be_views_of_one_buffer(grid, device):
    model = df.parallelize(nn.Linear(3, 2, device=device), {"bias": grid.sharding(None)})
    vector_to_parameters(buffer := torch.ones(8, device=device), model.parameters())
    buffer.mul_(2), model.bias.data.add_(1)
    assert whole(parameters_to_vector(model.parameters())).tolist() == buffer.tolist()
    assert buffer.tolist() == [2] * 6 + [3] * 2


def test_dynamo_still_traces_data_and_gradients(grid, device):
    def step(p):
        p.data.sub_(p.grad)
        return p.data * 2

    model = Function(None, w=torch.ones(4, 3, device=device))
    ours = df.parallelize(model, {"w": grid.sharding("a", None)}).w
    for p in (ours, nn.Parameter(torch.ones(4, 3, device=device))):
        p.grad = torch.full_like(p, 3)
        assert whole(torch.compile(step, backend="eager", fullgraph=True)(p)).eq(-4).all()


def test_fsdp2_and_tensor_parallelism_on_the_same_mesh_keep_their_results(grid, device):
    ours = df.parallelize(nn.Linear(2, 2, device=device), {"bias": grid.sharding(None)})
    mesh, x = ours.bias.device_mesh, torch.randn(4, 3, device=device)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 5)).to(device)
    reference = copy.deepcopy(model)
    styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    fsdp.fully_shard(parallel.parallelize_module(model, mesh["b"], styles), mesh=mesh["a"])
    for m in (model, reference):
        optimizer = torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            m(x).square().sum().backward()
            nn.utils.clip_grad_norm_(m.parameters(), 1.0)
            optimizer.step()
    torch.testing.assert_close([*map(whole, model.parameters())], [*reference.parameters()])


def test_a_penalty_on_a_slice_has_eagers_gradient(grid, device):
    weight, mask = torch.randn(2, 5, 3, device=device)
    model = df.parallelize(Function(None, w=weight.clone()), {"w": grid.sharding("a", "b")})
    for p in (model.w, reference := nn.Parameter(weight)):
        (p[1:4].square().sum() + (p * mask).sum()).backward()
    torch.testing.assert_close(whole(model.w.grad), reference.grad)


@pytest.mark.parametrize("first", [(None, None), (None, "b")])
def test_every_rank_skips_a_step_that_overflows_in_one_shard(grid, device, first):
    model = Function(None, **{name: torch.ones(4, 4, device=device) for name in "vw"})
    df.parallelize(model, {"v": grid.sharding(*first), "w": grid.sharding("a", None)})
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scaler = torch.amp.GradScaler(device.type, init_scale=4.0)
    for last, scale in ((math.inf, 2.0), (1.0, 2.0)):
        for p in model.parameters():
            p.grad = torch.ones_like(p) * scaler.scale(torch.ones((), device=device))
        model.w.grad[-1, -1] *= last
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale
    assert not any(whole(p).any() for p in model.parameters())


def test_what_cannot_work_is_refused(grid, device):
    model = Function(None, w=torch.ones(4, 4, device=device))
    p = df.parallelize(model, {"w": grid.sharding("a", None)}).w
    for change in (lambda: p.data.resize_(2, 8), lambda: p.data[:3].t_()):
        with pytest.raises(df.DistfuseError, match="cannot change the shape"):
            change()
    with pytest.raises(df.DistfuseError, match="only the elements"):
        p.data[:, :2].as_strided((3,), (1,))
    with pytest.raises(IndexError, match="out of"):
        p.data[4] = 0
    with pytest.raises(RuntimeError, match="must match"):
        p.data.add_(torch.ones(3, device=device))
    with pytest.raises(RuntimeError, match="a view of a leaf Variable"):
        p[:3].zero_()
    assert whole(p).eq(1).all()
