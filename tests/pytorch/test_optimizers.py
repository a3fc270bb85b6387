"""An optimiser's step under `torch.compile`, against eager PyTorch in float64."""

import copy
import functools
import random
import weakref

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import distfuse as df
from distfuse.pytorch.optim import recorder
from tests.support import widened, work_in

SHAPES = [(7, 5), (5,), (), (3, 2, 4), (7, 5), (0, 3)]
OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "Adam": functools.partial(optim.Adam, weight_decay=0.1, amsgrad=True, maximize=True),
    "SGD": functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1, nesterov=True),
}


def twins(shapes, device, dtype=torch.float32):
    ours = [nn.Parameter(torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    return ours, [nn.Parameter(widened(x.detach()).clone()) for x in ours]


def give_gradients(ours, theirs, missing=()):
    """Some elements are zero, as an embedding's are."""
    for k, (x, y) in enumerate(zip(ours, theirs)):
        gradient = torch.randn_like(x) * (torch.rand(x.shape, device=x.device) < 0.8)
        x.grad, y.grad = (None, None) if k in missing else (gradient, widened(gradient).clone())


def assert_follows(ours, theirs, tolerance=2e-5):
    for x, y in zip(ours, theirs, strict=True):
        torch.testing.assert_close(widened(x.detach()), y.detach(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_schedule_compiles_nothing_again(compile, real_device, name, foreach):
    def set_up(xs):
        groups = [{"params": xs[:4]}, {"params": xs[4:], "weight_decay": 0}]
        optimizer = OPTIMIZERS[name](groups, lr=0.1, foreach=foreach)
        cycle = optim.lr_scheduler.CyclicLR(optimizer, 0, 0.1, 7)  # of the momentum too
        return optimizer, cycle

    ours, theirs = twins(SHAPES, real_device)
    (optimizer, schedule), (reference, its_schedule) = set_up(ours), set_up(theirs)
    step = compile(optimizer.step)
    for number in range(30):
        if number == 2:
            planned = len(step.plans)
        give_gradients(ours, theirs)
        step(), schedule.step(), reference.step(), its_schedule.step()
    assert_follows(ours, theirs)
    assert len(step.plans) == planned
    assert [*map(work_in, step.plans[-2:])] == [["Launch"]] * 2
    assert optimizer.state_dict()["param_groups"] == reference.state_dict()["param_groups"]


def test_generated_kernels_take_mixed_types_and_layouts(compile, device):
    ours, theirs = twins([(9, 20), (33,), (4, 6), (130,)], device)
    ours[2].data = ours[2].data.T.contiguous().T
    ours[3].data = ours[3].data.bfloat16()
    optimizer, reference = (optim.AdamW(xs, lr=torch.tensor(0.125)) for xs in (ours, theirs))
    step = compile(optimizer.step)
    for _ in range(3):
        give_gradients(ours, theirs)
        step(), reference.step()
    assert_follows(ours[:3], theirs[:3])
    assert_follows(ours[3:], theirs[3:], 2e-2)
    assert len(step.plans) == 2 and torch.is_tensor(optimizer.param_groups[0]["lr"])


@pytest.mark.gpu
def test_a_capturable_step_replays_from_a_cuda_graph(compile):
    ours, theirs = twins(SHAPES, "cuda")
    rate = torch.tensor(0.1, device="cuda")
    step = compile(optim.AdamW(ours, lr=rate, capturable=True).step)
    reference = optim.AdamW(theirs, lr=0.1)
    give_gradients(ours, theirs)
    step(), reference.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for reference.param_groups[0]["lr"] in (0.05, 0.02):
        rate.fill_(reference.param_groups[0]["lr"])
        graph.replay(), reference.step()
    assert_follows(ours, theirs, 1e-4)  # A capturable step counts in float32.


def test_missing_gradients_and_resuming(compile):
    ours, theirs = twins([(4, 3)] * 7 + [(3,)] * 3, "cpu")
    optimizer, reference = optim.AdamW(ours, lr=0.1), optim.AdamW(theirs, lr=0.1)
    step, draw = compile(optimizer.step), random.Random(0)
    for number in range(40):
        if number == 30:
            assert len(step.plans) <= 7  # two sets of gradients, and 1, 2 or 4 tensors of a shape
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), optim.AdamW(ours)
            optimizer.load_state_dict(saved)
            step = compile(optimizer.step)
        give_gradients(ours, theirs, draw.sample(range(10), draw.randrange(11)))
        optimizer.step() if number % 7 == 6 else step()
        reference.step()
    assert_follows(ours, theirs)
    for x, y in zip(ours, theirs):
        assert_follows(optimizer.state[x].values(), map(widened, reference.state[y].values()))


def test_like_parameters_are_recorded_as_one(compile, monkeypatch):
    ours, theirs = twins(SHAPES[2:], "cpu")
    optimizer, reference = (optim.SGD(xs, 0.1, 0.9, nesterov=True) for xs in (ours, theirs))
    step, seen, layout_of = compile(optimizer.step), [], recorder.layout_of
    monkeypatch.setattr(recorder, "layout_of", lambda x: seen.append(x.shape) or layout_of(x))
    for _ in range(3):
        seen.clear()
        give_gradients(ours, theirs)
        step(), reference.step()
    assert {*seen} == {SHAPES[3]}
    assert_follows(ours, theirs)


def test_every_other_optimizer_of_pytorchs_is_right(compile):
    names = "Adadelta Adafactor Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop"
    fused = functools.partial(optim.AdamW, fused=True)
    for kind in (*(getattr(optim, name) for name in names.split()), fused):
        ours, theirs = twins(SHAPES[:3], "cpu", torch.float64)
        step, reference = compile(kind(ours, lr=0.1).step), kind(theirs, lr=0.1)
        for _ in range(7):
            give_gradients(ours, theirs)
            step(), reference.step()
        assert_follows(ours, theirs, 1e-7)


def test_complex_and_sparse_gradients_are_right(compile):
    ours = [nn.Parameter(torch.randn(4, 2, dtype=x)) for x in (torch.cdouble, torch.double)]
    theirs = copy.deepcopy(ours)
    for kind, sparse in ((optim.Adam, False), (OPTIMIZERS["SGD"], False), (optim.Adagrad, True)):
        step, reference = compile(kind(ours, lr=0.1).step), kind(theirs, lr=0.1)
        for _ in range(3):
            give_gradients(ours, theirs)
            for x in (ours[1], theirs[1]) if sparse else ():
                x.grad = x.grad.to_sparse(1)
            step(), reference.step()
        assert_follows(ours, theirs, 1e-9)


def test_a_step_lets_go_of_the_gradients_memory(compile):
    ours, theirs = twins(SHAPES[:2], "cpu")
    optimizer = optim.AdamW(ours)
    give_gradients(ours, theirs)
    gradient, step = weakref.ref(ours[0].grad), compile(optimizer.step)
    step(), optimizer.zero_grad()
    assert gradient() is None


def test_parameters_that_share_memory_get_both_updates(compile):
    ours, theirs = twins([(4, 3)] * 2, "cpu")
    for first, second in (ours, theirs):
        second.data = first.data
    give_gradients(ours, theirs)
    compile(optim.AdamW(ours, lr=0.1).step)(), optim.AdamW(theirs, lr=0.1).step()
    assert_follows(ours, theirs)


def test_a_gradient_that_is_a_parameters_memory_sees_its_update(compile):
    ours, theirs = twins([(4, 3)] * 2, "cpu")
    give_gradients(ours, theirs)
    for first, second in (ours, theirs):
        second.grad = first.detach()
    compile(optim.SGD(ours, lr=0.5).step)(), optim.SGD(theirs, lr=0.5).step()
    assert_follows(ours, theirs)


def test_hooks_see_the_step_done_and_a_closure_gives_the_loss(compile):
    x, seen = nn.Parameter(torch.ones(3)), []
    optimizer = optim.SGD([x], lr=0.25)
    optimizer.register_step_pre_hook(lambda *_: seen.append(x[0].item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(x[0].item()))

    def closure():
        (loss := x.square().sum()).backward()
        return loss

    stale = x.square().sum()
    step = compile(optimizer.step)
    assert step(closure) == 3 and seen == [1, 0.5]
    assert len(step.plans) == 3  # the closure's two passes, and the update
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_dynamo_still_captures_other_optimizers_and_for_other_backends(compile):
    class Own(optim.Optimizer):
        @torch.no_grad()
        def step(self):
            xs = self.param_groups[0]["params"]
            torch._foreach_lerp_(xs, torch._foreach_sign([x.grad for x in xs]), 0.75)
            torch._foreach_addcdiv_(xs, xs, torch._foreach_add(torch._foreach_abs(xs), 2), [1, -2])

    ours, theirs = twins(SHAPES[:2], "cpu")
    graphs = []
    steps = compile(optim.SGD(ours).step), compile(Own(ours, {}).step)
    other = torch.compile(optim.SGD(ours).step, backend=lambda g, _: graphs.append(g) or g)
    for step, kind in zip((*steps, other) * 2, (optim.SGD, Own, optim.SGD) * 2):
        give_gradients(ours, theirs)
        step(), kind(theirs, **{"defaults": {}} if kind is Own else {}).step()
    assert_follows(ours, theirs)
    assert graphs and [*map(work_in, steps[1].plans)] == [["Launch"]]


def test_many_parameters_take_few_launches_and_fewer_plans(compile):
    ours, _ = twins([(8, 8), (8,)] * 160, "cpu")
    step = compile(optim.AdamW(ours).step)
    for x in ours:
        x.grad = torch.ones_like(x)
    step()
    assert [*map(work_in, step.plans)] == [["Launch"]] * 2


@pytest.mark.mpi
def test_clipping_and_a_step_on_uneven_shards(compile, communicator):
    mesh, device = df.DeviceMesh([*range(communicator.size())], ["dp"]), communicator.device
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 1), nn.LayerNorm(1)).to(device)
    theirs = [nn.Parameter(widened(x.detach())) for x in model.parameters()]
    rows = mesh.sharding("dp", None)
    ours = [*df.parallelize(model, {"[01].weight": rows}).parameters()]
    optimizer, reference = (optim.AdamW(xs, lr=0.1) for xs in (ours, theirs))

    def clip_and_step(xs, optimizer):
        norm = clip_grad_norm_(xs, 1.0)
        optimizer.step()
        return norm

    step = compile(functools.partial(clip_and_step, ours, optimizer))
    for number in range(6):
        for x, y in zip(ours, theirs):
            y.grad, x.grad = torch.randn_like(y), torch.empty_like(x)
            x.grad.copy_(y.grad.to(device))
        for x in (optimizer, reference):
            x.param_groups[0]["lr"] = 0.02 * number
        assert_follows([step().full_tensor()], [clip_and_step(theirs, reference)])
    assert_follows([x.full_tensor() for x in ours], theirs)
    work = [kind for plan in step.plans for kind in work_in(plan)]
    assert work.count("AllReduce") == 1 and work.count("Launch") <= 6
