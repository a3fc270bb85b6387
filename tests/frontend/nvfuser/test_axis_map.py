"""Which axes of an op's result correspond to those of its operand, exactly and permissively."""

import pytest
import torch

from distfuse.frontend.nvfuser.axis_map import AxisMap
from distfuse.frontend.nvfuser.unsimplified import UnsimplifiedGraph
from tests.support import define


def graph_of(function, *shapes):
    fd = define(function, [*map(torch.ones, shapes)], static_sizes=True)
    return UnsimplifiedGraph(fd._built().records)


@pytest.mark.parametrize(
    ("function", "exact", "permissive"),
    [
        (lambda ops, x: ops.permute(x, [1, 2, 0]), [2, 0, 1], [2, 0, 1]),
        (lambda ops, x: ops.sum(x, [1]), [0, None, 1], [0, None, 1]),
        (lambda ops, x: ops.reshape(x, [8, 6]), [None, None, 1], [None, None, 1]),
        (lambda ops, x: ops.slice(x, [0, 1, 0], [2, 3, 6]), [0, None, 2], [0, None, 2]),
        # The weight's axes are merged for the matmul, and then split again.
        (lambda ops, x: ops.linear(ops.sum(x, [0]), x), [None, None, None], [0, 2, None]),
    ],
)
def test_axes_are_followed_through_an_ops_primitives(function, exact, permissive):
    graph = graph_of(function, (2, 4, 6))
    x, *_, result = graph.values
    axis_map = AxisMap(graph.values[result].node.args[0], {*graph.values.values()}.__contains__)
    assert [axis_map.result_axis(graph.values[x], d) for d in range(3)] == exact
    assert [graph.result_axis(x, d, result) for d in range(3)] == permissive


def test_every_recorded_tensor_keeps_a_value_of_its_own():
    graph = graph_of(lambda ops, x: [x**1, -x, -x], (3,))
    x, same, first, second = graph.values.values()
    assert len({x, same, first, second}) == 4
    assert first.node.args[0] is not second.node.args[0]
