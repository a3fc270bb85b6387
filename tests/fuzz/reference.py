"""Runs a case in PyTorch: each op in float64, and its results rounded to the types they have.

No fixed tolerance suits a random program, which may cancel or take the floor of a rounded value.
So it can also run with noise, some roundings' worth around each op. How far that moves an element
is how far the compiled program may be from it.
"""

import math
from typing import NamedTuple

import torch

from tests.fuzz import inputs
from tests.fuzz.cases import OpCall, Ref, ScalarInput, Size, TensorInput, mapped
from tests.fuzz.reference_ops import (
    COMPLEX,
    INEXACT,
    INTEGER,
    RANDOM_OPS,
    REFERENCE_OPS,
    WIDEST,
    category,
    require,
)

_ROUNDINGS = 32  # in 32 bits or more. Narrower types compute in those, and round once.
_SUBNORMAL = 2.0**-149  # float32's least, and so its spacing near zero
_FLUSHED = 90 * torch.finfo(torch.float32).tiny  # silu(-89) is 89 times a subnormal sigmoid


class Noise(NamedTuple):
    """The kind of noise that one run of the reference adds around each op.

    Fine noise is one rounding of each result. It finds a neighbouring float that matters, such as
    exactly 1, which coarser noise would jump over. Noise that cancels turns some of the values that
    it outweighs into zero. That needs runs of its own, since a zero loses the noise that came
    before.
    """

    generator: torch.Generator
    is_fine: bool = False
    cancels: bool = False
    flushes: bool = True  # If each op may flush subnormals, few of them survive several ops.
    is_shared: bool = False  # by all of a tensor's elements, since equal numbers round alike

    def like(self, x):
        shape = () if self.is_shared else x.shape
        normal = torch.randn(shape, dtype=x.dtype, generator=self.generator).expand(x.shape)
        return normal / _ROUNDINGS if self.is_fine else normal


class Reference:
    """The reference's values in one call of a case."""

    def __init__(self, call, noise=None, differentiates=False):
        self.call, self.noise, self.differentiates = call, noise, differentiates
        self.arguments, self.results = {}, {}
        self._noiseless = Reference(call) if noise and noise.cancels else None

    def add(self, name, node):
        if self._noiseless:
            self._noiseless.add(name, node)
        if isinstance(node, OpCall):
            self.results[name] = self._apply(name, node)
            return
        x = self.arguments[name] = inputs.argument(node, self.call, self.arguments)
        if isinstance(node, TensorInput):
            x = x.clone().requires_grad_(self.differentiates and x.is_floating_point())
        self.results[name] = [x]

    def __getitem__(self, argument):
        if isinstance(argument, Size):
            return math.prod(self[argument.of].shape[d] for d in argument.dims)
        return self.results[argument.name][argument.result] if type(argument) is Ref else argument

    def _apply(self, name, step):
        op, args, operands = REFERENCE_OPS[step.op], list(mapped(self.__getitem__, step.args)), []
        mapped(operands.append, [args[k] for k in op.operands])
        dtype = op.rule([x for x in operands if x is not None], *args)
        require(category(dtype) in op.takes)
        level = 0 if op.exact else _level(dtype)
        operand_level = 0 if self.noise and self.noise.is_fine else level
        incoming = []  # the largest gradient of each result
        options = dict(step.options or {})
        if op.rounds_inside:
            options["rounded"] = lambda x: self._perturbed(x, level, level)

        def prepared(x):
            if x is None:
                return None
            x = x if torch.is_tensor(x) else torch.tensor(x, dtype=WIDEST[_category_of(x)])
            wide = self._perturbed(
                widened(_cast(x, dtype)), operand_level, max(_level(x.dtype), _level(dtype))
            )
            if self.noise and wide.requires_grad and level:
                # A derivative made of rounded values may cancel, as tanh's 1 - y * y does.
                # Shared, this noise would add up over a broadcast, and hide a wrong sum.
                apart = self.noise._replace(is_shared=False)
                wide.register_hook(lambda g: g + apart.like(g) * level * max(incoming, default=0))
            return wide

        def finished(x):
            if category(x.dtype) not in INEXACT:
                return x
            if (
                self.noise and step.op in RANDOM_OPS
            ):  # near zero they are no more accurate than near 1
                x = x + self.noise.like(x) * level
            x = self._perturbed(widened(x), level, _level(dtype))
            if x.requires_grad and x.numel():
                x.register_hook(lambda g: incoming.append(g.abs().max()))
            return _cast(x, dtype if x.is_complex() else dtype.to_real())

        wide = (mapped(prepared, x) if k in op.operands else x for k, x in enumerate(args))
        results = op.function(*wide, **options)
        results = results if isinstance(results, tuple) else [results]
        if self._noiseless and level:
            results = map(self._cancelled, results, self._noiseless.results[name])
        return [*map(finished, results)]

    def _cancelled(self, x, noiseless):
        """Where noise outweighs the value, rounded terms may also cancel exactly."""
        if not x.is_floating_point():
            return x
        noiseless = widened(noiseless)
        is_zero = (
            ((x - noiseless).abs() > noiseless.abs()) & x.isfinite() & (self.noise.like(x) < 0)
        )
        return torch.where(is_zero, x - x.detach(), x)

    def perturbed(self, x):
        return self._perturbed(widened(x), _level(x.dtype), 0).to(x.dtype)

    def perturbed_backward(self, x):
        return self._perturbed(widened(x), 0, _level(x.dtype)).to(x.dtype)

    def _perturbed(self, x, forward, backward):
        if self.noise is None or category(x.dtype) not in INEXACT:
            return x
        return _Perturb.apply(x, self.noise, forward, backward)


class _Perturb(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, noise, forward, backward):
        ctx.noise, ctx.level = noise, backward
        return _with_noise(x, noise, forward)

    @staticmethod
    def backward(ctx, gradient):
        return _with_noise(gradient, ctx.noise, ctx.level), None, None, None


def _with_noise(x, source, level):
    """A rounding may also lose the sign of a zero, or flush what float32 holds as subnormal."""
    if not level:
        return x.clone()
    noise = source.like(x)
    lost = (x.abs() < _FLUSHED) & (noise.real.abs() < 0.7) & source.flushes
    spacing = _SUBNORMAL / (x.abs() + _SUBNORMAL)
    return torch.where(lost, noise * 0, x * (1 + noise * (level + spacing)))


def _level(dtype):
    if category(dtype) not in INEXACT:
        return 0
    return torch.finfo(dtype).eps * (_ROUNDINGS if dtype.itemsize >= 4 else 0.5)


def _category_of(number):
    return (bool, int, float, complex).index(type(number))


def widened(x):
    return x.to(WIDEST[category(x.dtype)]) if category(x.dtype) in INEXACT else x


def _cast(x, dtype):
    if x.dtype is dtype:
        return x
    require(category(x.dtype) != COMPLEX or category(dtype) == COMPLEX)
    if category(dtype) == INTEGER and x.is_floating_point():
        limits = torch.iinfo(torch.int32 if dtype is torch.int32 else torch.int64)
        x = x.detach().double().nan_to_num(0, 2.0**63, -(2.0**63))
        return x.clamp(limits.min).long().masked_fill(x >= limits.max, limits.max).to(dtype)
    if dtype is torch.float8_e4m3fn:
        x = x.double().clamp(-448, 448)
    return x.to(dtype)


def run(case, call, noise=None):
    """Returns the outputs, the tensor inputs after any updates, and any gradients, by name."""
    values = Reference(call, noise, case.differentiates)
    for name, node in case.nodes.items():
        values.add(name, node)
    results = {f"output {k}": values[x.of] for k, x in enumerate(case.outputs) if not x.into}
    leaves = {name: values[Ref(name)] for name in case.named(TensorInput)}
    ends = [values.perturbed_backward(x) for x in results.values()]
    gradients = gradients_of(ends, leaves, tangent) if case.differentiates else {}
    gradients = {
        name: values.perturbed(x) for name, x in gradients.items()
    }  # each is a rounded sum
    for output in case.outputs:
        if output.into:
            values.arguments[output.into].copy_(values[output.of].detach())
    left = {
        name: x for name, x in values.arguments.items() if type(case.nodes[name]) is not ScalarInput
    }
    # An input's own handle is its storage, unless that handle is what was written elsewhere.
    for k, output in enumerate(case.outputs):
        is_moved = any(x.into and x.of == output.of for x in case.outputs)
        if any(x.into == output.of.name for x in case.outputs) and not (is_moved or output.order):
            results[f"output {k}"] = left[output.of.name]
    return {name: x.detach() for name, x in (results | left | gradients).items()}


def tangent(k, output):
    generator = torch.Generator().manual_seed(k)
    return torch.randn(output.shape, generator=generator).to(output.dtype)


def gradients_of(outputs, leaves, tangent):
    leaves = {f"gradient of {name}": x for name, x in leaves.items() if x.requires_grad}
    ends = [(y, tangent(k, y)) for k, y in enumerate(outputs) if y.requires_grad]
    if not (ends and leaves):
        return {name: torch.zeros_like(x) for name, x in leaves.items()}
    ys, tangents = zip(*ends)
    found = torch.autograd.grad(ys, [*leaves.values()], tangents, materialize_grads=True)
    return dict(zip(leaves, found))
