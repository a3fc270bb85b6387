"""`distfuse.direct`: its definition, the ops that differ, its caches and `validate`."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import distfuse as df
import distfuse.direct as nvf
from distfuse.direct import DataType, FusionDefinition
from distfuse.runtime.jit.fusion import Fusion


def define(function, *inputs):
    with FusionDefinition() as fd:
        results = function(fd.ops, *map(fd.from_pytorch, inputs))
        for result in results if isinstance(results, tuple) else [results]:
            if result is not None:
                fd.add_output(result)
    return fd


def run(function, *inputs):
    """Also checks that the printed definition records an equal fusion."""
    fd, scope = define(function, *inputs), {**vars(nvf)}
    exec(repr(fd), scope)
    with FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    assert again.fusion == fd.fusion
    return fd.execute(inputs)


def test_its_version_is_nvfusers():
    assert nvf.version() > "0.2.34" > df.version()


def test_handles_describe_the_graph():
    with FusionDefinition() as fd:
        x, (n,) = fd.define_tensor([-1, 6], dtype=DataType.Half), fd.define_vector(1)
        total = fd.ops.sum(x, [1], dtype=DataType.Float)
        fd.add_output(y := fd.ops.mul(total, n))
        rows, columns = x.shape()
    assert (fd.fusion.inputs(), fd.fusion.outputs()) == ([x, n], [y])
    assert [v.dtype() for v in (x, n, y)] == [DataType.Half, DataType.Int, DataType.Float]
    assert [v.is_symbolic() for v in (rows, columns, n)] == [True, False, True]
    assert (x.definition(), y.definition().inputs()) == (None, [total, n])
    assert total.uses() == [y.definition()]
    assert (total.ndim, [a.is_reduction() for a in total.get_loop_domain()]) == (1, [False, True])


def test_an_extent_is_a_scalar():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1]).merge(0).split(0, 4)
        fd.add_output(fd.ops.full([], x.axis(0).extent(), DataType.Int))
    assert fd.execute([torch.ones(3, 7)])[0] == 6


def test_ops_go_to_the_innermost_block():
    with FusionDefinition() as outer:
        x = outer.define_tensor([2])
        with FusionDefinition() as inner:
            inner.add_output(nvf.ops.neg(inner.define_tensor([2])))
            with pytest.raises(RuntimeError, match="another FusionDefinition"):
                nvf.ops.neg(x)
        outer.add_output(nvf.ops.add(x, 1))
    assert [fd.execute([torch.ones(2)])[0][0] for fd in (outer, inner)] == [2, -1]
    with pytest.raises(RuntimeError, match="only inside"):
        outer.ops.neg(x)


def test_an_empty_or_broken_definition_does_not_run():
    with FusionDefinition() as empty:
        empty.define_tensor([2])
    with pytest.raises(TypeError), FusionDefinition() as broken:
        broken.add_output(broken.define_tensor([2]))
        broken.ops.neg("x")
    for fd in (FusionDefinition(), empty, broken):
        with pytest.raises(NotImplementedError):
            fd.execute([torch.ones(2)])


def test_ops_with_other_arguments():
    x, y = torch.randn(2, 3), torch.randn(2, 3)

    def function(ops, x, y):
        wide = ops.broadcast_in_dim(x, [x.size(0), 4, 3], [-1, 0])
        return wide, ops.var(x, [1]), ops.complex(x, y)

    assert_close(run(function, x, y), [x[:, None].expand(2, 4, 3), x.var(1), torch.complex(x, y)])


def test_an_expanded_axis_still_broadcasts():
    x, y = torch.randn(2), torch.randn(2, 6)

    def function(ops, x, y):
        return ops.add(ops.broadcast_in_dim(x, [2, 3], [0]), ops.reshape(y, [2, 6]))

    assert_close(run(function, x, y)[0], x[:, None] + y)
    with pytest.raises(RuntimeError, match="do not fit"):
        define(lambda ops, x: ops.add(ops.broadcast_in_dim(x, [2, 3], [0]), ops.eye(3)), x)


@pytest.mark.parametrize("shapes", [[(2, 3, 4, 5, 6), (5, 6)], [(2, 1, 4, 1, 6), (3, 1, 5, 6)]])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_a_bias_and_a_mask(shapes, causal):
    q, k, v = (torch.randn(2, 3, n, 4, 8).transpose(2, 3) for n in (5, 6, 6))
    bias, mask = torch.randn(shapes[0]), torch.rand(shapes[1]) > 0.3
    (out,) = run(lambda ops, *xs: ops.sdpfa_fwd(*xs, is_causal=causal)[0], q, k, v, bias, mask)
    kept = mask.tril() if causal else mask
    scores = bias.double() + torch.where(kept, 0, -torch.inf)
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), scores)
    assert_close(out, expected.float())
    assert out.stride() == q.stride()


def test_dropout_with_a_bias_differs_by_head_and_by_call():
    q, v = torch.zeros(1, 2, 32, 32), torch.eye(32).repeat(1, 2, 1, 1)
    inputs = q, q, v, torch.zeros(32)
    fd = define(lambda ops, *xs: ops.sdpfa_fwd(*xs, dropout_p=0.5)[0], *inputs)
    masks = torch.cat([fd.execute(inputs)[0][0] for _ in range(2)]).flatten(1) * 16
    assert_close(masks, masks.round())
    assert_close(masks @ masks.T / 1024, (torch.eye(4) + 1) / 4, atol=0.07, rtol=0)


def test_attentions_random_state_passes_between_fusions():
    q, k, grad = (torch.randn(1, 2, 8, 8) for _ in range(3))
    v = torch.eye(8).repeat(1, 2, 1, 1)  # so that the output is the weights after dropout
    out, lse, seed, offset = run(lambda ops, *xs: ops.sdpfa_fwd(*xs, dropout_p=0.5), q, k, v)
    assert [(x.dtype, x.shape) for x in (seed, offset)] == [(torch.uint64, s) for s in [(2,), ()]]

    def backward(ops, *xs):
        return ops.sdpfa_bwd(*xs[:6], 0.5, None, *xs[6:], None)

    assert_close(run(backward, grad, q, k, v, out, lse, seed, offset)[2], out.mT @ grad)
    with pytest.raises(RuntimeError, match="UInt64 is only for"):
        define(lambda ops, seed: ops.add(seed, 1), seed)


def test_attention_with_a_bias_has_no_backward():
    def function(ops, q):
        out, lse, *state = ops.sdpfa_fwd(q, q, q, bias=q)
        return ops.sdpfa_bwd(q, q, q, q, out, lse, None, None, *state, None)

    with pytest.raises(RuntimeError, match="a bias or a mask"):
        define(function, torch.ones(1, 1, 4, 4))


@pytest.mark.parametrize("shapes", [[(), ()], [(16, 1), (1, 48)]])
def test_scaled_mm(shapes):
    x, w = (torch.randn(s).to(torch.float8_e4m3fn) for s in [(16, 32), (32, 48)])
    left, right, bias = *map(torch.rand, shapes), torch.randn(48)

    def function(ops, x, w, left, right, bias):
        return ops.scaled_mm(x, w, left, right, None, bias, dtype=DataType.Float)

    expected = (x.double() * left) @ (w.double() * right) + bias
    assert_close(run(function, x, w, left, right, bias)[0], expected.float())


@pytest.mark.parametrize("cut", "mnk")
def test_grouped_mm_with_alpha_bias_and_beta(cut):
    shapes = {
        "m": [(32, 32), (2, 32, 32), (32, 1), (2, 1, 32), (2, 32)],
        "n": [(2, 32, 32), (32, 32), (2, 32, 1), (1, 32), (32,)],
        "k": [(32, 32), (32, 32), (2, 32, 1), (2, 1, 32), (2, 32)],
    }[cut]
    x, w = (torch.randn(s).to(torch.float8_e4m3fn) for s in shapes[:2])
    left, right, bias = map(torch.rand, shapes[2:])
    ends, alpha, beta = torch.tensor([16, 32], dtype=torch.int32), torch.randn(2), torch.randn(())
    groups = []
    for g, part in enumerate([slice(16), slice(16, 32)]):
        a, b, r, c = (t.double()[g] if t.ndim == 3 else t.double() for t in (x, w, left, right))
        product = a[:, part] @ b[part] if cut == "k" else a @ b
        y = alpha[g] * r * product * c + beta * bias.expand(2, 32)[g]
        groups.append({"m": y[part], "n": y[:, part], "k": y[None]}[cut])
    inputs = x, w, ends, left, right, alpha, bias, beta
    (y,) = run(lambda ops, *xs: ops.grouped_mm(*xs, dtype=DataType.Float), *inputs)
    assert_close(y, torch.cat(groups, int(cut == "n")).float())


def test_indices_that_where_has_promoted():
    x, target = torch.randn(3, 4), torch.tensor([[2], [-100], [3]])
    with FusionDefinition() as fd:
        logits, index = map(fd.from_pytorch, (x, target))
        index = fd.ops.where(fd.ops.ne(index, -100), index, fd.define_scalar(0, DataType.Float))
        fd.add_output(fd.ops.take_along_axis(logits, index, 1))
    assert_close(fd.execute([x, target])[0], x.gather(1, target.clamp(0)))


@pytest.mark.parametrize("op", ["cumsum", "cumprod", "cummin", "cummax"])
def test_a_scan_is_generated_and_needs_an_axis(op):
    def function(ops, x):
        return getattr(ops, op)(x, 0)

    fd = define(function, x := torch.randn(8, 4))
    expected = getattr(x, op)(0)
    assert_close(fd.execute([x])[0], expected if torch.is_tensor(expected) else expected.values)
    assert "__global__" in fd.fec.get_cuda_kernel([x])
    with pytest.raises(RuntimeError, match="no axis 0"):
        define(function, x[0, 0])


@pytest.mark.parametrize(
    "function",
    [
        lambda ops, x: ops.cast(x, DataType.Float4_e2m1fn),
        lambda ops, x: ops.nv_block_quantize(x),
        lambda ops, x: ops.scaled_mm(x, x, x, x, output_block_scale_size=16),
        lambda ops, x: x.set_memory_type(nvf.MemoryType.tensor),
    ],
)
def test_what_needs_blackwell_says_so(function):
    with pytest.raises(RuntimeError, match="Blackwell"):
        define(function, torch.ones(2, 2))


def test_caches_share_executors_of_equal_fusions():
    x = torch.randn(4)

    @nvf.LruFusionCache(max_fusions=2)
    def scaled(factor, split=None):
        return define(lambda ops, x: ops.mul(x.split(0, split) if split else x, factor), x)

    first = scaled(2)
    del first._fusion
    assert scaled(2).fec is first.fec
    assert not first.fec.is_compiled([x])
    assert_close(first.execute([x])[0], x * 2)
    assert first.fec.is_compiled([x])
    assert scaled(2, split=2).fec is not first.fec
    assert_close(scaled(3).execute([x])[0], x * 3)
    assert (scaled.num_fusions(), scaled(2).fec is first.fec) == (2, False)


def test_fusions_are_equal_if_their_graphs_are():
    def fusion(function, **layout):
        with FusionDefinition() as fd:
            x, y = (fd.define_tensor([1, -1], **layout) for _ in range(2))
            fd.add_output(function(fd, x, y))
        x.shape()  # This records scalars that nothing reads.
        return fd.fusion

    def difference(op, *, swap):
        def function(fd, x, y):
            made = {t: getattr(fd.ops, op)(t) for t in ((y, x) if swap else (x, y))}
            return fd.ops.sub(made[x], made[y])

        return fusion(function)

    first = fusion(lambda fd, x, y: fd.ops.mul(x, 0.0), contiguity=True)
    layout = {"contiguity": [None, True], "stride_order": [1, 0]}
    assert first == fusion(lambda fd, x, y: fd.ops.mul(x, fd.define_scalar(0.0)), **layout)
    assert first != fusion(lambda fd, x, y: fd.ops.mul(x, -0.0), **layout)
    assert first != fusion(lambda fd, x, y: fd.ops.mul(y, 0.0), **layout)
    assert difference("exp", swap=False) == difference("exp", swap=True)
    assert difference("rand_like", swap=False) != difference("rand_like", swap=True)


def updating():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.sum(fd.ops.add(x, fd.ops.rand_like(x)), [1]))
        fd.add_output(fd.ops.mul(x, 2), x)
    return fd


def test_validate_runs_the_fusion_once():
    x = torch.ones(3, 5)
    (total,) = updating().validate([x])
    assert (x == 2).all()
    assert ((total > 5) & (total < 10)).all()
    with pytest.raises(AssertionError, match="Output 0 differs"):
        updating().validate([x], [total])


@pytest.mark.parametrize("in_input", [False, True])
def test_validate_finds_a_wrong_result(in_input, monkeypatch):
    def faulty(self, arguments, device, execute=Fusion.execute):
        outputs = execute(self, arguments, device)
        (arguments if in_input else outputs)[0][1] += 0.01
        return outputs

    monkeypatch.setattr(Fusion, "execute", faulty)
    with pytest.raises(AssertionError, match="differs"):
        updating().validate([torch.ones(3, 5)])


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.float8_e4m3fn, lambda ops, x: ops.cast(ops.permute(x, [1, 0]), DataType.Float)),
        (torch.bfloat16, lambda ops, x: ops.cast(ops.mul(x, 0.01), DataType.BFloat16)),
    ],
)
def test_validate_allows_only_for_what_is_rounded(dtype, function, monkeypatch):
    fd, execute = define(function, x := torch.rand(4, 4).to(dtype)), Fusion.execute
    fd.validate([x])
    monkeypatch.setattr(Fusion, "execute", lambda *args: [y * 1.1 for y in execute(*args)])
    with pytest.raises(AssertionError, match="differs"):
        fd.validate([x])


def test_validate_allows_for_rounded_sums_that_cancel():
    x, y, w = (torch.randn(32, 1024).bfloat16() for _ in range(3))
    fd = define(lambda ops, x, y, w: ops.sub(ops.linear(x, w), ops.linear(y, w)), x, y, w)
    exact = (x.double() - y.double()) @ w.double().T
    fd.validate([x, y, w], [exact])
    with pytest.raises(AssertionError, match="differs"):
        fd.validate([x, y, w], [exact - (x[:, :1].double() - y[:, :1].double()) * w[:, 0]])


def test_validate_allows_for_the_length_of_a_scan():
    x = torch.randn(20_000)
    fd = define(lambda ops, x: ops.cumsum(x, 0), x)
    fd.validate([x], [torch.from_numpy(x.numpy().cumsum())])  # It adds one by one, in float32.
    with pytest.raises(AssertionError, match="differs"):
        fd.validate([x], [x.cumsum(0) + 0.01])


def test_validate_accepts_a_top_k_with_ties_and_no_order(device):
    x = torch.randint(9, (6, 40), device=device).float()
    values, indices = define(lambda ops, x: ops.topk(x, 8), x).validate([x])
    assert_close([values.sort().values, x.gather(1, indices)], [x.sort().values[:, -8:], values])


def test_a_repro_script_runs():
    inputs = [torch.randn(3, 4).T]
    fd, scope = define(lambda ops, x: ops.reshape(x, x.shape()[::-1]), *inputs), {}
    fd.execute(inputs, save_repro_inputs=True)
    assert [(x.stride(), x.device.type) for x in fd.fake_inputs] == [((1, 4), "cpu")]
    exec(fd.last_repro_script(), scope)
    assert_close(scope["outputs"][0], scope["inputs"][0].reshape(3, 4))


def test_the_profiler_keeps_the_last_fusion():
    x = torch.randn(4, 4)
    with nvf.PythonProfiler() as profiler:
        define(lambda ops, x: ops.neg(x), x).manual_execute([x])
        assert [k.scheduler for k in profiler.profile.kernel_profiles] == ["user"]
        define(lambda ops, x: ops.exp(ops.segment_set(ops.neg(x))), x).execute([x])
    assert (profiler.profile.segments, profiler.profile.input_bytes) == (2, 64)
