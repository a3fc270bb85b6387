"""The graph rewriter applies a rule to each node, and simplifies what the rule builds."""

from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Node, Origin
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.fallback import Require
from distfuse.ir.ops.leaves import Input
from distfuse.ir.rewrite import rewrite
from distfuse.ir.simplify import constant_in
from distfuse.ir.tensor_type import TensorType


def double_by_adding(b, node):
    match node:
        case Node(op=fn.MUL, args=(x, y)) if constant_in(y) == 2:
            return [b.add(fn.ADD, b.new[x], b.new[x])]
    return None


def test_replacements_are_merged_and_dead_nodes_dropped():
    b = Builder()
    x = b.input(Input(0, TensorType(DType.f32, (8,))))
    b.origin = Origin("mul", "model.py:3")
    doubled = compose.apply(b, fn.MUL, x, 2)
    b.origin = Origin("sub", "model.py:4")
    graph = b.finish([b.add(fn.SUB, doubled, b.add(fn.ADD, x, x))])
    before = str(graph)
    result = rewrite(graph, double_by_adding)
    assert str(result).splitlines() == [
        "%0: f32[8] = Input[0]()",
        "%1: f32[8] = add(%0, %0)",
        "%2: f32[8] = sub(%1, %1)",
        "return %2",
    ]
    assert [node.origin.call for node in result.nodes] == ["mul", "sub"]
    assert str(graph) == before


def test_effects_and_unused_inputs_are_kept_in_order():
    b = Builder()
    flag, _ = (b.input(Input(k, TensorType(DType.b8, ()))) for k in range(2))
    for message in ("first", "second", "first"):
        b.add(Require(message), flag)
    result = rewrite(b.finish([]), double_by_adding)
    assert [node.op.message for node in result.nodes] == ["first", "second", "first"]
    assert len(result.inputs) == 2
