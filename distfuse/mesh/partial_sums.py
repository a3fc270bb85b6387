"""Regroups a sum that has several partial terms, so that one collective serves them all.

Propagation adds two partial values without communicating, but only if they meet directly. The
gradient of attention's input is `((residual + dq) + dk) + dv`, and in 16 bits each addition has
casts around it, so each of the three would be reduced alone. This pass makes it
`residual + (dq + dk + dv)`. Each rank adds its own terms in the sum's type, and rounds them once.

`partition.py` shows it a first SPMD program, which tells what is partial, and builds another if the
graph has changed.
"""

from __future__ import annotations

from distfuse.ir import compose
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.ops.pointwise import ADD, Cast, CastTerms
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.ops.views import Permute, Reshape
from distfuse.ir.placement import Partial
from distfuse.ir.rewrite import Rewriter, rewrite
from distfuse.mesh.spmd import ComputeStep, ShardedValue, SpmdProgram

_FLOATS = (DType.bf16, DType.f16, DType.f32, DType.f64)


def regroup_partial_sums(graph: Graph, program: SpmdProgram) -> Graph:
    """Returns the graph itself if no sum in it takes more than one collective."""
    users, outputs = graph.users(), {*graph.outputs}
    private = {x for x, readers in users.items() if len(readers) == 1 and x not in outputs}
    partial = _partial_values(program, private)

    def is_inner(x: Value) -> bool:
        return x in private and x not in partial and _is_part_of_sum(x.node)

    totals: dict[Node, Value] = {}  # for each addition and cast of a regrouped sum, its result
    sent: dict[Value, DType] = {}  # for each such result, the type in which the ranks sum
    seen = set[Node]()
    for root in reversed(graph.nodes):
        total = root.results[0]
        if root.op is not ADD or root in seen or total in partial or total.dtype not in _FLOATS:
            continue
        nodes = [root]
        for node in nodes:
            nodes += (x.node for x in node.args if is_inner(x))
        seen.update(nodes)
        terms = [x for node in nodes for x in node.args if x in partial]
        if len(terms) > 1 and len({x.dtype for x in terms}) == 1:
            totals |= dict.fromkeys(nodes, total)
            # A part of a float16 sum may overflow where the whole does not (accumulate.py).
            sent[total] = total.dtype if terms[0].dtype is DType.f16 else terms[0].dtype

    # The two groups grow where the old additions stood, so that no term lives longer.
    groups: dict[Value, tuple[Value | None, Value | None]] = {}

    def groups_of(b: Rewriter, x: Value, dtype: DType) -> tuple[Value | None, Value | None]:
        if x in groups:
            return groups[x]
        if x in partial:
            return _terms_in(b, b.new[x], dtype), None
        return None, compose.cast(b, b.new[x], dtype)

    def rule(b: Rewriter, node: Node) -> list[Value] | None:
        if (total := totals.get(node)) is None:
            return None
        parts, wholes = zip(*(groups_of(b, x, total.dtype) for x in node.args))
        part, whole = _sum(b, *parts), _sum(b, *wholes)
        if node is not total.node:
            groups[node.results[0]] = part, whole
            return None
        assert part is not None
        part = compose.cast(b, _terms_in(b, part, sent[total]), total.dtype)
        return [part if whole is None else b.add(ADD, whole, part)]

    return rewrite(graph, rule) if totals else graph


def _partial_values(program: SpmdProgram, private: set[Value]) -> set[Value]:
    """Returns the private values that are partial sums, or would be if reduced a step later."""
    partial = set[Value]()
    for step in (step for step in program.steps if isinstance(step, ComputeStep)):
        is_view = isinstance(step.node.op, Reshape | Permute) and step.node.args[0] in partial
        for x in step.writes:
            if x.value in private and (is_view or _is_partial(x)):
                partial.add(x.value)
    return partial


def _is_partial(x: ShardedValue) -> bool:
    return any(n > 1 and p == Partial(SUM) for p, n in zip(x.placements, x.mesh.shape))


def _is_part_of_sum(node: Node) -> bool:
    """Whether it is an addition, an exact cast, or the rounding that ends a 16-bit addition."""
    if type(node.op) is not Cast:
        return node.op is ADD
    (x,), dtype = node.args, node.op.to
    if x.dtype in _FLOATS and dtype.holds_all_of(x.dtype):
        return True
    operands = [y.node for y in x.node.args] if x.node.op is ADD else []
    return bool(operands) and all(type(y.op) is Cast and y.args[0].dtype is dtype for y in operands)


def _terms_in(b: Rewriter, x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else b.add(CastTerms(dtype), x)


def _sum(b: Rewriter, *terms: Value | None) -> Value | None:
    given = [x for x in terms if x is not None]
    return b.add(ADD, *given) if len(given) == 2 else next(iter(given), None)
