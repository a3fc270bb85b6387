"""The reference for each op of `fd.ops`: nvFuser's type promotion, and a PyTorch function.

It imports nothing of distfuse, so it cannot share a fault with the compiler.
"""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests import philox
from tests.grouped_reference import grouped_mm

BOOL, INTEGER, FLOAT, COMPLEX = ANY = range(4)
ORDERED, BITS, INEXACT = ANY[:3], ANY[:2], ANY[2:]
WIDEST = [torch.bool, torch.int64, torch.float64, torch.complex128]


class Rejected(Exception):
    """The op does not take these operands, or has no single right answer for them."""


IS_LENIENT = ContextVar("lenient", default=False)  # Noise must not get a case rejected.


def require(condition):
    if not (condition or IS_LENIENT.get()):
        raise Rejected


def category(dtype):
    if dtype.is_complex or dtype.is_floating_point:
        return COMPLEX if dtype.is_complex else FLOAT
    return BOOL if dtype is torch.bool else INTEGER


def dtype_of(x):
    return x.dtype if torch.is_tensor(x) else WIDEST[(bool, int, float, complex).index(type(x))]


def common_type(operands, *args):
    """Promotes the types. A number counts only if its category is higher, at its full width."""
    tensors = [x for x in operands if torch.is_tensor(x)]
    dtypes = {x.dtype for x in tensors}
    # Whether a tensor without axes counts depends on the op that made it.
    require(tensors and (len(dtypes) == 1 or all(x.ndim for x in tensors)))
    dtype = functools.reduce(torch.promote_types, dtypes)
    for number in map(dtype_of, operands):
        dtype = torch.promote_types(dtype, number) if category(number) > category(dtype) else dtype
    return dtype


def same_type(operands, *args):
    require(torch.is_tensor(operands[0]))
    require(len({x.dtype for x in operands if torch.is_tensor(x)}) == 1)
    return operands[0].dtype


def unpromoted_type(operands, *args):
    require(common_type(operands) == same_type(operands))
    return operands[0].dtype


def opmath_type(operands, *args):
    dtype = common_type(operands)
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def float_type(operands, *args):
    dtype = opmath_type(operands)
    return dtype if category(dtype) in INEXACT else torch.float32


def sum_type(operands, *args):
    return operands[0].dtype if category(operands[0].dtype) in INEXACT else torch.int64


def statistic_type(operands, *args):
    return opmath_type(operands) if category(operands[0].dtype) in INEXACT else torch.float64


def dtype_argument(operands, *args):
    return next(x for x in args if isinstance(x, torch.dtype))


@dataclass(frozen=True)
class ReferenceOp:
    """An op whose operands are cast to the type that `rule` gives, then widened for `function`."""

    function: Callable
    rule: Callable
    operands: tuple[int, ...] = (0,)  # positions among the arguments
    takes: range = ANY
    exact: bool = False  # Otherwise its results may be off by some roundings.
    rounds_inside: bool = False  # `function` takes `rounded`, for a value whose error may grow


REFERENCE_OPS, POINTWISE = {}, []


def register(rule, operands=(0,), takes=ANY, exact=False, like_torch="", **functions):
    functions |= {name: getattr(torch, name) for name in like_torch.split()}
    REFERENCE_OPS.update(
        {n: ReferenceOp(f, rule, operands, takes, exact) for n, f in functions.items()}
    )
    return list(functions)


def pointwise(rule, arity, takes, like_torch="", **functions):
    POINTWISE.extend(register(rule, tuple(range(arity)), takes, like_torch=like_torch, **functions))


def _dividing(function):
    """Integers give 0 where they divide by 0, and wrap around where they overflow."""

    def safely(a, b):
        if category(a.dtype) in INEXACT:
            return function(a, b)
        a, b, dtype = a.long(), b.long(), a.dtype
        require(a.dtype is not dtype or (a != torch.iinfo(dtype).min).all())
        return torch.where(b == 0, 0, function(a, b + (b == 0))).to(dtype)

    return safely


def _div(a, b):
    return torch.div(a, b, rounding_mode=None if category(a.dtype) in INEXACT else "trunc")


def _gcd(a, b):
    require((a.long().abs() >= 0).all() and (b.long().abs() >= 0).all())
    return torch.gcd(a.long(), b.long()).to(a.dtype)


def _logical_right_shift(a, b):
    bits = 8 * a.itemsize
    require(bits < 64)
    return torch.where((b < 0) | (b >= bits), 0, (a.long() % 2**bits) >> b).to(a.dtype)


def _nextafter(a, b):
    """One step is within the tolerance, so only the neighbourhood is checked."""
    require(a.isfinite().all() and (a != 0).all() and not b.isnan().any())
    require(not (a.requires_grad or b.requires_grad))  # PyTorch 2.11 has no derivative
    return a.expand(torch.broadcast_shapes(a.shape, b.shape))


def _lerp(start, end, weight):
    span = end - start
    return torch.where(weight.abs() < 0.5, start + weight * span, end + (weight - 1) * span)


NUMBERS, FLOATS, INTEGERS = ANY[1:], ANY[2:3], ANY[1:2]
pointwise(float_type, 1, ANY, "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid")
pointwise(float_type, 1, ANY, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh")
pointwise(float_type, 1, ORDERED, "erf erfc erfinv lgamma")
pointwise(float_type, 1, ORDERED, erfcinv=lambda x: torch.special.ndtri(x / 2) / -math.sqrt(2))
pointwise(common_type, 1, ANY, "isfinite isinf isnan isreal logical_not", exact=True)
pointwise(common_type, 1, ORDERED, "isneginf isposinf", exact=True)
pointwise(common_type, 1, ORDERED, signbit=lambda x: require(not x.isnan().any()) or x.signbit())
pointwise(opmath_type, 1, NUMBERS, "neg", exact=True)
pointwise(common_type, 1, NUMBERS, "abs")
pointwise(common_type, 1, FLOATS, "frac", silu=F.silu)
pointwise(common_type, 1, ANY[1:3], "ceil floor round trunc sign", exact=True)
pointwise(common_type, 1, ANY[1:3], "relu")
pointwise(common_type, 1, ANY, "real", exact=True)
pointwise(common_type, 1, ANY[3:], "imag", exact=True)
pointwise(common_type, 1, BITS, "bitwise_not")
pointwise(opmath_type, 2, ANY, "add mul")
pointwise(opmath_type, 2, NUMBERS, "sub pow", div=_dividing(_div))
pointwise(opmath_type, 2, ORDERED, "maximum minimum")
pointwise(
    opmath_type, 2, ANY[1:3], fmod=_dividing(torch.fmod), remainder=_dividing(torch.remainder)
)
pointwise(opmath_type, 2, ANY, "eq ne", exact=True)
pointwise(opmath_type, 2, ORDERED, "lt le gt ge", exact=True)
pointwise(common_type, 2, BITS, "bitwise_and bitwise_or bitwise_xor")
pointwise(common_type, 2, INTEGERS, "bitwise_left_shift bitwise_right_shift", gcd=_gcd)
pointwise(common_type, 2, INTEGERS, mod=_dividing(torch.fmod))
pointwise(unpromoted_type, 2, INTEGERS, logical_right_shift=_logical_right_shift)
pointwise(float_type, 2, ANY, truediv=torch.div)
pointwise(float_type, 2, ORDERED, "atan2")
pointwise(
    lambda xs, *_: require(common_type(xs).itemsize > 2) or common_type(xs),
    2,
    FLOATS,
    nextafter=_nextafter,
)
pointwise(lambda *_: torch.bool, 2, ANY, "logical_and logical_or")
pointwise(opmath_type, 3, FLOATS, lerp=_lerp)
register(opmath_type, (0, 1), NUMBERS, add_alpha=lambda a, b, alpha: a + b * alpha)
register(opmath_type, (0, 1), NUMBERS, sub_alpha=lambda a, b, alpha: a - b * alpha)
register(opmath_type, (0, 1, 2), NUMBERS, addcmul=lambda a, b, c, value: a + b * c * value)
register(common_type, (1, 2), exact=True, like_torch="where")
register(common_type, takes=ANY[1:3], like_torch="clamp")
register(
    common_type, takes=ANY[1:3], exact=True, threshold=lambda x, at, to: torch.where(x <= at, to, x)
)
register(dtype_argument, exact=True, cast=lambda x, dtype: x)


def _extreme(function, pick):
    def reduce(x, dims, keepdim):
        if all(x.shape[d] for d in dims):
            return function(x, dims, keepdim)
        limits = [False, True] if x.dtype is torch.bool else [-math.inf, math.inf]
        if category(x.dtype) == INTEGER:
            limits = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        return torch.full(x.sum(dims, keepdim).shape, pick(limits), dtype=x.dtype)

    return reduce


def _prod(x, dims, keepdim):
    if category(x.dtype) in INEXACT:  # no order of multiplying may overflow
        require(x.abs().log().nan_to_num(0, 0, 0).abs().sum(dims).le(60).all())
    for d in sorted(dims, reverse=True):
        x = x.prod(d, keepdim)
    return x


def _var_mean(x, dims, correction, keepdim):
    count = math.prod(x.shape[d] for d in dims)
    squares = (x - x.mean(dims, True)).abs().square().sum(dims, keepdim)
    return squares / max(count - correction, 0), x.mean(dims, keepdim)


def _welford(x, dims):
    count = math.prod(x.shape[d] for d in dims)
    squares, average = _var_mean(x, dims, count - 1, False)
    return average, squares, torch.full(average.shape, count)


def _batch_norm(x, weight, bias, running_mean, running_var, momentum, eps, training, last, rounded):
    x = x.movedim(1, -1) if not last else x
    variance, average = _var_mean(x, [*range(x.ndim - 1)], 0, False)
    if not training:
        variance, average = running_var, running_mean
    scale = torch.rsqrt(variance + eps)
    y = (x - rounded(average)) * scale * weight + bias
    return y if last else y.movedim(-1, 1), average, scale


def _searching(function):
    return lambda x, *args: function(x.byte() if x.dtype is torch.bool else x, *args)


def _argsort(x, dim, descending, stable):
    return x.argsort(dim=dim, descending=descending, stable=stable)


def _topk(x, k, dim, largest, is_sorted):
    """Rejects ties if there are gradients, since either of the tied elements could get one."""
    if x.requires_grad:
        gaps = x.topk(min(k + 1, x.shape[dim]), dim, largest).values.diff(dim=dim)
        require((gaps.abs() > 0).all())
    return x.topk(k, dim, largest, is_sorted).values


def _cumprod(x, dim):
    _prod(x, [dim], False)  # which rejects what might overflow
    return x.cumprod(dim)


def _running(function):
    """Rejects ties if there are gradients, since either of the tied elements could get one."""

    def running(x, dim):
        require(not x.requires_grad or (x.sort(dim).values.diff(dim=dim) != 0).all())
        return function(x, dim).values

    return running


register(sum_type, like_torch="sum cumsum", prod=_prod, cumprod=_cumprod)
register(common_type, takes=ORDERED, cummax=_running(torch.cummax), cummin=_running(torch.cummin))
register(common_type, takes=ORDERED, max=_extreme(torch.amax, min), min=_extreme(torch.amin, max))
register(statistic_type, var_mean=_var_mean, var=lambda *args: _var_mean(*args)[0])
register(common_type, takes=FLOATS, welford=_welford)
REFERENCE_OPS["batch_norm"] = ReferenceOp(
    _batch_norm, opmath_type, (0, 1, 2, 3, 4), FLOATS, rounds_inside=True
)
register(
    common_type,
    (0,),
    ORDERED,
    True,
    argmax=_searching(torch.argmax),
    argmin=_searching(torch.argmin),
)
register(common_type, (0,), ORDERED, True, argsort=_searching(_argsort))
register(common_type, (0,), ANY[1:3], topk=_topk)


def _broadcast_in_dim(x, shape, dims):
    sizes = dict(zip(dims, x.shape))
    return x.reshape([sizes.get(d, 1) for d in range(len(shape))]).expand(shape)


def _broadcast(x, flags):
    sizes = iter(x.shape)
    return x.reshape([1 if is_new else next(sizes) for is_new in flags])


def _pad(x, widths, value):
    """PyTorch refuses to crop more than there is, even if the other side grows."""
    for d, before, after in zip(range(x.ndim - 1, -1, -1), widths[::2], widths[1::2]):
        margins = [(*x.shape[:d], max(n, 0), *x.shape[d + 1 :]) for n in (before, after)]
        head, tail = (torch.full(shape, value, dtype=x.dtype) for shape in margins)
        x = torch.cat([head, x, tail], d).narrow(d, max(-before, 0), before + x.shape[d] + after)
    return x


def _same_values(x, *args):
    return x


register(common_type, exact=True, like_torch="reshape permute triu", broadcast=_broadcast, pad=_pad)
register(common_type, exact=True, broadcast_in_dim=_broadcast_in_dim, expand=torch.Tensor.expand)
register(common_type, exact=True, repeat=torch.Tensor.repeat, squeeze=torch.squeeze)
register(common_type, exact=True, slice=lambda x, *bounds: x[tuple(map(slice, *bounds))])
register(common_type, exact=True, select=lambda x, index, dim: x.select(dim, index))
register(same_type, exact=True, like_torch="cat")
COPIES = "set", "segment_set", "stride_order", "reshard", "in_chunks"
register(common_type, exact=True, **dict.fromkeys(COPIES, _same_values))


def _with_spare(x, index, dim):
    """Appends a slice of zeros, and redirects the indices that are out of range to it."""
    size = x.shape[dim]
    spare = x.new_zeros([1 if d == dim else n for d, n in enumerate(x.shape)])
    return torch.cat([x, spare], dim), index.long().where((index >= 0) & (index < size), size)


def _reading(function):
    def read(x, index, dim):
        x, index = _with_spare(x, index, dim)
        return function(x, dim, index)

    return read


def _writing(function):
    def write(x, index, values, dim):
        grown, index = _with_spare(x, index, dim)
        values = (
            values[tuple(map(slice, index.shape))] if values.ndim else values.expand(index.shape)
        )
        require(values.shape == index.shape)
        return function(grown, dim, index, values).narrow(dim, 0, x.shape[dim])

    return write


def _embedding(index, weight):
    return F.embedding(*reversed(_with_spare(weight, index, 0)))


register(
    common_type,
    exact=True,
    gather=_reading(torch.gather),
    index_select=_reading(torch.index_select),
)
register(
    common_type,
    exact=True,
    take_along_axis=_reading(lambda x, dim, index: x.take_along_dim(index, dim)),
)
register(common_type, (1,), exact=True, embedding_fwd=_embedding)
register(same_type, (0, 2), exact=True, scatter=_writing(torch.scatter))
register(same_type, (0, 2), NUMBERS, scatter_add=_writing(torch.scatter_add))


def _scores(query, key, is_causal):
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) & is_causal
    return scores.masked_fill(hidden, -math.inf)


def _attention(query, key, value, dropout, is_causal):
    scores = _scores(query, key, is_causal)
    require(value.isfinite().all() and scores.abs().nan_to_num(99, 0).le(50).all())
    return scores.softmax(-1) @ value


def _attention_backward(grad, query, key, value, output, log_sum_exp, dropout, is_causal):
    require(grad.isfinite().all())
    weights = _scores(query, key, is_causal).softmax(-1)
    pull = weights * (grad @ value.mT - (grad * output).sum(-1, True)) / math.sqrt(query.shape[-1])
    return pull @ key, pull.mT @ query, weights.mT @ grad


def _linear(x, w, bias=None):
    return x @ w.mT + (0 if bias is None else bias)


register(same_type, (0, 1), INEXACT, like_torch="matmul")
register(same_type, (0, 1, 2), INEXACT, linear=_linear)
register(same_type, (0, 1), INEXACT, grouped_mm=grouped_mm)
register(same_type, (0, 1, 2), FLOATS, sdpfa_fwd=_attention)
register(same_type, (0, 1, 2, 3, 4), FLOATS, sdpfa_bwd=_attention_backward)

_table = functools.lru_cache(64)(philox.table)


def _drawn(function, shape, rng_seed, rng_offset, dtype=torch.float32):
    require(math.prod(shape) <= 2000)
    return _table(function, math.prod(shape), rng_seed, rng_offset, dtype).view(shape)


def _drawing(function):
    return lambda a, b, shape, **state: (
        a + _drawn(function, shape, **state) * (b - a if function is philox.fraction else b)
    )


def _drawing_like(function):
    return lambda x, **state: (
        require(x.dtype is torch.float32) or _drawn(function, x.shape, **state)
    )


def _single(*_):
    return torch.float32


RANDOM_OPS = register(
    _single, (), uniform=_drawing(philox.fraction), normal=_drawing(philox.gaussian)
)
RANDOM_OPS += register(_single, (), rand_like=_drawing_like(philox.fraction))
RANDOM_OPS += register(_single, (), randn_like=_drawing_like(philox.gaussian))
register(dtype_argument, (1,), exact=True, full=lambda shape, value, dtype: value.expand(shape))
register(dtype_argument, (), exact=True, eye=lambda n, m, dtype: torch.eye(n, m).to(dtype))
register(
    dtype_argument,
    (),
    iota=lambda n, start, step, dtype: (start + torch.arange(n) * step).to(dtype),
)
