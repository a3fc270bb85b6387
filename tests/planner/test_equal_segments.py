"""Structurally equal segments share a kernel, and those that only look alike do not."""

import pytest
import torch

from distfuse import DataType, FusionDefinition
from distfuse.codegen.generate import generate
from distfuse.codegen.segment import Segment, Storage
from distfuse.hardware import H100
from distfuse.ir.ops.copies import Update
from distfuse.ir.shapes import Layout
from tests.support import as_list, check, define, launches


def test_repeated_layers_share_their_kernel(device):
    def layers(t, x, w):
        for _ in range(4):
            h = t.matmul(x, w)
            x = h * t.rsqrt(t.sum(h * h, [1], keepdim=True))
        return x

    inputs = [*torch.randn(2, 16, 16, device=device)]
    fd = check(layers, lambda *inputs: layers(torch, *inputs), inputs)
    first, *others = launches(fd, inputs)
    assert [other.kernel is first.kernel for other in others] == [True] * 3


def test_equal_segments_share_a_schedule_but_may_differ_in_pdl():
    inputs = [*torch.empty(3, 64, 64, device="meta")]
    steps = launches(define(lambda t, *xs: [t.sum(x, [1]) for x in xs], inputs), inputs)
    assert len({step.segment.structural_hash for step in steps}) == 1
    assert [step.kernel.source.uses_pdl for step in steps] == [False, True, True]
    for k, step in enumerate(steps):
        assert step.kernel.source == generate(step.segment, H100, follows=k > 0).source


def summed(t, x, y):
    return t.sum(x - y, [1])


def both(t, x, y):
    return [difference := x - y, t.sum(difference, [1])]


LOOKALIKES = {
    "operand order": (
        lambda t, x, y: t.sum((x + y) / x, [1]),
        lambda t, x, y: t.sum((x + y) / y, [1]),
    ),
    "function": (summed, lambda t, x, y: t.sum(x + y, [1])),
    "axis": (summed, lambda t, x, y: t.sum(x - y, [0])),
    "outputs": (summed, both),
    "sign of zero": (
        lambda t, x, y: t.sum(y / (x * 0.0), [1]),
        lambda t, x, y: t.sum(y / (x * -0.0), [1]),
    ),
}


@pytest.mark.parametrize(("first", "second"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_difference_in_what_is_computed_keeps_segments_apart(device, first, second):
    def function(t, a, b, c, d):
        return [*as_list(first(t, a, b)), *as_list(second(t, c, d))]

    inputs = [*torch.rand(4, 16, 16, device=device) + 1]
    check(function, lambda *inputs: function(torch, *inputs), inputs)


STORED_OTHERWISE = {
    "size": lambda x: torch.cat([x, x]),
    "dtype": lambda x: x.double(),
    "strides": lambda x: x.T,
    "alignment": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view_as(x),
}


@pytest.mark.parametrize("changed", STORED_OTHERWISE.values(), ids=STORED_OTHERWISE)
def test_a_difference_in_an_input_keeps_segments_apart(device, changed):
    def function(t, x, y):
        return [t.sum(x, [1]), t.sum(y, [1])]

    x, y = torch.randn(2, 64, 64, device=device)
    inputs = [x, changed(y)]
    fd = check(function, lambda *inputs: function(torch, *inputs), inputs)
    first, second = launches(fd, inputs)
    assert first.segment.structural_hash != second.segment.structural_hash


def test_an_update_in_place_differs_from_one_into_another_input():
    with FusionDefinition() as fd:
        x, y, z = (fd.define_tensor([16, 16], True, DataType.Float) for _ in range(3))
        fd.add_output(fd.ops.neg(x), alias_input=x)
        fd.add_output(fd.ops.neg(y), alias_input=z)
    graph = fd._built().fusion.definition.abstract_graph
    stored = Storage(Layout.dense((16, 16)))
    updates = [node.results[0] for node in graph.nodes if isinstance(node.op, Update)]
    first, second = (Segment({a: stored}, {b: stored}) for a, b in zip(graph.inputs, updates))
    assert (len(first.overwritten), len(second.overwritten)) == (1, 0)
    assert first.structural_hash != second.structural_hash
