"""Random programs, each of which can run through `fd.ops` or in eager PyTorch.

Values stay near 1, so that one tolerance fits all. No step depends on a size, except through the
shapes of its operands, so one program serves inputs of many sizes.
"""

import random

import torch
import torch.nn.functional as F


class Program:
    def __init__(self, seed, length=8, ndim=3, matmuls=True, indexing=False):
        self.seed, self.length, self.ndim = seed, length, ndim
        self.steps = _STEPS + [_matmul] * matmuls + _INDEXING * indexing

    def define(self, ops, *inputs, annotate=lambda x: x):
        """`annotate` gets each step's result, and must give the same global tensor."""
        return self._run(_Recorded(ops), inputs, annotate)

    def reference(self, *inputs):
        return self._run(_Eager(), inputs)

    def _run(self, t, inputs, annotate=lambda x: x):
        """All values have the inputs' shape, so that any two can be combined."""
        rng, values = random.Random(self.seed), list(inputs)
        for _ in range(self.length):
            x, y = rng.choice(values[-3:]), rng.choice(values)
            values.append(annotate(rng.choice(self.steps)(t, rng, x, y)))
        last = rng.choice(_ENDINGS)(t, rng, values[-1])
        return [
            last,
            *rng.sample(values[len(inputs) : -1], rng.randrange(min(self.length, 2))),
        ]


def _dims(rng, x):
    return sorted(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))


def _order(rng, x):
    return rng.sample(range(x.ndim), x.ndim)


def _arithmetic(t, rng, x, y):
    return rng.choice([lambda: (x + y) * 0.5, lambda: t.tanh(x * y), lambda: t.tanh(x) - y * 0.5])()


def _centre(t, rng, x, y):
    return y * 0.5 + t.tanh(t.sum(x, _dims(rng, x), True) * 0.1)


def _softmax(t, rng, x, y):
    dims = _dims(rng, x)
    e = t.exp(x - t.max(x, dims, True))
    return e / t.sum(e, dims, True) + y


def _normalise(t, rng, x, y):
    variance, mean = t.var_mean(x, _dims(rng, x))
    return (x - mean) * t.rsqrt(variance + 0.5)


def _transposed(t, rng, x, y):
    order = _order(rng, x)
    return t.permute(t.tanh(t.permute(x, order)), [order.index(d) for d in range(x.ndim)]) + y * 0.5


def _scrambled(t, rng, x, y):
    return t.reshape(t.permute(x, _order(rng, x)), t.sizes(y)) * 0.5 + y * 0.5


def _flattened(t, rng, x, y):
    d, sizes = rng.randrange(x.ndim - 1), t.sizes(x)
    merged = t.reshape(x, [*sizes[:d], sizes[d] * sizes[d + 1], *sizes[d + 2 :]])
    return t.reshape(merged - t.max(merged, [d], True) * 0.5, sizes)


def _rolled(t, rng, x, y):
    d, cut = rng.randrange(x.ndim), rng.randint(1, 3)
    return t.cat([t.narrow(x, d, cut, None), t.tanh(t.narrow(y, d, 0, cut))], d)


def _shifted(t, rng, x, y):
    shift = rng.choice([-1, 1])
    return t.pad(x, [0, 0] * rng.randrange(x.ndim) + [shift, -shift]) * 0.5 + y * 0.5


def _matmul(t, rng, x, y):
    swap = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return t.tanh(t.matmul(t.tanh(t.matmul(x, t.permute(y, swap)) * 0.05), x) * 0.1)


def _projected(t, rng, x, y):
    """Multiplies by a square matrix, as a linear layer would."""
    first = t.sum(y, list(range(x.ndim - 2)), False) * 0.2
    weight = t.tanh(t.matmul(t.permute(first, [1, 0]), first) * 0.1) * 0.2
    return t.tanh(t.linear(x, weight))


def _looked_up(t, rng, x, y):
    d = rng.randrange(x.ndim)
    return t.index_select(x, t.positions(x, d, rng.randint(2, 5)), d)


def _accumulated(t, rng, x, y):
    d = rng.randrange(x.ndim)
    return t.tanh(t.index_add(y, t.positions(x, d, rng.randint(2, 5)), x, d) * 0.5)


def _scanned(t, rng, x, y):
    return t.tanh(t.cumsum(x, rng.randrange(x.ndim)) * 0.1)


_INDEXING = [_projected, _projected, _looked_up, _accumulated, _scanned]
_STEPS = [_arithmetic, _arithmetic, _centre, _softmax, _normalise, _transposed, _scrambled]
_STEPS += [_flattened, _rolled, _shifted]
_ENDINGS = [
    lambda t, rng, x: x,
    lambda t, rng, x: t.permute(x, _order(rng, x)),
    lambda t, rng, x: t.max(x, _dims(rng, x), False),
    lambda t, rng, x: t.sum(x * x, _dims(rng, x), False),
    lambda t, rng, x: t.narrow(x, rng.randrange(x.ndim), 1, None),
]


class _Eager:
    tanh, exp, rsqrt, permute = torch.tanh, torch.exp, torch.rsqrt, torch.permute
    sum, max, reshape, cat, matmul = torch.sum, torch.amax, torch.reshape, torch.cat, torch.matmul
    pad, linear, cumsum = staticmethod(F.pad), staticmethod(F.linear), torch.cumsum

    def positions(self, x, d, step):
        return (torch.arange(x.shape[d]) * step + 1) % x.shape[d]

    def index_select(self, x, index, d):
        return x.index_select(d, index)

    def index_add(self, base, index, x, d):
        return base.index_add(d, index, x)

    def var_mean(self, x, dims):
        return torch.var_mean(x, dims, correction=0, keepdim=True)

    def sizes(self, x):
        return list(x.shape)

    def narrow(self, x, d, start, end):
        return x[(slice(None),) * d + (slice(start, end),)]


class _Recorded:
    def __init__(self, ops):
        self.ops = ops

    def __getattr__(self, name):
        return getattr(self.ops, name)

    def positions(self, x, d, step):
        return self.ops.remainder(self.ops.iota(x.size(d), 1, step), x.size(d))

    def index_add(self, base, index, x, d):
        return self.ops.scatter_add(base, self.ops.broadcast_in_dim(index, x.shape(), [d]), x, d)

    def var_mean(self, x, dims):
        return self.ops.var_mean(x, dims, 0, True)

    def sizes(self, x):
        return self.ops.tensor_sizes(x)

    def narrow(self, x, d, start, end):
        starts, ends = [0] * x.ndim, [2**62] * x.ndim
        starts[d], ends[d] = start, end or ends[d]
        return self.ops.slice(x, starts, ends)


def random_shape(rng, ndim=3):
    return [rng.choice([1, 2, 3, 4, 5, 8, 12, 16, 33]) for _ in range(ndim)]


def random_tensor(rng, shape, device):
    """Returns a tensor that is dense, transposed, has gaps, is misaligned or is expanded."""
    form, d = rng.randrange(8), rng.randrange(len(shape))
    order = rng.sample(range(len(shape)), len(shape)) if form == 0 else range(len(shape))
    padded = [n + (form in (1, 2) and k == d) * 3 for k, n in enumerate(shape)]
    x = torch.empty_permuted(padded, list(order), device=device).copy_(torch.randn(padded))
    x = x.narrow(d, int(form == 2), shape[d]) if form in (1, 2) else x
    return x.narrow(d, 0, 1).expand(shape) if form == 3 else x
