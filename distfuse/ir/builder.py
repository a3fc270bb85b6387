"""Builds a `Graph` from a sequence of ops. Both frontends, the partitioner and `rewrite` use it.

For each op, the builder checks the operands against the op's factor rule, infers the result types,
applies the laws in `simplify`, and reuses an equal node if there is one (common subexpression
elimination). `finish` removes dead nodes.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from distfuse.ir.dtypes import DType, Number
from distfuse.ir.errors import DefinitionError
from distfuse.ir.expr import Expr, Int
from distfuse.ir.graph import Graph, Node, Origin, Value
from distfuse.ir.guards import depends_on_data, differ, equal, is_known
from distfuse.ir.op import Op, Pointwise
from distfuse.ir.ops.leaves import Constant, Input
from distfuse.ir.shapes import Shape
from distfuse.ir.simplify import simplify
from distfuse.ir.tensor_type import TensorType


class Builder:
    def __init__(self) -> None:
        self.origin = Origin("the definition")  # New nodes are attributed to it.
        # Sizes that must be equal, but have no values until there is a call to check.
        self.assumed_equal: list[tuple[Int, Int, Origin]] = []
        self.effects = 0  # the number of nodes with effects
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._known: dict[tuple[Op, tuple[Value, ...]], tuple[Value, ...]] = {}
        # Those of them whose shapes hold only until a size is set again, once one has been set.
        self._expiring: list[tuple[Op, tuple[Value, ...]]] | None = None
        # For an op and its operands' types, the op as nodes hold it and its results' types.
        self._inferred: dict[Hashable, tuple[Op, list[TensorType]]] = {}

    def input(self, op: Input) -> Value:
        self._inputs += self._node(op, ()).results
        return self._inputs[-1]

    def constant(self, value: Number | Expr, dtype: DType) -> Value:
        return self.add(Constant(value if isinstance(value, Expr) else dtype.convert(value), dtype))

    def add(self, op: Op, *args: Value) -> Value:
        (result,) = self.add_all(op, *args)
        return result

    def add_all(self, op: Op, *args: Value) -> tuple[Value, ...]:
        """Returns the results of `op`, which may be existing values that equal them."""
        if (results := self._known.get((op, args))) is not None:
            return results
        if inferred := self._inferred.get(key := (op, *[arg.type for arg in args])):
            node = Node(inferred[0], args, self.origin, inferred[1])
        else:
            if len(args) > 1:
                self._check_factors(op, [arg.shape for arg in args])
            node = self._node(op, args)
            self._inferred[key] = node.op, [result.type for result in node.results]
        if (simpler := simplify(self, node)) is not None:
            results = (simpler,)
        else:
            self._nodes.append(node)
            results = node.results
        if not op.has_effects:
            self._known[op, args] = results
            if self._expiring is not None and any(depends_on_data(x.shape) for x in results):
                self._expiring.append((op, args))
            return results
        self.effects += 1
        if op.sets_size:
            for expired in self._expiring or ():
                self._known.pop(expired, None)
            self._expiring = []
        return results

    def finish(self, outputs: Sequence[Value]) -> Graph:
        """Returns the graph, without the nodes that neither feed `outputs` nor have effects."""
        read, live = set(outputs), []
        for node in reversed(self._nodes):
            if not read.isdisjoint(node.results) or node.op.has_effects:
                read.update(node.args)
                live.append(node)
        inputs = sorted(self._inputs, key=_input_order)
        return Graph(tuple(inputs), tuple(reversed(live)), tuple(outputs))

    def error(self, problem: str) -> DefinitionError:
        return DefinitionError(f"{self.origin}: {problem}")

    def require_equal(self, a: Int, b: Int, problem: str) -> None:
        if differ(a, b):
            raise self.error(problem)
        if not (is_known(a) and is_known(b)) and a != b:
            self.assumed_equal.append((a, b, self.origin))

    def _node(self, op: Op, args: Sequence[Value]) -> Node:
        types = op.types(*(arg.type for arg in args))
        if isinstance(op, Pointwise):
            return Node(op, args, self.origin, types)
        settled = [TensorType(t.dtype, tuple(map(_settled, t.shape))) for t in types]
        return Node(op.localised(settled[0].shape), args, self.origin, settled)

    def _check_factors(self, op: Op, shapes: Sequence[Shape]) -> None:
        extents: dict[int, Int] = {}
        if (rule := op.factors(*shapes)).proportional:
            return
        for shape, labels in zip(shapes, rule.operands, strict=True):
            for extent, label in zip(shape, labels, strict=True):
                if label is not None and (first := extents.setdefault(label, extent)) != extent:
                    self.require_equal(first, extent, mismatch(shapes))


def _input_order(value: Value) -> tuple[bool, int]:
    assert isinstance(value.node.op, Input)
    return value.node.op.position < 0, value.node.op.position


def _settled(extent: Int) -> Int:
    """Makes an extent of 0 or 1 a constant, since index arithmetic treats those specially."""
    return next((n for n in (1, 0) if equal(extent, n)), extent)


def mismatch(shapes: Sequence[Shape]) -> str:
    return f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not fit together"
