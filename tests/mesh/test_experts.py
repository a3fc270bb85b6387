"""Layers of experts on simulated ranks: both passes against a loop over rows, and what is sent."""

import copy
import functools
import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfuse as df
from distfuse.hardware import H100
from distfuse.ir.ops.ragged import ReadSplits
from distfuse.pytorch.fx.experts.grouped_matmul import GROUPED_MM
from distfuse.pytorch.parallel.layout import resolve
from distfuse.pytorch.planning.capture import capture
from distfuse.pytorch.planning.halves import Halves
from distfuse.runtime.comm.groups import Group
from tests.support import assert_matches

WIDTH, INNER = 16, 8


class Layer(nn.Module):
    """Takes its routing as an argument. `scatters` writes the same layer with other operators."""

    def __init__(self, experts, scatters=False, width=WIDTH, inner=INNER):
        super().__init__()
        self.up = nn.Parameter(torch.randn(experts, width, 2 * inner) / 4)
        self.bias = nn.Parameter(torch.randn(experts, 2 * inner))
        self.down = nn.Parameter(torch.randn(experts, width, inner) / 4)
        self.shared = nn.Linear(width, width, bias=False)
        self.scale, self.scatters = nn.Parameter(torch.randn(inner)), scatters

    def counts(self, keys):
        return torch.histc(keys.float(), len(self.up), 0, len(self.up) - 1)

    def between(self, rows):
        gate, value = rows.chunk(2, -1)
        return F.silu(gate) * value * (self.scale if self.scatters else 1)

    def forward(self, x, keys, weights):
        return self.mixed(x, keys, weights).square().sum()

    def mixed(self, x, keys, weights):
        experts, k, flat = len(self.up), keys.shape[1], keys.flatten()
        sorted_keys, order = flat.sort(stable=True)
        offsets = self.counts(flat).cumsum(0, dtype=torch.int32)
        tokens = (order // k).view(-1, 1).expand(-1, x.shape[1])
        rows = x.gather(0, tokens) if self.scatters else x[order // k]
        rows = GROUPED_MM(rows, self.up, offsets) + self.bias[sorted_keys.clamp(max=experts - 1)]
        if self.scatters:
            rows = GROUPED_MM(self.down, self.between(rows).T, offsets).T
            y = self.shared(x).scatter_add(0, tokens, rows * weights.flatten()[order, None])
        else:
            rows = GROUPED_MM(self.between(rows), self.down.mT, offsets)
            y = (rows[order.argsort()].view(-1, k, x.shape[1]) * weights[..., None]).sum(1)
            y = y + self.shared(x)
        return y

    def mixed_by_row(self, x, keys, weights):
        order, experts = keys.flatten().argsort(stable=True), keys.clamp(max=len(self.up) - 1)
        rows = torch.einsum("th,tkhi->tki", x, self.up[experts]) + self.bias[experts]
        rows = self.between(rows.flatten(0, 1)[order])[order.argsort()].view(*keys.shape, -1)
        rows = torch.einsum("tki,tkhi->tkh", rows, self.down[experts])
        y = (rows * (weights * (keys == experts))[..., None]).sum(1)
        return y + self.shared(x)


def mesh_of(name):
    names, shape = zip(*((x, int(n)) for x, n in re.findall(r"([a-z]+)(\d)", name)))
    return df.DeviceMesh(torch.arange(math.prod(shape)).view(shape), names)


@functools.cache
def captured(kind, experts, tokens, scatters=False):
    torch.manual_seed(0)
    layer, (x, weights) = kind(experts, scatters), (torch.randn(tokens, n) for n in (WIDTH, 2))
    example = {
        "x": x.requires_grad_(),
        "keys": torch.zeros(tokens, 2, dtype=torch.int64),
        "weights": weights.requires_grad_(),
    }
    return layer, example, capture(layer, example, H100)


def layout_of(mesh):
    ep, tp = (x if x in mesh.names else None for x in ("ep", "tp"))
    by_name = {"up": (ep, None, tp), "bias": (ep, tp), "down": (ep, None, tp)}
    batch = mesh.sharding([x for x in mesh.names if x != "tp"], None)
    return {
        "shardings": {name: mesh.sharding(*entries) for name, entries in by_name.items()},
        "inputs": dict.fromkeys(["x", "keys", "weights"], batch),
    }


def row_by_row(layer, x, keys, weights):
    """Returns the loss in float64, and the gradients by name."""
    reference = copy.deepcopy(layer).double()
    x, weights = (y.detach().double().requires_grad_() for y in (x, weights))
    (loss := reference.mixed_by_row(x, keys, weights).square().sum()).backward()
    named = {"x": x, "weights": weights, **dict(reference.named_parameters())}
    return loss.detach(), {name: y.grad for name, y in named.items()}


def train(case, name, routings, fully_shard=None, **options):
    """Checks a step for each routing, and returns the plans of both passes.

    It runs the two programs itself, so that all ranks and meshes share one trace.
    """
    (layer, example, traced), mesh = case, mesh_of(name)
    layout = resolve(layer, **layout_of(mesh), activations={}, fully_shard=fully_shard)
    with traced.resumed():
        halves = Halves(traced, layout, **options)
        backward = halves.backward()

    def script(tensors):
        inputs = [df.distribute(x.detach(), s) for x, s in zip(tensors, halves.shardings)]
        sources = {"input": inputs, "result": halves.forward([*inputs])}
        one = df.distribute(torch.ones(()), mesh.sharding())
        saved = [one if kind == "tangent" else sources[kind][k] for kind, k in backward.sources]
        return [x.full_tensor() for x in (sources["result"][0], *backward.program(saved))]

    for keys in routings:
        tensors = [keys if x.tensor is example["keys"] else x.tensor for x in traced.inputs]
        loss, gradients = row_by_row(layer, **example | {"keys": keys})
        expected = [loss, *(gradients[traced.inputs[k].name] for k in backward.gradients)]
        for results in df.simulate(functools.partial(script, tensors), len(mesh.ranks)):
            assert_matches(results, expected)
    return halves.forward.explain(), backward.program.explain()


def routings(experts, tokens):
    """At random, all to the first expert, all to the last, and with keys that are no expert's."""
    torch.manual_seed(1)
    first = torch.zeros(tokens, 2, dtype=torch.int64)
    drawn = [torch.randint(n, (tokens, 2)) for n in (experts, experts + 3)]
    return drawn[0], first, first + experts - 1, drawn[1]


def collectives(plan):
    return re.findall(r"(\w+)\[(dp|ep|tp)\b", plan)


def gathered_weights(plans):
    results = re.findall(r"^(.*) = .*AllGather", "\n".join(plans), re.MULTILINE)
    return [x for line in results for x in re.findall(r"f32\[\d+(?:, \d+){3}\]", line)]


@pytest.mark.parametrize("scatters", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tokens_stay_on_their_rank_under_data_parallelism(scatters):
    forward, backward = train(captured(Layer, 6, 12, scatters), "dp3", routings(6, 12))
    assert {*collectives(forward + backward)} == {("AllReduce", "dp")}
    assert len(re.findall(r"\[8, \d+\] = GroupedMatmul", forward + backward)) >= 4


@pytest.mark.parametrize(
    ("name", "experts", "tokens", "scatters"),
    [
        ("ep2", 6, 12, True),
        ("ep2tp2", 6, 12, False),
        pytest.param("dp2ep2", 6, 12, False, marks=pytest.mark.slow),
        ("ep4", 5, 3, False),  # One rank has no expert, and one no token.
    ],
)
def test_any_routing_reaches_sharded_experts(name, experts, tokens, scatters):
    plans = train(captured(Layer, experts, tokens, scatters), name, routings(experts, tokens))
    assert not gathered_weights(plans)
    assert all("RaggedAllToAll[ep]" in plan for plan in plans)


def test_fully_sharded_experts_are_gathered_only_along_that_axis():
    plans = train(captured(Layer, 6, 12), "dp2ep2", routings(6, 12)[:1], fully_shard="dp")
    assert {*gathered_weights(plans)} == {"f32[2, 3, 8, 16]", "f32[2, 3, 8, 8]"}


def test_a_rank_gets_and_multiplies_only_its_experts_rows(monkeypatch):
    calls, send = [], Group.ragged_all_to_all

    def recorded(group, out, x, sent, received, what):
        calls.append((len(out), sum(sent), sum(received)))
        return send(group, out, x, sent, received, what)

    monkeypatch.setattr(Group, "ragged_all_to_all", recorded)
    forward, backward = train(captured(Layer, 6, 12), "ep3", [torch.arange(24).view(12, 2) % 6])
    assert calls == [(8, 8, 8)] * 3 * 4  # Each pass dispatches and combines.
    assert "repeated arithmetic" not in forward + backward

    # The shared expert, and a weight's gradient, run while the rows return.
    assert re.search(r"Ragged.*Combine.*\n(.*\n)*.* = Matmul.*\n(.*\n)*Wait", forward)
    assert re.search(r"Ragged.*Combine.*\n(.*\n)*.* = GroupedMatmul.*\n(.*\n)*Wait", backward)


@pytest.mark.parametrize(
    ("name", "experts", "tokens"),
    [("ep2", 6, 12), pytest.param("ep4", 5, 3, marks=pytest.mark.slow)],
)
def test_the_host_never_waits_in_a_cuda_graph(name, experts, tokens, monkeypatch):
    monkeypatch.setattr(ReadSplits, "reference", None)
    train(captured(Layer, experts, tokens), name, routings(experts, tokens), cuda_graphs=True)


@pytest.mark.parametrize(
    ("name", "experts", "tokens", "peer"),
    [
        ("ep2", 6, 12, "0"),
        ("ep2", 6, 12, "1"),
        pytest.param("ep4", 5, 3, "1", marks=pytest.mark.slow),
        pytest.param("ep4", 6, 12, "1", marks=pytest.mark.slow),
    ],
)
def test_kernels_serve_any_routing_and_peer_memory_needs_no_wait(
    name, experts, tokens, peer, monkeypatch
):
    monkeypatch.setenv("DISTFUSE_BACKEND", "emulator")
    monkeypatch.setenv("DISTFUSE_PEER", peer)
    for plan in train(captured(Layer, experts, tokens), name, routings(experts, tokens)):
        assert (
            ("PeerExchange[PaddedAllToAll[ep]]" in plan) == ("ReadSplits" not in plan) == int(peer)
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "peer"), [("ep2", "0"), ("ep4", "1"), ("ep2tp2", "0")])
def test_generated_matmuls_take_any_routing(name, peer, monkeypatch, device="cuda"):
    monkeypatch.setenv("DISTFUSE_PEER", peer)
    torch.manual_seed(0)
    layer, mesh = Layer(6, width=128, inner=64).bfloat16(), mesh_of(name)
    x, weights = (torch.randn(600, n).bfloat16() for n in (128, 2))
    cases = [(keys, row_by_row(layer, x, keys, weights)[1]) for keys in routings(6, 600)]

    def script():
        ours = df.parallelize(copy.deepcopy(layer).to(device), **layout_of(mesh))
        for keys, expected in cases:
            ours.zero_grad()
            ours(*(y.to(device) for y in (x, keys, weights))).backward()
            for key in ("up", "bias", "down"):
                error = ours.get_parameter(key).grad.full_tensor().cpu() - expected[key]
                assert error.norm() < 8 * 2**-8 * expected[key].norm()  # for 8 roundings to 8 bits
        return ours.explain()

    for plans in df.simulate(script, len(mesh.ranks), device):
        assert ("PeerExchange[PaddedAllToAll[ep]]" in plans) == int(peer)


class CountsByScatter(Layer):
    def counts(self, keys):
        return keys.new_zeros(len(self.up)).scatter_add(0, keys, torch.ones_like(keys))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tokens"), [("ep2dp2", 7), ("tp2ep2", 5), ("ep2tp3", 12), ("dp2ep2", 1), ("tp2", 12)]
)
def test_other_meshes(name, tokens):
    plans = train(captured(CountsByScatter, 6, tokens), name, routings(6, tokens)[:3])
    assert all(("RaggedAllToAll[ep]" in plan) == ("ep" in name) for plan in plans)


class Twice(Layer):
    def forward(self, x, keys, weights):
        return super().forward(self.mixed(x, keys, weights), keys // 2, weights)

    def mixed_by_row(self, x, keys, weights):
        return super().mixed_by_row(super().mixed_by_row(x, keys, weights), keys // 2, weights)


def test_each_layer_has_its_own_number_of_rows_which_the_host_reads_once():
    with mock.patch.object(
        ReadSplits, "_read", autospec=True, side_effect=ReadSplits._read
    ) as read:
        train(captured(Twice, 6, 12), "ep2", routings(6, 12))
    assert read.call_count == 2 * 2 * 4  # layers, ranks and steps


class Recomputed(Layer):
    def mixed(self, *args):
        return checkpoint(super().mixed, *args, use_reentrant=False)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "budget"), [(Recomputed, 1), (Layer, 0.3)])
def test_a_backward_pass_may_recompute_the_rows_but_keeps_their_order(kind, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        _, backward = train(captured(kind, 6, 12), "ep2", routings(6, 12))
    assert backward.count("= RaggedAllToAll") > 2 and "AllGather" not in backward


class SeesTheOrder(Layer):
    def between(self, rows):
        return super().between(rows).cumsum(0)


class DropsTheFirstRows(Layer):
    def between(self, rows):
        return super().between(rows).slice_scatter(rows.new_zeros(2, INNER), 0, 0, 2)


@pytest.mark.parametrize(
    ("kind", "reader"),
    [
        (SeesTheOrder, "cumsum"),
        pytest.param(DropsTheFirstRows, "slice_scatter", marks=pytest.mark.slow),
    ],
)
def test_a_layer_that_can_tell_the_order_sorts_all_tokens_together(kind, reader):
    with pytest.warns(UserWarning, match=f"sorted order may matter to aten.{reader}"):
        forward, _ = train(captured(kind, 6, 12), "ep2", routings(6, 12)[:1])
    assert "Ragged" not in forward


def test_a_negative_key_is_an_error():
    with pytest.raises(RuntimeError, match="the index of an expert is negative"):
        train(captured(Layer, 6, 12), "ep2", [torch.full((12, 2), -1)])


@pytest.mark.parametrize(
    ("name", "length", "count", "width", "kind"),
    [
        ("dp3", 7, 2, 4, "Padded"),
        ("dp2", 801, 301, 1024, "Ragged"),
        pytest.param("dp2tp2", 40, 12, 4, "Padded", marks=pytest.mark.slow),
    ],
)
def test_a_lookup_moves_rows_and_not_the_table(name, length, count, width, kind):
    mesh, table, added = mesh_of(name), torch.randn(length, width), torch.randn(count, width)
    by_row, by_index = mesh.sharding("dp", "tp" if "tp" in name else None), mesh.sharding("dp")
    with df.FusionDefinition() as fd:
        x, values = (fd.define_tensor([*y.shape], sharding=by_row) for y in (table, added))
        at = fd.define_tensor([count], dtype=df.DataType.Int, sharding=by_index)
        fd.add_output(fd.ops.index_select(x, at, 0))
        fd.add_output(
            fd.ops.scatter_add(x, fd.ops.broadcast_in_dim(at, [count, width], [0]), values, 0)
        )

    def script(index):
        given = zip((table, added, index), (by_row, by_row, by_index))
        inputs = [df.distribute(*pair) for pair in given]
        fd.verify(inputs)
        return [y.full_tensor() for y in fd.execute(inputs)], fd.explain(inputs)

    for index in torch.randint(length, (count,)), torch.full((count,), length - 1):
        for results, plan in df.simulate(functools.partial(script, index), len(mesh.ranks)):
            wide = table.double()
            assert_matches(results, [wide[index], wide.index_add(0, index, added.double())])
            assert f"{kind}AllToAll[dp]" in plan
            assert not re.search(r"f32.* = (AllGather|AllReduce|ReduceScatter|Coalesced)", plan)


def test_a_lookups_indices_may_be_on_a_mesh_with_more_axes():
    table, index = torch.randn(8, 2), torch.tensor([7, 0, 3, 3])
    by_row = df.DeviceMesh([0, 1]).sharding("x", None)
    by_index = df.DeviceMesh([[0, 1]], names=("a", "b")).sharding("b")
    with df.FusionDefinition() as fd:
        at = fd.define_tensor([4], dtype=df.DataType.Int, sharding=by_index)
        fd.add_output(fd.ops.index_select(fd.define_tensor([8, 2], sharding=by_row), at, 0))

    def script():
        return fd.execute([df.distribute(index, by_index), df.distribute(table, by_row)])[0]

    for result in df.simulate(lambda: script().full_tensor(), 2):
        assert torch.equal(result, table[index])


def test_a_lookup_in_a_callers_cuda_graph_does_not_wait(monkeypatch):
    mesh, table, index = mesh_of("dp2"), torch.randn(801, 1024), torch.randint(801, (301,))
    by_row, by_index = mesh.sharding("dp", None), mesh.sharding("dp")
    with df.FusionDefinition() as fd:
        x = fd.define_tensor([*table.shape], sharding=by_row)
        at = fd.define_tensor([*index.shape], dtype=df.DataType.Int, sharding=by_index)
        fd.add_output(fd.ops.index_select(x, at, 0))

    def script():
        (y,) = fd.execute([df.distribute(table, by_row), df.distribute(index, by_index)])
        return y.full_tensor()

    df.simulate(script, 2)
    monkeypatch.setattr("distfuse.runtime.jit.fusion._is_capturing", lambda: True)
    monkeypatch.setattr(ReadSplits, "reference", None)
    assert all(torch.equal(y, table[index]) for y in df.simulate(script, 2))
