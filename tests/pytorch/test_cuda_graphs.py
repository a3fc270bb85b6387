"""`mode="reduce-overhead"` and `cuda_graphs=True`. On a CPU, a mock stands in for the graph."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distfuse as df
from distfuse.runtime.jit import captured_call, cuda_graphs
from distfuse.runtime.tensor.distributed_tensor import local_of
from tests.pytorch import models
from tests.support import define


def at_its_address(x):
    """Returns a tensor that, like a graph's kernel, knows only the address and owns nothing."""
    if not isinstance(x, torch.Tensor):
        return x
    own = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), x.device, own.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def whole(x):
    return x.new_empty(0).set_(x.untyped_storage())


def mock_capture(launch, inputs, device):
    before = [(whole(x), whole(x).clone()) for x in inputs if isinstance(x, torch.Tensor)]
    for x, _ in before:  # Some hold nothing yet, and could be indices.
        x.zero_()
    outputs = launch([*map(at_its_address, inputs)])
    for x, elements in before:  # A capture runs nothing.
        x.copy_(elements)
    reads = [*map(at_its_address, inputs)]
    by_address = {x.untyped_storage().data_ptr(): x for x in inputs if isinstance(x, torch.Tensor)}
    writes = []
    for x in map(local_of, outputs):
        if (given := by_address.get(x.untyped_storage().data_ptr())) is not None and x.numel():
            x.set_(given.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        writes.append(whole(at_its_address(x)))

    def replay():
        for target, x in zip(writes, launch([*reads])):
            target.copy_(whole(local_of(x)))

    return replay, outputs


class Counts(list):
    alive = ()  # a weak reference to each graph


@pytest.fixture
def graphs(real_device, monkeypatch):
    """Returns how often each graph that was captured has been replayed."""
    torch.compiler.reset()
    counts, capture = Counts(), captured_call.capture
    if real_device.type == "cpu":
        capture = mock_capture
        monkeypatch.setattr(cuda_graphs, "_stream_of", lambda device: 0)

    def counting(*args):
        (replay, outputs), k = capture(*args), len(counts)
        counts.append(0)

        def counted():
            counts[k] += 1
            replay()

        counts.alive += (weakref.ref(counted),)
        return counted, outputs

    monkeypatch.setattr(captured_call, "capture", counting)
    return counts


def graphed(function):
    return torch.compile(function, backend="distfuse", mode="reduce-overhead")


def network(device):
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4)
    return nn.Sequential(*layers).to(device, torch.float64)


def rows(device, count=6):
    return torch.randn(count, 8, dtype=torch.float64, device=device)


def assert_same_state(model, reference):
    for x, y in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(x.grad, y.grad)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_training_follows_eager_and_no_result_is_overwritten(graphs, real_device):
    model, batches = network(real_device), [rows(real_device) for _ in range(8)]
    reference, held = copy.deepcopy(model), ([], [])
    for module, forward, results in zip((model, reference), (graphed(model), reference), held):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for step, x in enumerate(batches):
            results.append(y := forward(x))
            (y.square().mean() + y.sum()).backward()
            if step % 2 and step < 7:  # So gradients accumulate over two steps.
                optimizer.step()
                results += (p.grad for p in module.parameters())
                optimizer.zero_grad()
    torch.testing.assert_close(*held)
    assert_same_state(model, reference)
    assert graphs == [6, 6]


def test_passes_in_any_order_and_retained_graphs(graphs, real_device):
    model, batches = network(real_device), [rows(real_device) for _ in range(7)]
    reference = copy.deepcopy(model)
    for forward in (graphed(model), reference):
        for x in batches[:4]:
            forward(x).tanh().sum().backward()
        first, second, third = (forward(x).tanh().sum() for x in batches[4:])
        second.backward()
        first.backward(retain_graph=True)
        third.backward()
        first.backward()
    assert_same_state(model, reference)
    assert graphs == [3, 4]


def test_results_are_lent_until_one_is_kept(graphs, real_device, monkeypatch):
    monkeypatch.setattr(captured_call, "_FEW", 0)
    model, addresses = network(real_device), set()
    reference, forward = copy.deepcopy(model), graphed(model)

    def step():
        x = rows(real_device)
        for module, run in ((reference, reference), (model, forward)):
            module.zero_grad()
            (y := run(x)).square().sum().backward()
        assert_same_state(model, reference)
        return y.detach()

    step(), step()
    for _ in range(3):
        addresses.add(step().data_ptr())
        addresses.add(model[0].weight.grad.data_ptr())
    lent = {x.storage.data_ptr() for x in captured_call._LENT.values()}
    assert len(addresses) == 2 and addresses <= lent and graphs == [3, 3]
    kept = step().untyped_storage(), torch.from_dlpack(model[0].weight.grad)
    before = kept[0].cpu().tolist(), kept[1].clone()
    step(), step()
    assert kept[0].cpu().tolist() == before[0] and torch.equal(kept[1], before[1])
    assert graphs == [4, 4, 2, 2]


def test_a_lent_result_may_be_resized_or_passed_back(graphs, real_device, monkeypatch):
    monkeypatch.setattr(captured_call, "_FEW", 0)
    sine, cosine, x = graphed(lambda x: x.sin()), graphed(lambda x: x.cos()), rows(real_device)
    for step in range(5):
        torch.testing.assert_close(y := sine(x + step), (x + step).sin())
        y.untyped_storage().resize_(0)
        del y
    y = x
    for _ in range(6):
        x, y = x.cos(), cosine(y)
    torch.testing.assert_close(y, x)
    assert graphs == [1, 2, 1, 3]


@pytest.mark.gpu
def test_a_replay_waits_for_a_stream_that_still_reads_its_last_result():
    torch.compiler.reset()
    double, side, copies = graphed(lambda x: 2 * x), torch.cuda.Stream(), []
    inputs = [torch.full((1 << 21,), float(k), device="cuda") for k in range(8)]
    for x in inputs:
        y = double(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)  # cycles
            copies.append(y.clone())
        y.record_stream(side)
        del y
    side.synchronize()
    torch.testing.assert_close(copies, [2 * x for x in inputs])


def test_residuals_that_are_never_used_do_not_end_the_replays(graphs, real_device):
    model = network(real_device)
    reference, forward, kept = copy.deepcopy(model), graphed(model), []
    for step in range(12):
        x = rows(real_device)
        for run in (forward, reference):
            kept.append(run(x).square().sum())
            if step != 3:
                kept[-1].backward()
    assert_same_state(model, reference)
    assert graphs == [2, 1, 4, 4]


def test_a_float_that_changes_is_read_by_each_replay(graphs, real_device):
    def function(x, factor):
        return (x * factor).sin() + factor / 2

    compiled, x = graphed(function), rows(real_device).requires_grad_()
    for factor in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6):
        results = [
            (y := f(x, factor), *torch.autograd.grad(y.sum(), x)) for f in (compiled, function)
        ]
        torch.testing.assert_close(*results)
    assert graphs == [3, 3]


def test_a_float_that_follows_from_a_size_is_read_from_memory(graphs, real_device):
    compiled = torch.compile(
        lambda x: x * min(1.0, len(x) / 7), backend="distfuse", mode="reduce-overhead", dynamic=True
    )
    for count in (5, 5, 5, 5, 6):
        x = rows(real_device, count)
        torch.testing.assert_close(compiled(x), x * count / 7)
    assert graphs == [2]


def test_chunked_logits_outlive_later_replays(graphs, real_device, monkeypatch):
    def function(x, weight, labels):
        return F.cross_entropy(logits := x.tanh() @ weight.T, labels), logits

    monkeypatch.setenv("DISTFUSE_LOGITS", "chunked")
    weight, labels = rows(real_device, 100).requires_grad_(), torch.arange(32, device=real_device)
    compiled, found = graphed(function), ([], [])
    for _ in range(5):
        x = rows(real_device, 32)
        for f, results in zip((compiled, function), found):
            loss, logits = f(x, weight, labels)
            results += logits, *torch.autograd.grad(loss, weight)
    assert type(found[0][-2]) is not torch.Tensor and graphs == [3, 3]
    torch.testing.assert_close([x.clone() for x in found[0]], found[1])


def test_dropout_draws_what_ordinary_calls_do(graphs, real_device):
    x, found = rows(real_device).requires_grad_(), []
    for mode in (None, "reduce-overhead"):
        torch.manual_seed(1)
        compiled = torch.compile(lambda x: F.dropout(x.sin()), backend="distfuse", mode=mode)
        found.append([(y := compiled(x), *torch.autograd.grad(y.sum(), x)) for _ in range(5)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert graphs == [3, 3] and not torch.equal(found[1][3][0], found[1][4][0])


def test_writes_views_and_numbers(graphs, real_device):
    def function(cache, x, position, factor):
        cache.index_copy_(0, position, x[:1] * factor)
        y = cache.sum(0) + x
        return y, y[1:].T, cache[2]

    compiled, caches = graphed(function), [rows(real_device) * 0 for _ in range(2)]
    for step, factor in enumerate([2.0] * 5 + [3.0, 4.0, 5.0]):
        given = rows(real_device, 1).expand(6, 8), torch.tensor([step % 6], device=real_device)
        results = [f(x, *given, factor) for f, x in zip((compiled, function), caches)]
        for y, _, row in results:
            y += 1
            row += 1
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*caches)
    assert graphs[0] == 3


def test_layers_that_share_a_graph_keep_their_own_weights(graphs, real_device):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))
    reference = copy.deepcopy(layers.to(real_device, torch.float64))
    forward = nn.Sequential(*map(graphed, layers))
    for step in range(7):
        x = rows(real_device).requires_grad_()
        for run, module in ((forward, layers), (reference, reference)):
            run(x).sum().backward()
            if step == 3:
                module[0][0].weight.data = module[0][0].weight.data * 2
        assert_same_state(layers, reference)
    assert len(graphs) == 6 and min(graphs) > 0


def test_a_weight_that_changes_at_the_same_address_is_noticed(graphs, real_device):
    layer = nn.Linear(8, 8).to(real_device, torch.float64).requires_grad_(False)
    compiled = graphed(layer)
    for step in range(8):
        if step == 6:
            layer.weight.data = layer.weight.data.T
        x = rows(real_device)
        torch.testing.assert_close(compiled(x), F.linear(x, layer.weight, layer.bias))
    assert graphs == [4]


def test_generate_replays_one_graph_for_a_padded_batch(graphs, real_device):
    model = models.llama(num_hidden_layers=1).to(real_device, torch.float64).eval()
    prompts = torch.randint(model.config.vocab_size, (2, 4), device=real_device)
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]], device=real_device)
    options = {"attention_mask": mask, "cache_implementation": "static", "disable_compile": True}
    options |= {"max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompts, eos_token_id=None, **options)
    by_rows = df.DeviceMesh([0], ["dp"]).sharding("dp", None)
    df.parallelize(model, inputs={"input_ids": by_rows}, cuda_graphs=True)
    made = model.generate(prompts, eos_token_id=None, **options)
    torch.testing.assert_close(made.logits, expected.logits)
    assert graphs == [6]


def test_only_one_shape_keeps_its_graph(graphs, real_device):
    compiled = torch.compile(torch.sin, backend="distfuse", mode="reduce-overhead", dynamic=True)
    for count in [*range(10, 20), *[3] * 4, 4, 3, *[5] * 4, *[6] * 3, *[7] * 6]:
        x = rows(real_device, count)
        torch.testing.assert_close(compiled(x), x.sin())
    assert graphs == [3, 2, 2]
    assert [x() is not None for x in graphs.alive] == [False, False, True]


def test_what_needs_the_host_runs_as_ever(graphs, real_device):
    calls = []

    @torch.library.custom_op("tests::counted", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * len(calls)

    counted.register_fake(torch.empty_like)
    compiled, x = graphed(lambda x: counted(x) + 1), rows(real_device)
    with pytest.warns(UserWarning, match="without CUDA graphs, since counted .* needs the host"):
        results = [compiled(x) for _ in range(4)]
    torch.testing.assert_close(results, [x * n + 1 for n in range(1, 5)])
    assert not graphs


@pytest.mark.gpu
def test_a_wait_for_the_gpu_leaves_it_usable():
    @torch.library.custom_op("tests::waiting", mutates_args=())
    def waiting(x: torch.Tensor) -> torch.Tensor:
        return x * x.sum().item()

    waiting.register_fake(torch.empty_like)
    compiled = graphed(lambda x: waiting(x + 1))
    with pytest.warns(UserWarning, match="without CUDA graphs, since it waits for the GPU"):
        for _ in range(5):
            x = rows("cuda")
            torch.testing.assert_close(compiled(x), (x + 1) * (x + 1).sum())


@pytest.mark.gpu
def test_another_thread_may_wait_for_the_gpu_during_a_capture(graphs):
    """It does so in the middle of each call, as one that loads the next batch might."""
    loader, stream = ThreadPoolExecutor(1), torch.cuda.Stream()

    def load():
        with torch.cuda.stream(stream):
            return torch.ones(4).cuda().sum().item()

    @torch.library.custom_op("tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        assert loader.submit(load).result() == 4
        return x * 2

    doubled.register_fake(torch.empty_like)
    compiled = graphed(lambda x: doubled(x + 1))
    for _ in range(5):
        x = rows("cuda")
        torch.testing.assert_close(compiled(x), (x + 1) * 2)
    assert graphs == [3] and not torch.cuda.get_sync_debug_mode()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead", "definition"])
def test_dropout_in_the_callers_own_capture(mode):
    x = torch.ones(1000, device="cuda")
    if mode == "definition":
        compiled = define(lambda ops, x: ops.mul(ops.lt(ops.rand_like(x), 0.5), 4.0), [x])
    else:
        compiled = torch.compile(lambda x: [F.dropout(x + 1)], backend="distfuse", mode=mode)
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (y,) = compiled(x)
    first, second = [graph.replay() or y.clone() for _ in range(2)]
    assert {*first.tolist()} == {0, 4} and not torch.equal(first, second)


@pytest.mark.mpi
def test_ranks_replay_alike_whatever_each_holds(graphs, real_device, mesh_of):
    mesh, layers = mesh_of(dp=2), (nn.Linear(8, 16), nn.Dropout(), nn.Tanh(), nn.Linear(16, 4))
    model = nn.Sequential(*layers).to(real_device, torch.float64)
    reference, inputs = copy.deepcopy(model), {"input": mesh.sharding("dp", None)}
    df.parallelize(model, inputs=inputs, fully_shard="dp", cuda_graphs=True)
    df.parallelize(reference, inputs=inputs, fully_shard="dp")
    batches, found = [rows(real_device, 5) for _ in range(7)], []
    for module in (model, reference):
        torch.manual_seed(1)
        optimizer, kept = torch.optim.SGD(module.parameters(), 0.1), []
        for step, x in enumerate(batches):
            if step == 4:  # One rank's residuals stay alive for good.
                kept += [module(x)][: df.Communicator.instance().rank()]
            (loss := module(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
    assert found[:7] == pytest.approx(found[7:], rel=1e-12)
    torch.testing.assert_close(df.full_state_dict(model), df.full_state_dict(reference))
    assert graphs == [6, 5]


@pytest.mark.mpi
@pytest.mark.gpu
def test_graphs_hold_matmuls_that_exchange_over_peer_memory(graphs, real_device, monkeypatch):
    """A sequence-parallel MLP. An ordinary call on its group comes between the replays."""
    monkeypatch.setenv("DISTFUSE_PEER", "1")
    mesh = df.DeviceMesh(range(df.Communicator.instance().size()), ["tp"])
    by_rows, by_columns = mesh.sharding("tp", None), mesh.sharding(None, "tp")

    class Mlp(nn.Sequential):
        def forward(self, x):
            return (super().forward(x) + x).float().square().mean()

    up, down = nn.Linear(1024, 4096, bias=False), nn.Linear(4096, 1024, bias=False)
    model = Mlp(nn.Identity(), up, nn.Tanh(), down).to(real_device, torch.bfloat16)
    reference = nn.Sequential(*copy.deepcopy(model)).float()
    weights = {"1.weight": by_rows, "3.weight": by_columns}
    activations = {"0": mesh.sharding(None, None), "3": by_rows}
    df.parallelize(model, weights, inputs={"x": by_rows}, activations=activations, cuda_graphs=True)
    terms = [df.distribute(torch.ones(64, device=real_device), mesh.sharding("tp"))]
    other = define(lambda ops, x: ops.neg(ops.sum(x, [0])), terms)
    for step in range(1, 7):
        x = (torch.randn(2048, 1024) * step).to(real_device, torch.bfloat16)
        (loss := model(x)).backward()
        assert other.execute(terms)[0].local == -64
        (expected := (reference(x.float()) + x).square().mean()).backward()
        assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert (ours.grad.full_tensor() - theirs.grad).norm() < 0.02 * theirs.grad.norm()
    assert graphs == [4, 4]
    if torch.cuda.get_device_capability()[0] == 9:
        assert "matmul_pull" in model.explain() and "matmul_send" in model.explain()
