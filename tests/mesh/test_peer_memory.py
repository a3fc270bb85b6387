"""Collectives that run inside kernels give eager PyTorch's results, on every backend."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from distfuse.planner.passes import peer_collectives
from tests.mesh.support import communications, on_meta, rank, shard
from tests.support import assert_matches, define, launches, widened, work

pytestmark = pytest.mark.usefixtures("peer_memory")


@pytest.fixture
def simulate(backend):
    def simulate(script, shape, names=("tp",)):
        ranks = torch.arange(torch.Size(shape).numel()).view(shape)
        mesh = df.DeviceMesh(ranks.tolist(), names)
        device = "cuda" if backend == "cuda" else "cpu"
        return df.simulate(lambda: script(mesh), ranks.numel(), device)

    return simulate


def check(function, reference, *inputs, calls=1):
    fd = define(function, inputs)
    fd.verify(inputs)
    for _ in range(calls):
        outputs = fd.execute(inputs)
    assert_matches(outputs, reference(*map(widened, inputs)))
    assert {kind for kind, _ in communications(fd, inputs)} == {"PeerExchange"}
    return fd, outputs


def names(fd, inputs):
    return [step.kernel.source.name for step in launches(fd, inputs)]


def residual_norm(ops, x, w, residual):
    h = ops.add(ops.linear(x, w), residual)
    return h, ops.mul(h, ops.rsqrt(ops.add(ops.sum(ops.mul(h, h), [1], True), 1e-5)))


def eager_residual_norm(x, w, residual):
    h = F.linear(x, w) + residual
    return h, h * (h.square().sum(1, keepdim=True) + 1e-5).rsqrt()


def norm_inputs(mesh, rows, columns):
    x, w, residual = torch.randn(rows, 24), torch.randn(columns, 24), torch.randn(rows, columns)
    return shard(x, mesh, None, "tp"), shard(w, mesh, None, "tp"), shard(residual, mesh, None, None)


def softmax(ops, x):
    e = ops.exp(ops.sub(x, ops.max(x, [1], True)))
    return ops.div(e, ops.sum(e, [1], True))


def test_an_all_reduce_fuses_with_a_residual_and_a_norm_and_replicas_are_equal(simulate):
    def script(mesh):
        inputs = norm_inputs(mesh, 5, 264)
        fd, outputs = check(residual_norm, eager_residual_norm, *inputs, calls=3)
        assert [x.split("_")[:2] for x in names(fd, inputs)] == [
            ["pointwise", "send"],
            ["rows", "receive"],
        ]
        return outputs[1].local

    first, *others = simulate(script, [4])
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("columns", [264, 67])
def test_a_large_all_reduce_takes_two_shots(simulate, monkeypatch, columns):
    """Three ranks do not divide 5 x 67 elements."""
    monkeypatch.setattr(peer_collectives, "_MAX_ONE_SHOT_BYTES", 1000)

    def script(mesh):
        inputs = norm_inputs(mesh, 5, columns)
        fd, _ = check(residual_norm, eager_residual_norm, *inputs, calls=2)
        assert "PeerExchange[ReduceScatter[tp, sum]]" in fd.explain(inputs)
        assert len(names(fd, inputs)) == 3

    simulate(script, [3])


def test_a_softmax_over_a_sharded_vocabulary_needs_no_kernel_for_its_collectives(simulate):
    def script(mesh):
        x = shard(torch.randn(6, 200), mesh, None, "tp")
        fd, _ = check(softmax, lambda x: x.softmax(1), x, calls=2)
        kinds = ["Launch", "PeerExchange", "Launch", "PeerExchange", "Launch"]
        assert work(fd, [x]) == kinds

    simulate(script, [2])


@pytest.mark.parametrize("shape", [(8, 16), (5, 9)], ids=["even", "uneven and empty"])
def test_every_collective_fuses_on_both_sides(simulate, shape):
    def function(ops, x, mesh):
        swapped = ops.reshard(ops.sin(x), mesh.sharding(None, "tp"))
        sums = ops.reshard(ops.sum(ops.cos(swapped), [1]), mesh.sharding("tp"))
        return ops.exp(ops.reshard(ops.tanh(sums), mesh.sharding(None)))

    def script(mesh):
        x = shard(torch.randn(shape), mesh, "tp", None)
        fused = functools.partial(function, mesh=mesh)
        fd, _ = check(fused, lambda x: x.sin().cos().sum(1).tanh().exp(), x, calls=2)
        plan = fd.explain([x])
        assert all(f"[{x}[tp" in plan for x in ("AllToAll", "ReduceScatter", "AllGather"))
        assert shape != (8, 16) or len(names(fd, [x])) == 4

    simulate(script, [4])


def test_sums_are_in_float32_and_in_rank_order(simulate):
    """In bfloat16, or from the last rank to the first, the ones would be lost."""

    def script(mesh):
        terms = torch.tensor([[2.0**30, 256], [-(2.0**30), 1], [1, 1], [1, 0]]).bfloat16()
        inputs = shard(terms.T, mesh, None, "tp"), shard(terms[:, :1].T * 0 + 1, mesh, None, "tp")
        fd = define(lambda ops, x, w: ops.linear(x, w), inputs)
        assert fd.execute(inputs)[0].full_tensor().flatten().tolist() == [2, 258]

    simulate(script, [4])


def test_a_bucket_of_several_types_shares_one_exchange(simulate):
    def function(ops, x, n, flags):
        return ops.max(x, [1]), ops.prod(n, [1]), ops.max(flags, [1])

    def script(mesh):
        x, n = torch.randn(3, 8).double(), torch.randint(1, 5, (5, 8))
        x[1, 6] = torch.nan
        inputs = [shard(y, mesh, None, "tp") for y in (x, n, torch.rand(7, 8) < 0.1)]
        fd, _ = check(function, lambda x, n, f: (x.amax(1), n.prod(1), f.amax(1)), *inputs)
        assert len(communications(fd, inputs)) == 1

    simulate(script, [2])


def test_symbolic_sizes_and_two_mesh_axes(simulate):
    def function(ops, x):
        return ops.sub(x, ops.sum(ops.tanh(ops.sum(x, [1], True)), [0], True))

    def script(mesh):
        for rows in (6, 10, 14):
            x = shard(torch.randn(rows, 16), mesh, "dp", "tp")
            fd, _ = check(function, lambda x: x - x.sum(1).tanh().sum(), x)
        assert any(step.kernel.sizes for step in launches(fd, [x]))

    simulate(script, [2, 2], ["dp", "tp"])


def test_gradients(simulate):
    def script(mesh):
        x, weights = torch.randn(6, 200), torch.randn(6, 200)
        sharded = shard(x, mesh, None, "tp")
        sharded.local.requires_grad_()
        (y,) = define(softmax, [sharded])(sharded)
        y.local.backward(shard(weights, mesh, None, "tp").local)
        x = x.double().requires_grad_()
        x.softmax(1).backward(weights.double())
        assert_matches([sharded.local.grad], x.grad.chunk(2, 1)[rank()])

    simulate(script, [2])


@pytest.mark.mpi
@pytest.mark.slow(ranks=4)
def test_a_custom_op_may_make_exchanges_of_its_own():
    """The kernel that would read the all-reduce's buffer also needs that op's result."""
    communicator = df.Communicator.instance()
    mesh = df.DeviceMesh(range(ranks := communicator.size()), ["tp"])

    @torch.library.custom_op("tests::over_ranks", mutates_args=())
    def over_ranks(x: torch.Tensor) -> torch.Tensor:
        terms = [df.distribute(x.repeat(ranks, 1, 1), mesh.sharding("tp", None, None))]
        return define(lambda ops, x: ops.neg(ops.sum(x, [0])), terms).execute(terms)[0].local

    class Model(torch.nn.Linear):
        def forward(self, x, y):
            return super().forward(x).tanh() + over_ranks(y)

    over_ranks.register_fake(torch.empty_like)
    model = Model(8, 4, bias=False).to(communicator.device).requires_grad_(False)
    x, y = (torch.randn(3, n).to(communicator.device) for n in (8, 4))
    expected = F.linear(x, model.weight).tanh() - ranks * y
    df.parallelize(model, {"weight": mesh.sharding(None, "tp")})
    torch.testing.assert_close(model(x, y), expected)
    plan = model.explain()
    assert plan.index("_receive") < plan.index("PyTorch[")


def test_only_a_small_kernel_is_launched_while_an_exchange_waits():
    def sources(rows):
        mesh, shapes = df.DeviceMesh(range(2), ["tp"]), [(rows, 24), (4096, 24), (rows, 4096)]
        fd, inputs = on_meta(residual_norm, mesh, *zip(shapes, [(None, "tp")] * 2 + [(None, None)]))
        return [step.kernel.source for step in launches(fd, inputs)]

    for rows, is_small in ((8, True), (200, False)):
        sender, receiver = sources(rows)
        assert receiver.uses_pdl and ("pdl_trigger" in sender.text) == is_small


@pytest.mark.parametrize(("width", "in_peer_memory"), [(512, 2), (1024, 1)])
def test_nccl_keeps_a_large_collective_that_it_can_hide(monkeypatch, width, in_peer_memory):
    """As for two weights' gradients: only the first all-reduce has a matmul to run beside."""
    monkeypatch.setenv("DISTFUSE_OVERLAP", "0")
    mesh = df.DeviceMesh(range(2), ["dp"])

    def function(ops, *xs):
        return [ops.reshard(ops.linear(x, x), mesh.sharding(None, None)) for x in xs]

    fd, inputs = on_meta(function, mesh, *[((width, 4096), (None, "dp"))] * 2)
    plan = fd.explain(inputs)
    assert plan.count("AllReduce[dp") == 2
    (exchange,) = (line for line in plan.splitlines() if "= PeerExchange" in line)
    assert exchange.count("AllReduce") == in_peer_memory
    assert ("can hide behind other work" in plan) == (in_peer_memory == 1)


def test_a_message_that_does_not_fit_takes_nccl_and_explain_says_so(monkeypatch):
    monkeypatch.setenv("DISTFUSE_PEER_MB", "1")
    mesh = df.DeviceMesh(range(2), ["tp"])

    def explained(rows):
        fd, inputs = on_meta(
            lambda ops, x: [ops.reshard(x, mesh.sharding(None, None))],
            mesh,
            ((rows, 1024), ("tp", None)),
        )
        return fd.explain(inputs)

    assert "all-gather over tp in peer memory" in explained(256)
    assert "PeerExchange" not in explained(258)
    assert "collectives over tp that need more than 524,288 bytes" in explained(258)


@pytest.mark.parametrize(("name", "value"), [("DISTFUSE_PEER", "on"), ("DISTFUSE_PEER_MB", "0")])
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    fd, inputs = on_meta(lambda ops, x: [x], df.DeviceMesh(range(2), ["tp"]), ((4,), ("tp",)))
    with pytest.raises(df.DistfuseError, match=f"{name} is '{value}'"):
        fd.explain(inputs)


@pytest.mark.mpi
@pytest.mark.slow(ranks=4)
def test_a_tensor_and_sequence_parallel_llama_trains_to_eagers_losses():
    """On CPUs, that checks the plans. On GPUs, it checks the kernels too."""
    import distfuse.huggingface as dh
    from tests.pytorch.models import llama

    def losses(model, tokens):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    communicator = df.Communicator.instance()
    model, tokens = llama(num_hidden_layers=1, num_key_value_heads=4), torch.randint(32, (2, 10))
    ours = copy.deepcopy(model).to(communicator.device)
    df.parallelize(ours, **dh.shardings(ours, df.DeviceMesh(range(communicator.size()), ["tp"])))
    expected = [*losses(model.double(), tokens)]
    assert [*losses(ours, tokens.to(communicator.device))] == pytest.approx(expected, rel=1e-4)
    assert expected[2] < expected[0]
    assert "all-gather over tp in peer memory" in ours.explain()
    assert "reduce-scatter over tp in peer memory" in ours.explain()


def test_float8_is_gathered_with_the_scale_of_the_whole_tensor(simulate):
    def script(mesh):
        def gathered(ops, x):
            narrow = ops.cast(ops.div(x, ops.max(x, [0, 1])), df.DataType.Float8_e4m3fn)
            return ops.reshard(narrow, mesh.sharding(None, None))

        x = torch.arange(4 * 48).view(4, 48).clamp(max=128).float()
        check(
            gathered,
            lambda x: (x / 128).to(torch.float8_e4m3fn).double(),
            shard(x, mesh, "tp", None),
        )

    simulate(script, (2,))


@pytest.mark.parametrize("rows", [[5, 0, 3, 3, 1, 4], [5, 0, 3]], ids=["two each", "one each"])
def test_a_lookup_whose_vectors_straddle_rows_that_are_sent_and_skipped(simulate, rows):
    def script(mesh):
        table = torch.arange(6 * 13.0).view(6, 13).to(df.Communicator.instance().device)
        indices = torch.tensor(rows, device=table.device)
        inputs = [
            df.distribute(x, mesh.sharding("tp", *[None] * (x.ndim - 1))) for x in (table, indices)
        ]
        fd = define(lambda ops, x, i: ops.index_select(x, i, 0), inputs)
        assert_matches(fd.execute(inputs), [table[indices]])
        return "Padded" in str(fd.explain(inputs))

    assert all(simulate(script, [3]))
