"""Values that a careless partition gets wrong, and ops that must not gather their big tensor."""

import pytest
import torch
import torch.nn.functional as F

import distfuse as df
from tests.mesh.support import check_shards, here, rank, run, shard
from tests.support import assert_matches, define, widened


def test_uneven_shards_weigh_by_their_elements(tp):
    x = shard([1.0, 2, 3, 4, 10], tp, "tp")
    assert run(lambda ops, x: ops.var_mean(x, [0])[1], x)[0].local.item() == 4
    tokens = shard(torch.arange(10.0), tp, "tp")
    live = shard([1.0, 1, 1, 1, 1, 0, 0, 0, 0, 1], tp, "tp")
    mean, divisor = run(lambda ops, x, m: [ops.sum(x * m) / ops.sum(m), ops.sum(m)], tokens, live)
    assert (mean.local.item(), divisor.local.item()) == (pytest.approx(19 / 6), 6)


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_empty_shards_join_each_collective(rows, tp):
    whole = -torch.rand(rows, 3)

    def function(ops, x):
        totals = [ops.sum(x, [0]), ops.max(x, [0]), ops.prod(x, [0])][: 3 if rows else 1]
        return [ops.reshard(x, tp.sharding(None, None)), *totals]

    gathered, *totals = run(function, shard(whole, tp, "tp", None))
    assert torch.equal(gathered.local.cpu(), whole)
    x = whole.double()
    assert_matches(totals, [x.sum(0), x.amax(0), x.prod(0)] if rows else [x.sum(0)])


def test_a_partial_sum_is_reduced_before_it_is_used(tp):
    def function(ops, x):
        total = ops.sum(x)
        return [total + 1, abs(total), total, total * 2 + total]

    results = run(function, shard([3.0, -5], tp, "tp"))
    assert [y.local.item() for y in results] == [-1, 2, -2, -6]


def test_positions_are_global(tp):
    x = shard([2.0, 9, 4, 11], tp, "tp")
    assert run(lambda ops, x: ops.argmax(x, 0), x)[0].local.item() == 3
    both = run(lambda ops, x: [ops.argmax(x, 0), ops.max(x), ops.argmin(x, 0)], x)
    assert [y.local.item() for y in both] == [3, 11, 0]
    assert run(lambda ops, x: ops.argmax(x, 0), shard([1.0, 7, 7, 7], tp, "tp"))[0].local == 1
    check_shards(lambda ops, x: x * ops.iota(x.size(0)), lambda x: x * torch.arange(4), x)


@pytest.mark.parametrize("axes", ["tp", ("x", "y")])
def test_merging_and_splitting_keep_the_sharding_and_the_order(axes, tp):
    mesh = tp if axes == "tp" else df.DeviceMesh(torch.arange(tp.size).view(2, -1))
    x = shard(torch.arange(64.0).view(2, 8, 4), mesh, None, axes, None)
    row_numbers = torch.arange(16.0)[:, None]

    def flattened(ops, x):
        return ops.reshape(x, [16, 4]) * ops.broadcast_in_dim(ops.iota(16), [16, 4], [0])

    def restored(ops, x):
        return ops.reshape(flattened(ops, x), [2, 8, 4])

    assert check_shards(restored, lambda x: (x.view(16, 4) * row_numbers).view(2, 8, 4), x) == []
    check_shards(flattened, lambda x: x.view(16, 4) * row_numbers, x)
    gradient = shard(torch.arange(64.0).view(16, 4), mesh, axes, None)
    check_shards(
        lambda ops, g: ops.reshard(ops.reshape(g, [2, 8, 4]), x.sharding),
        lambda g: g.view(2, 8, 4),
        gradient,
    )


def test_a_packed_weight_keeps_matching_gate_and_up_columns(tp):
    def function(ops, x, packed):
        both = ops.reshape(ops.linear(x, ops.reshape(packed, [32, 8])), [3, 2, 16])
        return ops.silu(ops.slice(both, [0, 0, 0], [3, 1, 16])) * ops.slice(
            both, [0, 1, 0], [3, 2, 16]
        )

    def reference(x, packed):
        return (F.silu(F.linear(x, packed[0])) * F.linear(x, packed[1]))[:, None]

    x, packed = here(torch.randn(3, 8)), shard(torch.randn(2, 16, 8), tp, None, "tp", None)
    assert check_shards(function, reference, x, packed) == []


def test_a_gather_follows_the_meshs_order():
    def script():
        mesh = df.DeviceMesh([2, 0, 1])
        x = df.from_local(torch.tensor([rank()]), mesh.sharding("x"))
        return run(lambda ops, x: ops.reshard(x, mesh.sharding(None)), x)[0].local.tolist()

    assert df.simulate(script, ranks=3) == [[2, 0, 1]] * 3


def dropout(ops, x):
    return x * (ops.rand_like(x) < 0.5)


@pytest.mark.parametrize("entries", [("tp", None), (None, "tp"), (None, None)])
def test_one_seed_gives_one_dropout_mask(entries, tp):
    ones = here(torch.ones(8, 8))
    torch.manual_seed(3)
    masks = [run(dropout, ones)[0] for _ in range(2)]
    assert len(torch.cat(masks).unique(dim=0)) > 12
    torch.manual_seed(3)
    for mask in masks:
        (y,) = run(dropout, shard(ones, tp, *entries))
        assert y.sharding == tp.sharding(*entries)
        assert torch.equal(y.local, shard(mask, tp, *entries).local)


def test_replicas_agree_on_a_mask_even_if_seeded_apart(tp):
    torch.manual_seed(rank())
    (y,) = run(dropout, shard(torch.ones(1, 64), tp, None, None))
    copies = df.from_local(y.local, tp.sharding("tp", None)).full_tensor()
    assert len(copies.unique(dim=0)) == 1


@pytest.mark.parametrize("dense_on", [(), (0,)])
def test_tensors_travel_in_logical_order(dense_on, tp):
    last = df.DeviceMesh([tp.size - 1])
    parts = torch.arange(tp.size * 24.0).view(-1, 6, 4).transpose(1, 2)
    own = here(parts[rank(), None])
    x = df.from_local(
        own.contiguous() if rank() in dense_on else own, tp.sharding("tp", None, None)
    )

    def function(ops, x):
        totals = (ops.sum(x * k, [0]) for k in (1, 2, 3))
        places = (tp.sharding(None, None), tp.sharding("tp", None), tp.sharding(None, "tp"))
        return [*map(ops.reshard, totals, places), ops.reshard(x, last.sharding(None, None, None))]

    *totals, sent = run(function, x)
    assert_matches(totals, [parts.sum(0).double() * k for k in (1, 2, 3)])
    assert rank() != tp.size - 1 or torch.equal(sent.local.cpu(), parts)


def test_a_collective_gives_the_strides_that_were_asked_for(tp):
    x = shard(torch.randn(4, 6), tp, "tp", None)
    with df.FusionDefinition() as fd:
        fd.add_output(fd.ops.reshard(fd.from_pytorch(x), tp.sharding(None, None)), [0, 1])
    (y,) = fd.execute([x])
    assert y.local.stride() == (1, 4)
    assert_matches([y], widened(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.int16])
def test_every_type_is_reduced_and_gathered(dtype, tp):
    whole = torch.randint(-2, 3, (5, 7)).to(dtype)
    x = shard(whole, tp, "tp", None)
    most, gathered = run(
        lambda ops, x: [ops.max(x, [0]), ops.reshard(x, tp.sharding(None, None))], x
    )
    assert torch.equal(most.local.cpu().float(), whole.float().amax(0))
    assert torch.equal(gathered.local.cpu().float(), whole.float())


def test_an_average_over_one_rank_is_its_input(tp):
    mesh = df.DeviceMesh([[k] for k in tp.ranks], ["dp", "tp"])
    whole = torch.randn(1, 1001).bfloat16()
    (mean,) = run(lambda ops, x: ops.var_mean(x, [0], 0)[1], shard(whole, mesh, "tp", None))
    assert torch.equal(mean.local.cpu().float(), whole[0].float())


@pytest.mark.parametrize("rows", [1, 64])
def test_a_sum_over_ranks_repeats_bit_for_bit(rows, tp):
    def function(ops, x, w):
        y = ops.linear(x, w)
        return ops.cast(y * ops.rsqrt(ops.sum(y * y, [1], True) / 96), df.DataType.BFloat16)

    inputs = [shard(torch.randn(n, 256).bfloat16(), tp, None, "tp") for n in (rows, 96)]
    fd = define(function, inputs)
    assert torch.equal(fd.execute(inputs)[0].local, fd.execute(inputs)[0].local)


def test_a_vocabulary_parallel_embedding_sums_only_the_rows_it_looked_up(tp):
    tokens, table = here(torch.randint(1001, (2, 3))), shard(torch.randn(1001, 8), tp, "tp", None)
    found = check_shards(lambda ops, *xs: ops.embedding_fwd(*xs), F.embedding, tokens, table)
    assert found == [("AllReduce", 2 * 3 * 8)]


def test_a_softmax_over_shards_sends_two_numbers_a_row(tp):
    def softmax(ops, x):
        e = ops.exp(x - ops.max(x, [1], True))
        return e / ops.sum(e, [1], True)

    x = shard(torch.randn(3, 1001), tp, None, "tp")
    assert check_shards(softmax, lambda x: x.softmax(1), x) == [("AllReduce", 3)] * 2


def test_a_vocabulary_parallel_cross_entropy_sends_three_numbers_a_row(tp):
    def loss(ops, x, labels):
        shifted = x - ops.max(x, [1], True)
        picked = ops.take_along_axis(shifted, ops.reshape(labels, [3, 1]), 1)
        return ops.sum(ops.log(ops.sum(ops.exp(shifted), [1], True)) - picked) / 3

    x, labels = shard(torch.randn(3, 1001), tp, None, "tp"), here([0, 1000, 501])
    found = check_shards(loss, F.cross_entropy, x, labels)
    assert sum(elements for _, elements in found) <= 9


def test_a_variance_over_shards_survives_a_large_mean(tp):
    x = shard(torch.randn(3, 1001) + 100, tp, None, "tp")
    found = check_shards(lambda ops, x: ops.var(x, [1], 1), lambda x: x.var(1), x)
    assert found == [("AllReduce", 3)] * 2


def test_attention_by_heads_communicates_nothing(tp):
    inputs = [shard(torch.randn(2, 4, 16, 8), tp, None, "tp", None, None) for _ in range(3)]
    attention = F.scaled_dot_product_attention
    assert check_shards(lambda ops, *xs: ops.sdpfa_fwd(*xs)[0], attention, *inputs) == []


def test_changing_the_sharded_axis_takes_one_all_to_all(tp):
    x = shard(torch.randn(8, 12), tp, "tp", None)
    found = check_shards(lambda ops, x: ops.reshard(x, tp.sharding(None, "tp")), lambda x: x, x)
    assert found == [("AllToAll", 96 // tp.size)]


def test_small_all_reduces_share_a_bucket(tp):
    inputs = [shard(torch.randn(8, n), tp, "tp", None) for n in (1, 2, 3)]
    found = check_shards(
        lambda ops, *xs: [ops.sum(x, [0]) for x in xs], lambda *xs: [x.sum(0) for x in xs], *inputs
    )
    assert found == [("Coalesced", 6)]


@pytest.mark.parametrize(
    ("x_cut", "w_cut", "kind"),
    [("tp", (None, "tp"), "AllReduce"), (None, ("tp", None), "AllGather")],
)
def test_a_parallel_linear_stays_so_though_its_weight_is_cheaper_to_gather(x_cut, w_cut, kind, tp):
    def function(ops, x, w):
        return ops.reshard(ops.linear(x, w), tp.sharding(None, None))

    inputs = shard(torch.randn(64, 8), tp, None, x_cut), shard(torch.randn(8, 8), tp, *w_cut)
    elements = 64 * 8 // (1 if x_cut else tp.size)
    assert check_shards(function, F.linear, *inputs) == [(kind, elements)]


@pytest.mark.parametrize(
    ("shape", "cut", "new"),
    [((5, 6, 8), ("tp", None, None), (30, 8)), ((8, 12), (None, "tp"), (8, 3, 4))],
)
def test_a_reshape_that_cannot_keep_its_shards_does_not_gather(shape, cut, new, tp):
    def function(ops, x, w):
        return ops.linear(ops.reshape(x, new), w)

    inputs = shard(torch.randn(shape), tp, *cut), here(torch.randn(16, new[-1]))
    moved = check_shards(function, lambda x, w: F.linear(x.reshape(new), w), *inputs)
    assert {kind for kind, _ in moved} == {"AllToAll"}


def test_an_output_keeps_its_stride_order_after_a_collective(tp):
    whole = torch.randn(4, 2, 3)
    (y,) = run(
        lambda ops, x: ops.stride_order(ops.sum(x, [0]), [0, 1]), shard(whole, tp, "tp", None, None)
    )
    assert y.local.stride() == (1, 2)
    assert_matches([y], whole.double().sum(0))


@pytest.mark.parametrize(
    ("shape", "entries"),
    [((2, 2), ("x", "y")), ((2, 2), (None, ("y", "x"))), ((4, 1), (None, "x"))],
)
def test_an_uneven_sequence_stays_sharded_when_it_is_merged_with_the_batch(shape, entries):
    def script():
        mesh = df.DeviceMesh(torch.arange(4).view(shape))
        inputs = [shard(x, mesh, *entries, None), shard(w, mesh, None, None)]

        def rows(ops, x, w):
            return ops.matmul(ops.reshape(x, [20, 3]), w)

        def layer(ops, x, w):
            return [ops.reshape(rows(ops, x, w), [4, 5, 3])]

        def resharded(ops, x, w):
            targets = mesh.sharding(None, None), mesh.sharding(None, "x"), mesh.sharding("y", None)
            return [ops.reshard(rows(ops, x, w), target) for target in targets]

        assert not check_shards(layer, lambda x, w: [x @ w], *inputs)
        check_shards(resharded, lambda x, w: [x.flatten(0, 1) @ w] * 3, *inputs)

    x, w = torch.randn(4, 5, 3), torch.randn(3, 3)
    df.simulate(script, ranks=4)
