"""Where the segmenter cuts a graph into kernels, and which tensors pass between them."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from distfuse import DataType, FusionDefinition
from distfuse.codegen import elements
from distfuse.codegen.domain import find_domain
from distfuse.planner import host_ir
from distfuse.planner.fusion import segmenter
from distfuse.planner.inspect import report
from distfuse.planner.passes import pad_matmuls
from tests.support import assert_matches, check, define, launches, program, work


def test_a_path_through_a_library_call_keeps_its_ends_apart(device):
    x = torch.randn(8, 8, device=device)
    fd = check(
        lambda ops, x: (h := ops.tanh(x)) + ops.matmul(h, x),
        lambda x: x.tanh() + x.tanh() @ x,
        [x],
    )
    assert work(fd, [x]) == ["Launch", "Matmul", "Launch"]


@pytest.mark.usefixtures("empty_cache")
def test_the_example_in_the_segmenters_docstring(monkeypatch):
    def function(ops, x, y, w):
        a = x * y
        return ops.matmul(a / ops.sum(a, [1], True), w) + a

    def spy(self, *pair):
        try_merge(self, *pair)
        names = {"mul": "a", "Reduce": "s", "Copy": "c", "add": "out"}
        groups = (" ".join(names[str(n.op).split("[")[0]] for n in g.nodes) for g in pair)
        attempts.append((*groups, pair[0] not in self._groups))

    attempts, try_merge = [], segmenter.Segmenter._try_merge
    monkeypatch.setattr(segmenter.Segmenter, "_try_merge", spy)
    inputs = [torch.empty(256, 256, device="meta")] * 3
    assert work(define(function, inputs), inputs) == ["Launch", "Matmul", "Launch"]
    assert attempts == [
        ("s", "c", True),
        ("a", "out", False),
        ("a", "s c", True),
        ("a s c", "out", False),
    ]


def test_crossing_siblings_do_not_merge_into_a_cycle(device):
    def function(t, x, y):
        return [t.matmul(t.sin(x), x) + t.cos(y), t.matmul(t.sin(y), y) + t.cos(x)]

    check(function, lambda x, y: function(torch, x, y), [*torch.randn(2, 4, 4, device=device)])


def test_the_cut_goes_where_the_fewest_bytes_pass():
    x = torch.randn(64, 32)
    fd = define(lambda ops, x: ops.sum(ops.exp(ops.sum(ops.exp(x), [1])), [0]), [x])
    assert [[v.shape for v in step.segment.outputs] for step in launches(fd, [x])] == [
        [(64,)],
        [()],
    ]


def test_a_widened_input_is_widened_again_by_each_reader():
    x = torch.randn(64, 32).bfloat16()

    def function(ops, x):
        wide = ops.cast(x, DataType.Float)
        return [ops.sum(wide, [0]), ops.sum(wide, [1])]

    for step in launches(define(function, [x]), [x]):
        assert [value.dtype.torch for value in step.segment.inputs] == [torch.bfloat16]


def test_readers_of_one_tensor_share_a_kernel():
    x = torch.randn(64, 32)
    assert work(define(lambda ops, x: [ops.sin(x), ops.cos(x), ops.sum(x, [1])], [x]), [x]) == [
        "Launch"
    ]


def test_views_cost_no_kernel(device):
    inputs = [torch.randn(6, 10, device=device), torch.randn(6, 4, device=device)]
    fd = check(
        lambda ops, x, w: ops.reshape(
            ops.matmul(ops.permute(ops.slice(x, [0, 2], [6, 10]), [1, 0]), w), [2, 16]
        ),
        lambda x, w: (x[:, 2:].T @ w).reshape(2, 16),
        inputs,
    )
    assert work(fd, inputs) == ["Matmul"]


def test_equal_outputs_share_no_memory(device):
    x = torch.ones(4, device=device)
    first, second = define(lambda ops, x: [x + x, x + x], [x]).execute([x])
    first.zero_()
    assert second.tolist() == [2] * 4


def test_buffers_are_freed_at_their_last_use():
    x = torch.randn(8, 8)
    fd = check(
        lambda ops, x: ops.linear(ops.tanh(ops.linear(x, x)), x),
        lambda x: F.linear(F.linear(x, x).tanh(), x),
        [x],
    )
    assert report.show(program(fd, [x])).splitlines() == [
        "%0: f32[8, 8] = argument 0",
        "%1: f32[8, 8] = Linear(%0, %0)",
        "%2: f32[8, 8] = Allocate[strides=[8, 1]]",
        "%2: f32[8, 8] = Launch[pointwise_tanh](%1)",
        "Free(%1)",
        "%3: f32[8, 8] = Linear(%2, %0)",
        "Free(%2)",
        "return %3",
    ]


def test_empty_results_launch_nothing(device):
    x = torch.empty(0, 5, device=device)
    fd = check(lambda ops, x: ops.exp(x), torch.exp, [x])
    assert [type(step) for step in program(fd, [x]).steps] == [host_ir.Allocate]
    check(lambda ops, x: ops.sum(x, [0]), lambda x: x.sum(0), [x])


@pytest.mark.parametrize("between", [lambda x: x, lambda x: -x])
def test_long_chains_of_views_are_cut_before_their_indices_explode(between, device):
    def shuffled(t, x):
        for _ in range(30):
            x = between(t.reshape(t.permute(x, [1, 0]), [6, 10]))
        return -x

    x = torch.randn(6, 10, device=device)
    fd = check(shuffled, lambda x: shuffled(torch, x), [x])
    assert max(len(step.kernel.source.text) for step in launches(fd, [x])) < 20_000


def test_a_definition_deeper_than_the_python_stack():
    def function(t, x):
        for _ in range(1500):
            x = t.sin(x) + 0.25
        return x

    x = torch.randn(4, dtype=torch.float64)
    fd = check(function, lambda x: function(torch, x), [x])
    assert len(launches(fd, [x])) <= 24


def test_segment_set_is_a_boundary(device):
    x = torch.randn(8, device=device)
    fd = check(lambda ops, x: ops.segment_set(-x) * x, lambda x: -x * x, [x])
    assert work(fd, [x]) == ["Launch", "Launch"]


def test_a_small_kernel_uses_pdl_and_still_reads_what_the_last_one_wrote(device):
    def function(ops, x):
        return ops.sum(ops.segment_set(x * x), [0, 1])

    x = torch.randn(256, 1024, device=device)
    fd = check(function, lambda x: (x * x).sum(), [x])
    first, *later = (step.kernel.source.uses_pdl for step in launches(fd, [x]))
    assert not first  # What runs before a program is not known.
    assert all(later) if device.type == "cpu" or is_hopper() else not any(later)
    inputs = [x * k for k in range(50 if device.type == "cuda" else 2)]
    for y, results in [(y, fd.execute([y])) for y in inputs]:
        assert_matches(results, y.double().square().sum())


def is_hopper():
    return torch.cuda.get_device_capability() >= (9, 0)


def test_outputs_that_each_take_their_own_elements_share_a_kernel(device):
    def function(t, x, part):
        for _ in range(20):
            x = t.sin(x)
        return [t.neg(part(x, k)) for k in range(16)]

    x = torch.randn(16, 8, device=device)
    fd = check(
        lambda ops, x: function(ops, x, lambda x, k: ops.slice(x, [k, 0], [k + 1, 8])),
        lambda x: function(torch, x, lambda x, k: x[k : k + 1]),
        [x],
    )
    assert work(fd, [x]) == ["Launch"]


def test_a_domain_visits_an_element_once_however_many_outputs_take_it(monkeypatch):
    def function(ops, x):
        return [x := ops.sin(x) for _ in range(40)]

    inputs = [torch.empty(8, 8, device="meta")]
    (step,) = launches(define(function, inputs), inputs)
    monkeypatch.setattr(elements, "operands", visit := Mock(wraps=elements.operands))
    assert len(find_domain(step.segment).outputs) == 40
    assert visit.call_count == len(step.segment.nodes)


@pytest.mark.parametrize("rows", [[64, 96], [4, 16 * 96]])
def test_a_reshaped_output_is_walked_like_the_reduction_beside_it(rows, device):
    def function(ops, x):
        y = ops.exp(x)
        return ops.sum(ops.reshape(y, rows), [0]), y

    inputs = [torch.randn(4, 16, 96, device=device)]
    fd = check(function, lambda x: (x.exp().view(rows).sum(0), x.exp()), inputs)
    static = define(function, inputs, static_sizes=True)
    for definition in (fd, static):
        assert [x.kernel.schedule.scheduler for x in launches(definition, inputs)] == ["columns"]


@pytest.mark.parametrize(
    "largest",
    [
        lambda ops, x: ops.max(x, [0], True),
        lambda ops, x: ops.topk(x, 1, 0, True, True)[0],
    ],
)
def test_each_maximum_equals_an_element_though_another_kernel_compares_them(largest, device):
    def function(ops, x):
        terms = ops.exp(x)
        return ops.sum(ops.cast(ops.eq(terms, largest(ops, terms)), DataType.Float), [1])

    check(
        function, lambda x: (x == x.amax(0)).sum(1).double(), [torch.randn(64, 96, device=device)]
    )


def test_the_maxima_of_an_output_are_taken_from_one_computation_of_it():
    def function(ops, x):
        terms = ops.exp(x)
        return [terms, ops.max(terms, [0]), ops.max(terms, [1])]

    x = torch.randn(64, 96)
    steps = launches(define(function, [x]), [x])
    assert [str(node.op) for step in steps for node in step.segment.nodes].count("exp") == 1


def test_a_sine_that_is_broadcast_is_computed_once_for_all_kernels():
    def function(ops, x, y, w):
        return ops.matmul(x * ops.sin(y), w) * ops.sin(y)

    inputs = [torch.randn(shape, dtype=torch.float64) for shape in [(4096, 64), (64,), (64, 64)]]
    fd = check(function, lambda *xs: function(torch, *xs), inputs)
    assert sum("sin" in x.kernel.source.name for x in launches(fd, inputs)) == 1


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_running_mean_is_updated_by_its_reduction_unless_others_read_it(dim, is_read, device):
    x, running = torch.randn(70, 70, device=device), torch.randn(70, device=device)
    with FusionDefinition() as fd:
        given, old = fd.from_pytorch(x), fd.from_pytorch(running)
        total = fd.ops.sum(given, [dim])
        fd.add_output(old * 0.9 + total * 0.1, old)
        fd.add_output(total - old if is_read else total)
    total = x.double().sum(dim)
    expected = [total - running * is_read, running * 0.9 + total * 0.1]
    assert_matches([*fd.execute([x, running]), running], expected)
    assert len(launches(fd, [x, running])) == 1 + is_read


def test_the_sums_of_a_padded_operands_columns_share_its_kernel(monkeypatch):
    def both(ops, x, w):
        y = ops.cast(ops.tanh(x), DataType.BFloat16)
        return ops.matmul(y, w), ops.sum(y, [0])

    def reference(x, w):
        y = x.tanh().bfloat16().double()
        return (y @ w).bfloat16(), y.sum(0)

    monkeypatch.setattr(pad_matmuls, "_MIN_EXTENT", 8)
    monkeypatch.setenv("DISTFUSE_BACKEND", "emulator")
    inputs = [torch.randn(24, 37), torch.randn(37, 16).bfloat16()]
    fd = define(both, inputs, static_sizes=True)
    assert_matches(fd.execute(inputs), reference(*(x.double() for x in inputs)))
    stored = [{x.shape for x in step.segment.outputs} for step in launches(fd, inputs)]
    assert {(24, 64), (64,)} in stored


@pytest.mark.parametrize("dims", [(1, 0, 2), (2, 0, 1)])
def test_padding_a_permuted_operand_adds_nothing_to_what_is_reduced(dims, monkeypatch):
    def both(ops, x, w):
        y = ops.permute(x, dims)
        rows = ops.cast(ops.reshape(y, [24, 37]), DataType.BFloat16)
        return ops.matmul(rows, w), ops.max(y, [0, 1])

    monkeypatch.setattr(pad_matmuls, "_MIN_EXTENT", 8)
    y = -1 - torch.rand(4, 6, 37)
    inputs = [y.movedim((0, 1, 2), dims).contiguous(), torch.randn(37, 16).bfloat16()]
    _, largest = define(both, inputs, static_sizes=True).execute(inputs)
    assert torch.equal(largest, y.amax((0, 1)))


@pytest.mark.parametrize("are_kept", [False, True])
def test_casts_of_weights_share_a_launch_if_they_are_kept_anyway(are_kept, device):
    def layers(ops, x, *weights):
        casts = [ops.cast(w, DataType.Double) for w in weights]
        for w in casts:
            x = ops.matmul(x, w)
        return [x, *casts * are_kept]

    def reference(x, *weights):
        return [x @ weights[0] @ weights[1] @ weights[2], *weights * are_kept]

    x, *weights = (torch.randn(n, n + 1, device=device) for n in range(3, 7))
    inputs = [x.double(), *weights]
    assert len(launches(check(layers, reference, inputs), inputs)) == (1 if are_kept else 3)
