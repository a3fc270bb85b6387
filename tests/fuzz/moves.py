"""Ways to go on from a tensor `x`, each by one op or a few. `d` is the draft."""

import math

import torch

from tests.fuzz.cases import Ref, Size
from tests.fuzz.drafts import AWKWARD, FLOATS, HALVES, INTEGERS, TINY
from tests.fuzz.meanings import COMPLEX, FLOAT, INTEGER, MEANINGS, POINTWISE, category, require

MOVES = []


def move(weight):
    def register(function):
        MOVES.extend([function] * weight)
        return function

    return register


def _number(d, dtype):
    """Of the type's category, and one that every type of it holds."""
    options = [(False, True), (0, 1, 2, 3, 7), (0.0, 1.0, -1.0, 0.5, 2.0, 3.0, -1.5)]
    return d.number(*options[min(category(dtype), FLOAT)])


def _operand(d, x):
    return d.partner(x) if d.maybe(0.75) else _number(d, d.pick(d.dtype(x), d.any_dtype()))


@move(24)
def pointwise(d, x):
    common = ("add", "mul", "sub", "tanh", "exp", "relu")
    op = d.pick(*common if d.maybe(0.35) else POINTWISE)
    operands = [x, *(_operand(d, x) for _ in MEANINGS[op].operands[1:])]
    return d.step(op, *d.choose.sample(operands, len(operands)))


@move(3)
def with_numbers(d, x):
    op = d.pick("clamp", "threshold", "add_alpha", "sub_alpha", "addcmul")
    tensors = [d.partner(x) for _ in MEANINGS[op].operands[1:]]
    return d.step(op, x, *tensors or [_number(d, d.dtype(x))], _number(d, d.dtype(x)))


@move(3)
def where(d, x):
    condition = d.partner(x, torch.bool) if d.maybe(0.5) else d.step("gt", x, _operand(d, x))
    return d.step("where", condition, *d.choose.sample([x, _operand(d, x)], 2))


@move(5)
def cast(d, x):
    return d.step("cast", x, d.any_dtype())


@move(9)
def reduce(d, x):
    op, dims = d.pick("sum", "sum", "sum", "max", "min", "prod", "var", "var_mean"), d.some_axes(x)
    correction, keeps = [d.pick(0, 1)] * op.startswith("var"), d.maybe(0.6)
    total = d.step(op, x, dims, *correction, keeps)
    return d.step(d.pick("sub", "mul", "add"), x, total) if keeps and d.maybe(0.7) else total


@move(5)
def combine_totals(d, x):
    """Siblings share a kernel, and on a mesh they may stay pending through what follows."""
    dims, keeps = d.some_axes(x), d.maybe(0.3)
    ops = d.pick(["sum", "sum"], [d.pick("sum", "max", "min", "prod") for _ in range(2)])
    operands = x, d.pick(x, d.step("mul", x, d.partner(x)))
    totals = [d.step(op, y, dims, keeps) for op, y in zip(ops, operands)]
    return d.step(d.pick("add", "sub", "mul", "div", "maximum"), *totals)


@move(2)
def softmax(d, x):
    dims = d.some_axes(x)
    grown = d.step("exp", d.step("sub", x, d.step("max", x, dims, True)))
    return d.step("div", grown, d.step("sum", grown, dims, True))


@move(2)
def normalise(d, x):
    variance = d.step("var_mean", x, d.some_axes(x), 0, True)
    centred = d.step("sub", x, Ref(variance.name, 1))
    y = d.step("mul", centred, d.step("rsqrt", d.step("add", variance, 0.5)))
    return d.step("mul", y, d.partner(y))


@move(1)
def welford(d, x):
    return d.step("welford", x, d.some_axes(x))


@move(1)
def batch_norm(d, x):
    require(d.ndim(x) >= 2 and d.dtype(x) in FLOATS)
    is_last, is_training = d.maybe(0.5), d.maybe(0.7)
    channels = [d.axes(x)[-1 if is_last else 1]]
    dtype = torch.float64 if d.dtype(x) is torch.float64 else torch.float32
    vectors = [d.given(channels, dtype, "positive") for _ in range(2 if is_training else 4)]
    running = [None, None] * is_training
    return d.step("batch_norm", x, *vectors, *running, 0.1, 1e-3, is_training, is_last)


@move(3)
def along_an_axis(d, x):
    dim = d.axis(x)
    match d.pick("cumsum", "cumsum", "argmax", "argmin", "argsort", "topk"):
        case "cumsum":
            return d.step("cumsum", x, dim)
        case "argsort":
            return d.step("argsort", x, dim, d.maybe(0.5), True)
        case "topk":
            return d.step("topk", x, d.number(1, 2, 3, 40), dim, d.maybe(0.5), True)
        case op:
            return d.step(op, x, d.pick(dim, dim, None), d.maybe(0.5))


@move(6)
def permute(d, x):
    return d.step("permute", x, d.order(x))


@move(6)
def reshape(d, x):
    sizes, dim = d.sizes(x), d.axis(x)
    match d.pick("merge", "merge", "split", "split", "shuffle", "like"):
        case "merge":
            end = d.choose.randint(dim, len(sizes) - 1) + 1
            sizes[dim:end] = [d.pick(Size(x, tuple(range(dim, end))), -1)]
        case "split":
            factors = [n for n in (1, 2, 3, 4, 8, 16) if math.gcd(*d.axes(x)[dim]) % n == 0]
            sizes[dim : dim + 1] = d.choose.sample([d.pick(*factors[-3:]), -1], 2)
        case "shuffle":
            d.choose.shuffle(sizes)
        case "like":
            sizes = d.sizes(d.pick(*d.tensors))
    return d.step("reshape", x, sizes)


@move(5)
def cut(d, x):
    first, ndim = d.axis(x), d.ndim(x)
    if d.maybe(0.2):
        return d.step("select", x, d.number(0, 1, 2, -1), first)
    starts, ends, steps = [0] * ndim, [2**62] * ndim, [1] * ndim
    for dim in sorted({first, d.pick(first, d.axis(x))}):
        middle = max(min(d.axes(x)[dim]) // 2, 2)
        starts[dim], steps[dim] = d.number(0, 0, 1, 2, middle), d.pick(1, 1, 1, 2, 3)
        ends[dim] = d.number(2**62, 2**62, middle + 1, 2 * middle)
    return d.step("slice", x, starts, ends, steps)


@move(3)
def pad(d, x):
    widths = [d.pick(0, 0, d.number(1, 2, 3, 8, -1, -2)) for _ in range(2 * d.axis(x) + 2)]
    require(category(d.dtype(x)) != COMPLEX)
    return d.step("pad", x, widths, _number(d, d.dtype(x)))


@move(4)
def cat(d, x):
    dim, pieces = d.axis(x), [x]
    for _ in range(d.pick(1, 1, 2, 3)):
        axes = [d.new_axis() if k == dim else n for k, n in enumerate(d.axes(x))]
        earlier = [y for y in d.tensors if (d.axes(y), d.dtype(y)) == (d.axes(x), d.dtype(x))]
        pieces.append(d.pick(*earlier) if d.maybe(0.5) else d.given(axes, d.dtype(x)))
    return d.step("cat", d.choose.sample(pieces, len(pieces)), dim)


@move(4)
def grow(d, x):
    sizes, ndim = d.sizes(x), d.ndim(x)
    at, size = d.choose.randint(0, ndim), d.number(*TINY, 16, 33)
    shape = [*sizes[:at], size, *sizes[at:]]
    if d.maybe(0.3):
        return d.step("repeat", x, [d.pick(1, 1, 2, 3) for _ in range(ndim + d.pick(0, 1))])
    if d.maybe(0.5):
        return d.step("broadcast_in_dim", x, shape, [k for k in range(ndim + 1) if k != at])
    y = d.step("broadcast", x, [k == at for k in range(ndim + 1)])
    return d.step("expand", y, shape) if d.maybe(0.8) else d.step("squeeze", y, [at])


@move(1)
def triu(d, x):
    return d.step("triu", x, d.pick(-1, 0, 1, 3))


@move(3)
def copy(d, x):
    op = d.pick("set", "segment_set", "segment_set", "stride_order")
    return d.step(op, x, *[d.order(x)] * (op == "stride_order"))


def _indices(d, axes, high, kind="index"):
    return d.given(axes, d.pick(torch.int64, torch.int64, torch.int32), kind, high)


@move(4)
def look_up(d, x):
    dim, axes = d.axis(x), d.axes(x)
    op = d.pick("gather", "take_along_axis", "index_select", "embedding_fwd")
    if op == "embedding_fwd":
        require(len(axes) == 2)
        return d.step(op, _indices(d, [d.new_axis(TINY) for _ in range(d.pick(1, 2))], axes[0]), x)
    shape = [d.new_axis() if k == dim else n for k, n in enumerate(axes)]
    if op == "index_select" and d.maybe(0.3):  # by indices that the program computes
        size = Size(x, (dim,))
        return d.step(
            op, x, d.step("remainder", d.step("iota", size, 1, 3, torch.int64), size), dim
        )
    return d.step(
        op, x, _indices(d, shape[dim:][:1] if op == "index_select" else shape, axes[dim]), dim
    )


@move(3)
def scatter(d, x):
    dim, axes, adds = d.axis(x), d.axes(x), d.maybe(0.6)
    high, count = axes[dim], d.new_axis()
    axes[dim] = count if adds else tuple(map(min, count, high))
    index = _indices(d, axes, high, "index" if adds else "distinct")
    if d.maybe(0.2):
        values = _number(d, d.dtype(x))
    elif d.maybe(0.5):
        x, values = d.given(d.axes(x), d.dtype(x)), x
    else:
        values = d.given(axes, d.dtype(x))
    return d.step("scatter_add" if adds else "scatter", x, index, values, dim)


@move(6)
def multiply(d, x):
    require(d.ndim(x))
    if d.maybe(0.4):
        x = d.step("cast", x, d.pick(*HALVES))
    *batch, inner = d.axes(x)
    dtype, outer = d.dtype(x), d.new_axis(TINY, AWKWARD, [8, 16, 64, 72, 128, 264])
    match d.pick("linear", "linear", "gated", "right", "left", "square"):
        case "linear":
            bias = d.given([outer], dtype) if d.maybe(0.5) else None
            return d.step("linear", x, d.given([outer, inner], dtype), bias)
        case "gated":
            gate, up = (d.step("linear", x, d.given([outer, inner], dtype), None) for _ in range(2))
            return d.step("mul", d.step("silu", gate), up)
        case "right":
            axes = d.pick([inner], [inner, outer], [*batch[:-1], inner, outer])
            return d.step("matmul", x, d.given(axes, dtype))
        case "left":
            return d.step("matmul", d.given([outer, d.axes(x)[-2:][0]], dtype), x)
    order = [*range(len(batch) - 1), len(batch), len(batch) - 1]
    return d.step("matmul", x, d.step("permute", x, order if batch else [0]))


@move(1)
def attend(d, x):
    x = d.step("tanh", x)
    x = d.step("broadcast", x, [True] * (4 - d.ndim(x)) + [False] * d.ndim(x))
    x, axes = d.step("cast", x, d.pick(*FLOATS)), d.axes(x)
    keys = [*axes[:-2], d.new_axis(), axes[-1]]
    require(all(map(min, keys)))
    operands = x, d.given(keys, d.dtype(x), "normal"), d.given(keys, d.dtype(x), "normal")
    options = 0.0, d.maybe(0.5)
    y = d.step("sdpfa_fwd", *operands, *options)
    if d.differentiates or d.maybe(0.6):
        return y
    grad = d.given(axes, d.dtype(x), "normal")
    return d.step("sdpfa_bwd", grad, *operands, y, Ref(y.name, 1), *options)


@move(3)
def make(d, x):
    sizes, dtype = d.sizes(x), d.pick(*FLOATS, *INTEGERS[:4])
    state = {"rng_seed": d.choose.getrandbits(40), "rng_offset": d.pick(0, 1, 2**33)}
    match d.pick("full", "iota", "eye", "uniform", "normal", "rand_like", "randn_like"):
        case "full":
            y = d.step("full", sizes, _number(d, dtype), dtype)
        case "iota":
            require(sizes)
            start, step = (1, 2) if category(dtype) == INTEGER else (-1.0, 0.25)
            y = d.step("iota", sizes[-1], start, step, dtype)
        case "eye":
            require(len(sizes) >= 2)
            y = d.step("eye", *sizes[-2:], dtype)
        case "uniform" | "normal" as op:
            y = d.step(op, 0.5, 2.0, sizes, **state)
        case op:
            y = d.step(op, x, **state)
    return d.step(d.pick("add", "mul"), x, y)


@move(12)
def annotate(d, x):
    require(d.grids)
    if d.maybe(0.3):
        return d.step("in_chunks", x, d.axis(x), d.pick(2, 3, 4))
    return d.step("reshard", x, d.placed(d.ndim(x)))
