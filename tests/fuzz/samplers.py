"""The op samplers. Each extends the program from a tensor `x` by one op or a few.

`g` is the `GeneratorState`. The generator picks a sampler in proportion to its weight.
"""

import math

import torch

from tests.fuzz.cases import Ref, Size
from tests.fuzz.generator_state import AWKWARD, FLOATS, HALVES, INTEGERS, TINY
from tests.fuzz.reference_ops import (
    COMPLEX,
    FLOAT,
    INTEGER,
    POINTWISE,
    REFERENCE_OPS,
    category,
    require,
)

SAMPLERS = []


def sampler(weight):
    def register(function):
        SAMPLERS.extend([function] * weight)
        return function

    return register


def _number(g, dtype):
    """Returns a number of the type's category, which every type in that category can hold."""
    options = [(False, True), (0, 1, 2, 3, 7), (0.0, 1.0, -1.0, 0.5, 2.0, 3.0, -1.5)]
    return g.number(*options[min(category(dtype), FLOAT)])


def _operand(g, x):
    return g.broadcastable_to(x) if g.maybe(0.75) else _number(g, g.pick(g.dtype(x), g.any_dtype()))


@sampler(24)
def pointwise(g, x):
    common = ("add", "mul", "sub", "tanh", "exp", "relu")
    op = g.pick(*common if g.maybe(0.35) else POINTWISE)
    operands = [x, *(_operand(g, x) for _ in REFERENCE_OPS[op].operands[1:])]
    return g.step(op, *g.rng.sample(operands, len(operands)))


@sampler(3)
def with_numbers(g, x):
    op = g.pick("clamp", "threshold", "add_alpha", "sub_alpha", "addcmul")
    tensors = [g.broadcastable_to(x) for _ in REFERENCE_OPS[op].operands[1:]]
    return g.step(op, x, *tensors or [_number(g, g.dtype(x))], _number(g, g.dtype(x)))


@sampler(3)
def where(g, x):
    condition = (
        g.broadcastable_to(x, torch.bool) if g.maybe(0.5) else g.step("gt", x, _operand(g, x))
    )
    return g.step("where", condition, *g.rng.sample([x, _operand(g, x)], 2))


@sampler(5)
def cast(g, x):
    return g.step("cast", x, g.any_dtype())


@sampler(9)
def reduce(g, x):
    op, dims = g.pick("sum", "sum", "sum", "max", "min", "prod", "var", "var_mean"), g.some_axes(x)
    correction, keeps = [g.pick(0, 1)] * op.startswith("var"), g.maybe(0.6)
    total = g.step(op, x, dims, *correction, keeps)
    return g.step(g.pick("sub", "mul", "add"), x, total) if keeps and g.maybe(0.7) else total


@sampler(5)
def combine_reductions(g, x):
    """Sibling reductions share a kernel, and on a mesh their results may stay partial."""
    dims, keeps = g.some_axes(x), g.maybe(0.3)
    ops = g.pick(["sum", "sum"], [g.pick("sum", "max", "min", "prod") for _ in range(2)])
    operands = x, g.pick(x, g.step("mul", x, g.broadcastable_to(x)))
    totals = [g.step(op, y, dims, keeps) for op, y in zip(ops, operands)]
    return g.step(g.pick("add", "sub", "mul", "div", "maximum"), *totals)


@sampler(2)
def softmax(g, x):
    dims = g.some_axes(x)
    grown = g.step("exp", g.step("sub", x, g.step("max", x, dims, True)))
    return g.step("div", grown, g.step("sum", grown, dims, True))


@sampler(2)
def normalise(g, x):
    variance = g.step("var_mean", x, g.some_axes(x), 0, True)
    centred = g.step("sub", x, Ref(variance.name, 1))
    y = g.step("mul", centred, g.step("rsqrt", g.step("add", variance, 0.5)))
    return g.step("mul", y, g.broadcastable_to(y))


@sampler(1)
def welford(g, x):
    return g.step("welford", x, g.some_axes(x))


@sampler(1)
def batch_norm(g, x):
    require(g.ndim(x) >= 2 and g.dtype(x) in FLOATS)
    is_last, is_training = g.maybe(0.5), g.maybe(0.7)
    channels = [g.axes(x)[-1 if is_last else 1]]
    dtype = torch.float64 if g.dtype(x) is torch.float64 else torch.float32
    vectors = [g.new_input(channels, dtype, "positive") for _ in range(2 if is_training else 4)]
    running = [None, None] * is_training
    return g.step("batch_norm", x, *vectors, *running, 0.1, 1e-3, is_training, is_last)


@sampler(3)
def along_an_axis(g, x):
    dim = g.axis(x)
    match g.pick("scan", "scan", "argmax", "argmin", "argsort", "topk", "routing"):
        case "scan":
            return g.step(g.pick("cumsum", "cumsum", "cumprod", "cummax", "cummin"), x, dim)
        case "routing":
            return _routed(g, x, dim)
        case "argsort":
            return g.step("argsort", x, dim, g.maybe(0.5), True)
        case "topk":
            return g.step("topk", x, g.number(1, 2, 3, 40), dim, g.maybe(0.5), True)
        case op:
            return g.step(op, x, g.pick(dim, dim, None), g.maybe(0.5))


def _routed(g, x, dim):
    """Sends each slice to k experts, scales it by their numbers, and puts it back in order."""
    k, experts = g.pick(1, 2, 8), g.pick(1, 3, 64, 300)
    rows = tuple(n * k for n in g.axes(x)[dim])
    keys = g.new_input([rows], g.pick(torch.int32, torch.int64), "index", g.fixed(experts + 1))
    keys = g.step("clamp", keys, 0, experts - 1)
    order = g.step("argsort", keys, 0, False, True)
    sent = g.step("index_select", x, g.step("div", order, k), dim)
    sorted_keys = g.step("index_select", keys, order, 0)
    scales = g.step("broadcast", sorted_keys, [d != dim for d in range(g.ndim(x))])
    inverse = g.step("argsort", order, 0, False, True)
    return g.step("index_select", g.step("mul", sent, scales), inverse, dim)


@sampler(6)
def permute(g, x):
    return g.step("permute", x, g.order(x))


@sampler(6)
def reshape(g, x):
    sizes, dim = g.sizes(x), g.axis(x)
    match g.pick("merge", "merge", "split", "split", "shuffle", "like"):
        case "merge":
            end = g.rng.randint(dim, len(sizes) - 1) + 1
            sizes[dim:end] = [g.pick(Size(x, tuple(range(dim, end))), -1)]
        case "split":
            factors = [n for n in (1, 2, 3, 4, 8, 16) if math.gcd(*g.axes(x)[dim]) % n == 0]
            sizes[dim : dim + 1] = g.rng.sample([g.pick(*factors[-3:]), -1], 2)
        case "shuffle":
            g.rng.shuffle(sizes)
        case "like":
            sizes = g.sizes(g.pick(*g.tensors))
    return g.step("reshape", x, sizes)


@sampler(5)
def slice_or_select(g, x):
    first, ndim = g.axis(x), g.ndim(x)
    if g.maybe(0.2):
        return g.step("select", x, g.number(0, 1, 2, -1), first)
    starts, ends, steps = [0] * ndim, [2**62] * ndim, [1] * ndim
    for dim in sorted({first, g.pick(first, g.axis(x))}):
        middle = max(min(g.axes(x)[dim]) // 2, 2)
        starts[dim], steps[dim] = g.number(0, 0, 1, 2, middle), g.pick(1, 1, 1, 2, 3)
        ends[dim] = g.number(2**62, 2**62, middle + 1, 2 * middle)
    return g.step("slice", x, starts, ends, steps)


@sampler(3)
def pad(g, x):
    widths = [g.pick(0, 0, g.number(1, 2, 3, 8, -1, -2)) for _ in range(2 * g.axis(x) + 2)]
    require(category(g.dtype(x)) != COMPLEX)
    return g.step("pad", x, widths, _number(g, g.dtype(x)))


@sampler(4)
def cat(g, x):
    dim, pieces = g.axis(x), [x]
    for _ in range(g.pick(1, 1, 2, 3)):
        axes = [g.new_axis() if k == dim else n for k, n in enumerate(g.axes(x))]
        earlier = [y for y in g.tensors if (g.axes(y), g.dtype(y)) == (g.axes(x), g.dtype(x))]
        pieces.append(g.pick(*earlier) if g.maybe(0.5) else g.new_input(axes, g.dtype(x)))
    return g.step("cat", g.rng.sample(pieces, len(pieces)), dim)


@sampler(4)
def broadcast(g, x):
    sizes, ndim = g.sizes(x), g.ndim(x)
    at, size = g.rng.randint(0, ndim), g.number(*TINY, 16, 33)
    shape = [*sizes[:at], size, *sizes[at:]]
    if g.maybe(0.3):
        return g.step("repeat", x, [g.pick(1, 1, 2, 3) for _ in range(ndim + g.pick(0, 1))])
    if g.maybe(0.5):
        return g.step("broadcast_in_dim", x, shape, [k for k in range(ndim + 1) if k != at])
    y = g.step("broadcast", x, [k == at for k in range(ndim + 1)])
    return g.step("expand", y, shape) if g.maybe(0.8) else g.step("squeeze", y, [at])


@sampler(1)
def triu(g, x):
    return g.step("triu", x, g.pick(-1, 0, 1, 3))


@sampler(3)
def copy(g, x):
    op = g.pick("set", "segment_set", "segment_set", "stride_order")
    return g.step(op, x, *[g.order(x)] * (op == "stride_order"))


def _indices(g, axes, high, kind="index"):
    return g.new_input(axes, g.pick(torch.int64, torch.int64, torch.int32), kind, high)


@sampler(4)
def gather(g, x):
    dim, axes = g.axis(x), g.axes(x)
    op = g.pick("gather", "take_along_axis", "index_select", "embedding_fwd")
    if op == "embedding_fwd":
        require(len(axes) == 2)
        return g.step(op, _indices(g, [g.new_axis(TINY) for _ in range(g.pick(1, 2))], axes[0]), x)
    shape = [g.new_axis() if k == dim else n for k, n in enumerate(axes)]
    if op == "index_select" and g.maybe(0.3):  # by indices that the program computes
        size = Size(x, (dim,))
        return g.step(
            op, x, g.step("remainder", g.step("iota", size, 1, 3, torch.int64), size), dim
        )
    return g.step(
        op, x, _indices(g, shape[dim:][:1] if op == "index_select" else shape, axes[dim]), dim
    )


@sampler(3)
def scatter(g, x):
    dim, axes, adds = g.axis(x), g.axes(x), g.maybe(0.6)
    high, count = axes[dim], g.new_axis()
    axes[dim] = count if adds else tuple(map(min, count, high))
    index = _indices(g, axes, high, "index" if adds else "distinct")
    if g.maybe(0.2):
        values = _number(g, g.dtype(x))
    elif g.maybe(0.5):
        x, values = g.new_input(g.axes(x), g.dtype(x)), x
    else:
        values = g.new_input(axes, g.dtype(x))
    return g.step("scatter_add" if adds else "scatter", x, index, values, dim)


@sampler(6)
def matmul(g, x):
    """Reductions often follow, since an epilogue can begin them."""
    y = _product(g, x)
    if not g.ndim(y) or g.maybe(0.6):
        return y
    y = g.step("mul", y, g.broadcastable_to(y)) if g.maybe(0.5) else y
    *rows, column = range(g.ndim(y))
    dims, op = (
        g.pick([column], rows or [column], [*rows, column]),
        g.pick("sum", "max", "exp", "var"),
    )
    if op == "var":
        return g.step(op, y, dims, 0, False)
    if op == "exp":
        op, y = "sum", g.step("exp", g.step("sub", y, g.step("max", y, dims, True)))
    return g.step(op, y, dims, False)


def _product(g, x):
    require(g.ndim(x))
    if g.maybe(0.4):
        x = g.step("cast", x, g.pick(*HALVES))
    *batch, inner = g.axes(x)
    dtype, outer = g.dtype(x), g.new_axis(TINY, AWKWARD, [8, 16, 64, 72, 128, 264])
    match g.pick("linear", "linear", "gated", "right", "left", "square"):
        case "linear":
            bias = g.new_input([outer], dtype) if g.maybe(0.5) else None
            return g.step("linear", x, g.new_input([outer, inner], dtype), bias)
        case "gated":
            gate, up = (
                g.step("linear", x, g.new_input([outer, inner], dtype), None) for _ in range(2)
            )
            return g.step("mul", g.step("silu", gate), up)
        case "right":
            axes = g.pick([inner], [inner, outer], [*batch[:-1], inner, outer])
            return g.step("matmul", x, g.new_input(axes, dtype))
        case "left":
            return g.step("matmul", g.new_input([outer, g.axes(x)[-2:][0]], dtype), x)
    order = [*range(len(batch) - 1), len(batch), len(batch) - 1]
    return g.step("matmul", x, g.step("permute", x, order if batch else [0]))


@sampler(2)
def grouped_matmul(g, x):
    """The offsets are in no order, which gives empty groups, and leave a rest that is in none."""
    require(g.ndim(x) == 2)
    if g.maybe(0.7):
        x = g.step("cast", x, g.pick(*HALVES))
    (rows, inner), dtype = g.axes(x), g.dtype(x)
    outer, groups = g.new_axis(TINY, AWKWARD, [8, 16, 64, 72, 128]), g.new_axis(TINY)

    def offsets(axis):
        return g.new_input(
            [groups], g.pick(torch.int32, torch.int64), "index", [n + 2 for n in axis]
        )

    match g.pick("m", "gathered", "gated", "n", "k"):
        case "n":
            return g.step(
                "grouped_mm", g.new_input([groups, outer, rows], dtype), x, offsets(inner)
            )
        case "k":
            transposed = g.step("permute", x, [1, 0])
            return g.step(
                "grouped_mm", transposed, g.new_input([rows, outer], dtype), offsets(rows)
            )
        case "gathered":
            index = g.new_input([g.new_axis(AWKWARD)], torch.int64, "index", rows)
            x, rows = g.step("index_select", x, index, 0), g.axes(index)[0]
        case "gated":
            ends = offsets(rows)
            gate, up = (
                g.step("grouped_mm", x, g.new_input([groups, inner, outer], dtype), ends)
                for _ in range(2)
            )
            return g.step("mul", g.step("silu", gate), up)
    return g.step("grouped_mm", x, g.new_input([groups, inner, outer], dtype), offsets(rows))


@sampler(1)
def attention(g, x):
    x = g.step("tanh", x)
    x = g.step("broadcast", x, [True] * (4 - g.ndim(x)) + [False] * g.ndim(x))
    x, axes = g.step("cast", x, g.pick(*FLOATS)), g.axes(x)
    keys = [*axes[:-2], g.new_axis(), axes[-1]]
    require(all(map(min, keys)))
    operands = x, g.new_input(keys, g.dtype(x), "normal"), g.new_input(keys, g.dtype(x), "normal")
    options = 0.0, g.maybe(0.5)
    y = g.step("sdpfa_fwd", *operands, *options)
    if g.differentiates or g.maybe(0.6):
        return y
    grad = g.new_input(axes, g.dtype(x), "normal")
    return g.step("sdpfa_bwd", grad, *operands, y, Ref(y.name, 1), *options)


@sampler(3)
def factory(g, x):
    sizes, dtype = g.sizes(x), g.pick(*FLOATS, *INTEGERS[:4])
    state = {"rng_seed": g.rng.getrandbits(40), "rng_offset": g.pick(0, 1, 2**33)}
    match g.pick("full", "iota", "eye", "uniform", "normal", "rand_like", "randn_like"):
        case "full":
            y = g.step("full", sizes, _number(g, dtype), dtype)
        case "iota":
            require(sizes)
            start, step = (1, 2) if category(dtype) == INTEGER else (-1.0, 0.25)
            y = g.step("iota", sizes[-1], start, step, dtype)
        case "eye":
            require(len(sizes) >= 2)
            y = g.step("eye", *sizes[-2:], dtype)
        case "uniform" | "normal" as op:
            y = g.step(op, 0.5, 2.0, sizes, **state)
        case op:
            y = g.step(op, x, **state)
    return g.step(g.pick("add", "mul"), x, y)


@sampler(12)
def annotate(g, x):
    require(g.meshes)
    if g.maybe(0.3):
        return g.step("in_chunks", x, g.axis(x), g.pick(2, 3, 4))
    return g.step("reshard", x, g.random_sharding(g.ndim(x)))
