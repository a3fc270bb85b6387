"""Emits the scalar code that computes elements of values inside one stage.

`stages.py` passes in the elements that it wants. `compute` walks back from them to inputs and
on-chip buffers, inlines every op on the way, and adds the statements to the stage's `Body`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import permutations

from distfuse.codegen import kernel_ir as k
from distfuse.codegen.elements import Element, Mask, indirect_indices, walk
from distfuse.codegen.lowering.body import Body, Computed
from distfuse.codegen.lowering.context import Context
from distfuse.ir.dtypes import DType
from distfuse.ir.errors import ScheduleError
from distfuse.ir.expr import Expr, Int, provably_le, symbols
from distfuse.ir.graph import Value
from distfuse.ir.op import Combiner, Pointwise, View
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.leaves import Constant, Iota
from distfuse.ir.ops.peer import Receive
from distfuse.ir.ops.pointwise import ADD, ERF, EXP, TANH, Cast, Function
from distfuse.ir.simplify import constant_in


def compute(
    body: Body, wanted: Sequence[Element], known: Mapping[Value, Computed] = {}
) -> list[Computed]:
    """Of a `known` value, only the element that the loops are at may be needed."""
    context = body.context
    computed: dict[Element, Computed] = {}

    def is_on_chip(element: Element) -> bool:
        """A gather could need any thread's element, so it is computed from the inputs again."""
        return element.value in context.buffers and not indirect_indices(element.at)

    for element, operands in walk(wanted, lambda x: is_on_chip(x) or x.value in context.inputs):
        for symbol in indirect_indices(element.at + element.mask):
            if symbol not in body.loops.indirect:
                body.load_index(symbol, computed[symbol.source])
        if element.value in known:
            computed[element] = known[element.value]
        elif is_on_chip(element):
            computed[element] = _read_buffer(body, element)
        elif element.value in context.inputs:
            computed[element] = _read_input(body, element)
        elif (fused := _one_plus(context, element)) and (x := computed.get(fused[1])):
            call = k.CudaExpr(f"one_plus_{fused[0]}({{0}})", (x.scalar,))
            computed[element] = body.let(DType.f32, call, x.level)
        else:
            computed[element] = _evaluate(body, element, [(e, computed[e]) for e in operands])
    return [computed[element] for element in wanted]


def _one_plus(context: Context, element: Element) -> tuple[str, Element] | None:
    """Returns the function's name and `x` if the element is `1 + tanh(x)` or `1 + erf(x)`.

    The forms of these in math.cuh take half the instructions or fewer, and do not cancel.
    """
    node = element.value.node
    if node.op != ADD or element.value.dtype is not DType.f32:
        return None
    for one, other in permutations(node.args):
        op = other.node.op
        is_known = op == TANH or (op == ERF and node not in context.segment.precision_sensitive)
        is_ours = not any(map(context.is_materialised, (one, other, *one.node.args)))
        if is_ours and is_known and isinstance(op, Function) and constant_in(one) == 1:
            return op.name, element._replace(value=other.node.args[0])
    return None


def _read_buffer(body: Body, element: Element) -> Computed:
    (value, index, mask), context, loops = element, body.context, body.loops
    buffer = context.buffers[value]
    address = buffer.address(context, loops, index)
    inside = provably_le(0, address) and provably_le(address, buffer.array.size - 1)
    if inside:  # a stage writes every entry of its buffer, so no predicate is needed
        return body.load(buffer.array, address, ())
    units = (root for root in loops.nest.roots if root.extent == 1)  # no index names these
    roots = frozenset(units).union(*map(symbols, index))
    return body.load(buffer.array, address, loops.in_range(roots, mask))


def _read_input(body: Body, element: Element) -> Computed:
    if isinstance(source := body.context.inputs[element.value], k.Variable):
        return Computed(source, 0)
    return body.load(*in_memory(body, element))


def in_memory(body: Body, element: Element) -> tuple[k.Array, Int, Mask]:
    """Returns an input's array, the element's address, and the predicate that it is in bounds."""
    array, storage = body.context.inputs[element.value], body.context.segment.inputs[element.value]
    assert storage and isinstance(array, k.Array)
    address = storage.layout.address(element.at)
    return array, body.loops.resolve(address), body.loops.in_range(symbols(address), element.mask)


def _combined(
    body: Body, combiner: Combiner, dtype: DType, entries: Sequence[k.ScalarExpr], level: int
) -> Computed:
    """Combines the entries from first to last, and rounds only the total."""
    wide = dtype.arithmetic
    total: k.ScalarExpr
    total, *others = (k.CudaExpr(Cast(wide).cuda(dtype), (x,)) for x in entries)
    for entry in others:
        step = k.CudaExpr(combiner.function.cuda(wide, wide), (total, entry))
        total = body.let(wide, step, level).scalar
    return body.let(dtype, k.CudaExpr(Cast(dtype).cuda(wide), (total,)), level)


def _evaluate(body: Body, element: Element, operands: list[tuple[Element, Computed]]) -> Computed:
    value, loops = element.value, body.loops
    level = max((operand.level for _, operand in operands), default=0)

    def position(x: Int) -> Computed:
        return Computed(k.Position(x, value.dtype), loops.level(x))

    match value.node.op:
        case Constant(number):
            return (
                position(number)
                if isinstance(number, Expr)
                else Computed(k.Literal(number, value.dtype), 0)
            )
        case Iota():
            return position(loops.resolve(element.at[0]))
        case op if (
            op == EXP
            and value.dtype is DType.f32
            and value.node not in body.context.segment.precision_sensitive
        ):
            return body.let(
                value.dtype, k.CudaExpr("fast_exp({0})", (operands[0][1].scalar,)), level
            )
        case Pointwise() as op:
            template = op.cuda(*(arg.dtype for arg in value.node.args))
            return body.let(
                value.dtype, k.CudaExpr(template, tuple(c.scalar for _, c in operands)), level
            )
        case Gather(dim):
            (_, index), (_, entry) = operands
            extent = k.Position(value.node.args[0].shape[dim], DType.i64)
            zero = k.Literal(0, value.dtype)
            inside = k.CudaExpr(
                "{0} >= 0 && {0} < {1} ? {2} : {3}", (index.scalar, extent, entry.scalar, zero)
            )
            return body.let(value.dtype, inside, level)
        case Receive(combiner) if combiner:
            return _combined(body, combiner, value.dtype, [c.scalar for _, c in operands], level)
        case Receive():
            return operands[-1][1]
        case View() if len(operands) == 1:
            return operands[0][1]
        case View():
            result = operands[-1][1].scalar
            for source, operand in reversed(operands[:-1]):
                mask = loops.simplified(map(loops.resolve, source.mask[len(element.mask) :]))
                result = k.Select(mask, operand.scalar, result) if mask else operand.scalar
                level = max(level, loops.level(*mask))
            return body.let(value.dtype, result, level)
    raise ScheduleError(f"{value} needs a stage of its own, before those that read it")
