"""Builds attention directly in the IR, and compares it with eager PyTorch in float64.

    problem = Problem(WINDOW & PADDING & SOFT_CAP, heads=4, key_heads=2, queries=40)
    problem.check()  # both passes; returns the fusion
    problem.check(mesh.sharding(None, None, "cp", None))  # with q, k, v and the gradient so sharded

Each `Variant` says what it does twice: as formulas, and as code on a dense tensor of scores.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

import distfuse as df
from distfuse.ir import compose
from distfuse.ir.builder import Builder
from distfuse.ir.dtypes import DType
from distfuse.ir.graph import Origin
from distfuse.ir.guards import Guards
from distfuse.ir.ops import pointwise as fn
from distfuse.ir.ops.attention.formulas import KEY_POSITION as J
from distfuse.ir.ops.attention.formulas import QUERY_POSITION as I
from distfuse.ir.ops.attention.formulas import Axis, Variable, apply, read, variable
from distfuse.ir.ops.attention.kernels import Hints
from distfuse.ir.ops.attention.op import Attention
from distfuse.ir.ops.leaves import Iota
from distfuse.ir.ops.pointwise import Cast
from distfuse.runtime.jit.definition import Definition, TensorParameter
from distfuse.runtime.jit.fusion import Fusion
from tests import philox
from tests.support import assert_matches, widened

B, H, Q, K = Axis


@dataclass(frozen=True)
class Part:
    """A mask or a change of the scores, which may read some captures."""

    # Both take the scores, the positions of queries and keys, and then one entry for each capture:
    # a function that reads it, or the tensor.
    formula: Callable
    dense: Callable
    axes: tuple = ()  # of each capture
    make: Callable = lambda problem: []  # the captures; those of floats get gradients


@dataclass(frozen=True)
class Variant:
    parts: tuple = ()

    def __and__(self, other):
        return Variant(self.parts + other.parts)


def variant(*fields):
    return Variant((Part(*fields),))


def causal(past=0):
    return variant(
        lambda s, i, j: apply(fn.LE, j, apply(fn.ADD, i, past)), lambda s, i, j: j <= i + past
    )


def window(width):
    recent = variant(
        lambda s, i, j: apply(fn.LT, apply(fn.SUB, i, j), width), lambda s, i, j: i - j < width
    )
    return causal() & recent


def _padding(problem):
    """The samples are padded on the left and on the right by turns."""
    keys = torch.arange(problem.keys)
    rows = (
        keys >= len(keys) // 3 if n % 2 else keys < len(keys) - n - 1 for n in range(problem.batch)
    )
    return [torch.stack([*rows])]


def _documents(problem):
    ids = (torch.rand(problem.batch, max(problem.queries, problem.keys)) < 0.1).cumsum(1)
    return [ids[:, : problem.queries].contiguous(), ids[:, : problem.keys].contiguous()]


def _plus(s, x):
    return apply(fn.ADD, s, apply(Cast(s.dtype), x))


FULL, CAUSAL, WINDOW = Variant(), causal(), window(9)
PADDING = variant(
    lambda s, i, j, kept: kept(), lambda s, i, j, kept: kept[:, None, None], ((B, K),), _padding
)
DOCUMENTS = variant(
    lambda s, i, j, of_query, of_key: apply(fn.EQ, of_query(), of_key()),
    lambda s, i, j, of_query, of_key: of_query[:, None, :, None] == of_key[:, None, None],
    ((B, Q), (B, K)),
    _documents,
)
SOFT_CAP = variant(
    lambda s, i, j: apply(fn.MUL, apply(fn.TANH, apply(fn.DIV, s, 1.5)), 1.5),
    lambda s, i, j: (s / 1.5).tanh() * 1.5,
)
BIAS = variant(
    lambda s, i, j, bias: _plus(s, bias()),
    lambda s, i, j, bias: s + bias,
    ((H, Q, K),),
    lambda p: [torch.randn(p.heads, p.queries, p.keys, dtype=p.dtype)],
)
HEAD_BIAS = variant(  # Its axes are in another order than the scores'.
    lambda s, i, j, bias: _plus(s, bias()),
    lambda s, i, j, bias: s + bias.T[:, None],
    ((K, H),),
    lambda p: [torch.randn(p.keys, p.heads, dtype=p.dtype)],
)
VARIANTS = {
    "full": FULL,
    "causal": CAUSAL,
    "window": WINDOW,
    "padding": CAUSAL & PADDING,  # which leaves some rows without a key
    "documents": CAUSAL & DOCUMENTS,
    "soft_cap": CAUSAL & SOFT_CAP,
    "bias": BIAS,
    "head_bias": WINDOW & HEAD_BIAS & SOFT_CAP,
}


@dataclass
class Problem:
    variant: Variant = FULL
    batch: int = 2
    heads: int = 4
    key_heads: int = 0  # 0 for as many as `heads`
    queries: int = 24
    keys: int = 0
    width: int = 16
    value_width: int = 0
    dtype: torch.dtype = torch.float32
    dropout: float = 0.0
    device: torch.device | str = "cpu"
    kernels: tuple | None = None  # of the library; () asks for the plain reference

    def __post_init__(self):
        self.key_heads, self.keys = self.key_heads or self.heads, self.keys or self.queries
        self.value_width = self.value_width or self.width
        generator = torch.Generator().manual_seed(0)
        self.q, self.k, self.v, self.grad = (
            torch.randn(self.batch, *shape, generator=generator).to(self.dtype).transpose(1, 2)
            for shape in (
                (self.queries, self.heads, self.width),
                (self.keys, self.key_heads, self.width),
                (self.keys, self.key_heads, self.value_width),
                (self.queries, self.heads, self.value_width),
            )
        )
        self.captures = [x for part in self.variant.parts for x in part.make(self)]
        if self.dropout:
            self.captures.append(torch.randint(1 << 62, (self.batch, self.heads)))

    def ops(self):
        """Returns the forward and the backward op."""
        mask, axes, differentiated = None, [], []
        score = unchanged = variable(Variable.SCORE, DType(self.dtype).arithmetic)

        def reader(k):
            def element():
                x = read(k, DType(self.captures[k].dtype))
                differentiated.extend([x] * self.captures[k].is_floating_point())
                return x

            return element

        for part in self.variant.parts:
            x = part.formula(
                score, I, J, *map(reader, range(len(axes), len(axes) + len(part.axes)))
            )
            axes += part.axes
            if x.dtype is DType.b8:
                mask = apply(fn.BITWISE_AND, mask, x) if mask else x
            else:
                score = x
        axes += [(B, H)] * bool(self.dropout)
        score = None if score is unchanged else score
        op = Attention(
            self.width**-0.5, mask, score, tuple(axes), self.dropout, hints=Hints(self.kernels)
        )
        return op, op.backward(DType(self.dtype), differentiated)

    def build(self, b, q, k, v, grad, *captures, backward=True):
        """Adds the ops. Returns the output and log-sum-exp, and then the gradients."""
        forward, reverse = self.ops()
        operands = (q, k, v, b.add(Iota(q.shape[2])), b.add(Iota(k.shape[2])), *captures)
        output, log_sum_exp = b.add_all(forward, *operands)
        if not backward:
            return [output, log_sum_exp]
        gradients = b.add_all(reverse, *operands, output, grad, log_sum_exp)
        return [output, log_sum_exp, *(compose.cast(b, x, q.dtype) for x in gradients)]

    def arguments(self, sharding=None):
        """Returns q, k, v, the output's gradient and the captures, which are never sharded."""
        tensors = [x.to(self.device) for x in (self.q, self.k, self.v, self.grad)]
        if sharding:
            tensors = [df.distribute(x, sharding) for x in tensors]
        return [*tensors, *(x.to(self.device) for x in self.captures)]

    def fusion(self, arguments, *, backward=True):
        return fusion_of(lambda b, *xs: self.build(b, *xs, backward=backward), arguments)

    def expected(self):
        """Returns what `build` computes, by eager PyTorch in float64."""
        tensors = (self.q, self.k, self.v, *self.captures)
        q, k, v, *captures = leaves = [
            x.double().requires_grad_() if x.is_floating_point() else x for x in tensors
        ]
        k, v = (x.repeat_interleave(self.heads // self.key_heads, 1) for x in (k, v))
        i, j = torch.arange(self.queries)[:, None], torch.arange(self.keys)
        scores, mask = q @ k.mT * self.width**-0.5, torch.tensor(True)
        for part in self.variant.parts:
            x = part.dense(scores, i, j, *(captures.pop(0) for _ in part.axes))
            scores, mask = (scores, mask & x) if x.dtype is torch.bool else (x, mask)
        scores = scores.masked_fill(~mask, -math.inf)
        is_empty = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        output = (weights * self._kept() / (1 - self.dropout)) @ v
        leaves = [x for x in leaves if x.requires_grad]
        gradients = torch.autograd.grad(output, leaves, self.grad.double())
        return [output.detach(), scores.detach().logsumexp(-1), *gradients]

    def _kept(self):
        if not self.dropout:
            return 1
        draw = functools.cache(philox.words)
        words = [
            draw(seed, 0, ((i & ~8) << 32) + (j & ~8))[i // 8 % 2 * 2 + j // 8 % 2]
            for seed in self.captures[-1].flatten().tolist()
            for i in range(self.queries)
            for j in range(self.keys)
        ]
        words = torch.tensor(words).view(self.batch, self.heads, self.queries, self.keys)
        return words >= round(self.dropout * 2**32)

    def check(self, sharding=None, *, backward=True):
        arguments = self.arguments(sharding)
        fusion = self.fusion(arguments, backward=backward)
        results = fusion.execute(arguments)
        expected = self.expected()[: len(results)]
        # A 16-bit kernel rounds its weights, and the backward pass reads a rounded output.
        assert_matches(results[:1], expected[:1], scale=1)
        assert_matches([widened(results[1]).to(self.dtype)], expected[1:2], scale=1)
        assert_matches(results[2:], expected[2:], scale=4)
        return fusion


def fusion_of(build, arguments):
    """Returns a `Fusion` of `build(builder, *values)`, which adds nodes and returns the outputs."""
    origin = Origin("the test")
    parameters = tuple(
        TensorParameter(
            origin,
            DType(x.dtype),
            tuple(Guards().size(None).expr for _ in x.shape),
            getattr(x, "sharding", None),
        )
        for x in arguments
    )

    def trace(given):
        b = Builder()
        return b.finish(build(b, *map(b.input, given.inputs)))

    meshes = tuple({x.sharding.mesh: None for x in parameters if x.sharding})
    # Ranks plan for the first call of a definition, which they know by this text.
    text = [f"{x.dtype}{list(x.shape)}" for x in arguments]
    return Fusion(Definition(parameters, (), meshes, lambda: text, 0, trace))
