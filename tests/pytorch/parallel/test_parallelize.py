"""What `parallelize` promises, on small modules."""

import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfuse as df
from benchmarks.traffic import group_calls
from tests.pytorch.models import assert_same_gradients, column_then_row, mlp, whole
from tests.pytorch.modules import Function, check_step, rows, with_reference
from tests.support import assert_matches, widened, work_in

pytestmark = pytest.mark.mpi


@pytest.fixture
def device(communicator):
    return communicator.device


@pytest.mark.parametrize("from_local", [False, True])
def test_a_gradient_is_summed_once(from_local, mesh_of, device):
    mesh, x = mesh_of(dp=2), torch.tensor([1.0, 2, 3, 4], device=device)
    model = Function(lambda x, w: (w * x).sum(), w=torch.tensor(1.0)).to(device)
    df.parallelize(model, inputs={"x": (split := mesh.sharding("dp"))})
    model(df.from_local(x.chunk(2)[mesh.coordinate("dp")], split) if from_local else x).backward()
    assert model.w.grad.to_local().item() == 10
    assert whole(nn.utils.clip_grad_norm_(model.parameters(), 100)).item() == 10


@pytest.mark.parametrize(("dp", "tp"), [(2, 1), (1, 2), (2, 2)])
def test_optimisers_and_clipping(dp, tp, mesh_of, device):
    mesh, (model, reference) = mesh_of(dp, tp), with_reference(mlp(), device)
    df.parallelize(model, column_then_row(mesh), inputs=rows(mesh), fully_shard="dp")
    for options in ({"fused": True}, {"foreach": True}, {}):
        reference.load_state_dict(df.full_state_dict(model))  # so that errors do not add up
        optimizers = [
            torch.optim.AdamW(m.parameters(), 0.01, **options) for m in (model, reference)
        ]
        for count in (4, 4, 5, 1):  # a new shape is traced again
            check_step(model, reference, torch.randn(count, 8, device=device))
            norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.5) for m in (model, reference)]
            assert_matches([whole(norms[0])], norms[1])
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_matches(df.full_state_dict(model).values(), [*reference.state_dict().values()])


def test_a_checkpoint_opens_on_another_mesh(mesh_of, device, mpi_tmp_path):
    saved, reference = with_reference(mlp(), device)
    df.parallelize(saved, column_then_row(mesh_of(tp=2)))
    dcp.save(saved.state_dict(), checkpoint_id=mpi_tmp_path)
    loaded = df.parallelize(mlp().to(device), inputs=rows(mesh_of(dp=2)), fully_shard="dp")
    dcp.load(loaded.state_dict(), checkpoint_id=mpi_tmp_path)
    check_step(loaded, reference, torch.randn(4, 8, device=device))


def test_every_rank_gets_the_first_ones_weights(mesh_of, device):
    mesh, expected = mesh_of(dp=2), mlp().state_dict()
    torch.manual_seed(mesh.coordinate("dp"))
    model = df.parallelize(mlp().to(device), inputs=rows(mesh))
    torch.testing.assert_close(df.full_state_dict(model), expected, rtol=0, atol=0)


def test_gradients_are_summed_in_the_type_that_is_asked_for(mesh_of, device):
    mesh = mesh_of(dp=2)
    model = Function(lambda x, w: (w * x).float().sum(), w=torch.ones(3)).to(device).bfloat16()
    df.parallelize(model, inputs={"x": mesh.sharding("dp", None)}, reduce_dtype=torch.float32)
    loss = model(torch.tensor([[256.0] * 3, [1] * 3, [-256] * 3, [1] * 3]).to(device).bfloat16())
    with group_calls() as calls:
        loss.backward()
    assert calls == [("all_reduce", 3 * 4)]
    assert model.w.grad.to_local().tolist() == [2, 2, 2]
    assert model.w.grad.dtype is torch.bfloat16


def test_sums_overlap_the_backward_pass_and_small_ones_are_bucketed(mesh_of, device):
    mesh, model = mesh_of(dp=2), nn.Sequential(*(nn.Linear(640, 640) for _ in range(4)))
    df.parallelize(model.to(device), inputs=rows(mesh))
    model(torch.randn(4, 640, device=device)).sum().backward()
    steps = work_in(model.explain().partition("backward:")[2])
    matmuls = [k for k, step in enumerate(steps) if step in ("Matmul", "Linear")]
    sums = [k for k, step in enumerate(steps) if step in ("AllReduce", "Coalesced")]
    assert sums[0] < matmuls[2] and len(sums) <= 5, model.explain()


def test_modes_are_traced_apart(mesh_of, device):
    mesh = mesh_of(tp=2)
    model, reference = with_reference(mlp(nn.Dropout(0.5)), device)
    df.parallelize(model, column_then_row(mesh))
    x = torch.randn(4, 8, device=device)
    assert not torch.equal(model(x), model(x))
    check_step(model.eval(), reference.eval(), x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = model(x)
            assert not y.requires_grad
            assert_matches([y], reference(widened(x)))
    with torch.autocast(device.type, torch.bfloat16):
        assert model(x).dtype is torch.bfloat16


def test_a_checkpointed_region_draws_the_same_mask(mesh_of, device):
    def dropped(x, w):
        region = lambda w: nn.functional.dropout((w * x).T, 0.5).T  # noqa: E731
        return checkpoint(region, w, use_reentrant=False)

    mesh, model = mesh_of(tp=2), Function(dropped, w=torch.ones(16, 8)).to(device)
    df.parallelize(model, {"w": mesh.sharding("tp", None)})
    y = model(torch.ones(16, 8, device=device))
    y.sum().backward()
    assert torch.equal(model.w.grad.full_tensor(), y) and 0.5 < y.mean() < 1.5


@torch.library.custom_op("distfuse_tests::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


running_sum.register_fake(torch.empty_like)
running_sum.register_autograd(lambda ctx, gradient: running_sum(gradient.flip(1)).flip(1))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: running_sum(x),
        lambda x: x + x.diagonal()[:, None],
        lambda x: x.masked_fill(x > 0.3, 2),
    ],
    ids=["custom", "diagonal", "masked_fill"],
)
def test_any_op_between_sharded_layers(between, mesh_of, device):
    mesh, (model, reference) = mesh_of(tp=2), with_reference(mlp(Function(between)), device)
    df.parallelize(model, column_then_row(mesh))
    check_step(model, reference, x := torch.randn(4, 8, device=device))
    if "running_sum" in between.__code__.co_names:
        assert work_in(model.explain()).count("AllGather") and "running_sum" in model.explain()
    with torch.inference_mode():
        assert_matches([model(x)], reference(widened(x)))


def test_frozen_parameters_and_gradients_of_inputs(mesh_of, device):
    mesh, (model, reference) = mesh_of(dp=2), with_reference(mlp(), device)
    for m in (model, reference):
        m[0].requires_grad_(False)
    df.parallelize(model, inputs=rows(mesh), fully_shard="dp")
    x = torch.randn(5, 8, device=device, requires_grad=True)
    wide = widened(x.detach()).requires_grad_()
    for m, argument in ((model, x), (reference, wide)):
        m(argument).square().sum().backward()
    assert_same_gradients(model, reference)
    assert_matches([x.grad], wide.grad)


def test_a_branch_on_data_is_a_graph_break(mesh_of, device):
    model = Function(lambda x, w: x * w if (x * w).sum() > 0 else x - w, w=torch.ones(4))
    line = inspect.currentframe().f_lineno - 1
    model, reference = with_reference(model, device)
    df.parallelize(model, {"w": mesh_of(tp=2).sharding("tp")})
    for sign in (1, -1):
        check_step(model, reference, torch.full((4,), 2.0 * sign, device=device))
    assert f"graph break at test_parallelize.py:{line}" in model.explain()


def test_bad_annotations_are_refused_and_change_nothing(mesh_of, device):
    mesh, model = mesh_of(tp=2), mlp().to(device)
    model.tied, before = nn.Linear(8, 16), model[0].weight
    model.tied.weight = before
    by_row, by_column = mesh.sharding("tp", None), mesh.sharding(None, "tp")
    for options, message in [
        ({"shardings": {"tied.wieght": by_row}}, r"no parameter. The nearest are \['tied.weight'"),
        ({"inputs": {"inputs": by_row}}, r"no argument of forward. The nearest are \['input'"),
        ({"activations": {"tide": by_row}}, r"no submodule. The nearest are \['tied'"),
        ({"shardings": {"0.bias": by_row}}, r"0.bias has the shape \[16\]"),
        ({"shardings": {"0.weight": by_row, "tied.weight": by_column}}, "are one parameter"),
        ({"shardings": {"0.weight": by_row}, "fully_shard": "data"}, "data"),
        ({"fully_shard": "dp"}, "shardings that name one mesh"),
    ]:
        with pytest.raises(df.DistfuseError, match=message):
            df.parallelize(model, **options)
    assert model[0].weight is before and type(model) is nn.Sequential


def test_a_checkpointed_block_saves_only_its_input(mesh_of, device):
    def saved_elements(call):
        model, sizes = Function(lambda x, *weights: call(model.block, x).sum()), []
        model.block = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8))
        df.parallelize(model.to(device), inputs={"x": mesh.sharding("dp", None)})
        model(x := torch.ones(512, 8, device=device))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), print):
            model(x)
        return sum(sizes)

    mesh, hidden = mesh_of(dp=2), 256 * 256
    assert saved_elements(lambda block, x: block(x)) > hidden
    assert saved_elements(lambda block, x: checkpoint(block, x, use_reentrant=False)) < hidden / 4


def test_a_router_keeps_its_tokens_sharded(mesh_of, device):
    def router(x, w):
        weights, experts = (x * w).topk(3)
        counts = torch.histc(experts.int() if x.is_cuda else experts.float(), 8, 0, 8)
        return weights.cumsum(1) * weights.sort(1).values * counts[experts]

    mesh, (model, reference) = (
        mesh_of(dp=2),
        with_reference(Function(router, w=torch.randn(8)), device),
    )
    df.parallelize(model, {}, inputs={"x": mesh.sharding("dp", None)})
    check_step(model, reference, torch.randn(5, 8, device=device))
    assert "AllGather" not in work_in(model.explain())
