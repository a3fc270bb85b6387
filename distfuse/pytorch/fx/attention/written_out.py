"""Replaces attention that is written out, as matching.py finds it, by our operators.

On a GPU that is done only where a generated or a library kernel then runs it. The op's plain
reference would be slower than the matmuls and the fused softmax that it replaces.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx

from distfuse.ir.ops.attention.kernels import ALIGNMENT
from distfuse.ir.ops.attention.library import FINITE_FILL
from distfuse.pytorch.fx.attention import operators
from distfuse.pytorch.fx.attention.grouping import changes_nothing, group_heads
from distfuse.pytorch.fx.attention.matching import Fill, WrittenOut, constant_of, is_number, match
from distfuse.pytorch.fx.attention.operators import Arguments
from distfuse.pytorch.fx.fx_meta import aten, example, is_native, operator_of, viewed
from distfuse.pytorch.fx.nodes import NodeMaker, erase_with_users, sole_user, substitute
from distfuse.runtime.backends.choice import is_gpu

_TRANSPOSE = [0, 1, 3, 2]
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_GPU_WIDTH = 128  # Beyond it, the library's backward kernels are slow or missing.


def replace_matmuls(
    graph: fx.Graph, maker: NodeMaker, constants: Callable[[], Container[fx.Node]]
) -> None:
    """`constants` gives the nodes that depend on sizes alone."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if not node.users or not (found := match(node)):
            continue
        q = example(found.operands[0])
        others = (*found.biases, *(x.test for x in found.masks))
        if q.dtype not in _FLOATS or not all(is_native(example(x), q.device) for x in others):
            continue
        if is_gpu(q.device) and found.is_sdpa and _is_math_forced():
            continue
        dtype = _narrow_dtype(found)
        if operators.is_generated(q, example(found.operands[2]), dtype):
            _replace(found, maker, dtype, exact_rows=True)
        elif not is_gpu(q.device):
            _replace(found, maker, q.dtype, exact_rows=True)
        elif dtype.itemsize == 2 and _suits_the_library(found, constants()):
            _replace(found, maker, dtype, exact_rows=not found.is_sdpa)


def _is_math_forced() -> bool:
    cuda = torch.backends.cuda
    return not any(getattr(cuda, f"{x}_sdp_enabled")() for x in ("flash", "mem_efficient", "cudnn"))


def _narrow_dtype(found: WrittenOut) -> torch.dtype:
    """PyTorch's math kernel widens 16-bit operands, which its fused kernels would not."""

    def original(x: fx.Node) -> torch.dtype:
        while viewed(x) or x.target in (aten.mul.Scalar, aten.clone.default):
            x = x.all_input_nodes[0]
        source = x.all_input_nodes[0] if x.target is aten._to_copy.default else x
        return example(source).dtype  # type: ignore[no-any-return]

    own, dtypes = example(found.operands[0]).dtype, {*map(original, found.operands)}
    return dtypes.pop() if found.is_sdpa and len(dtypes) == 1 and dtypes < {*_FLOATS} else own


def _suits_the_library(found: WrittenOut, constants: Container[fx.Node]) -> bool:
    """A row that a huge bias might cover needs a formula, so masks must be provable or -inf."""

    def is_mask(bias: fx.Node) -> bool:
        while changes_nothing(bias) or bias.target is aten._to_copy.default or viewed(bias):
            bias = bias.all_input_nodes[0]
        if bias.target is not aten.where.self:
            return False
        choices = {*map(constant_of, bias.args[1:])}
        return choices == {0, -math.inf} or (bias in constants and _is_zero_or_huge(choices))

    widths = [example(found.operands[k]).shape[3] for k in (0, 2)]
    if not all(isinstance(n, int) and n % ALIGNMENT == 0 and n <= _MAX_GPU_WIDTH for n in widths):
        return False
    backends = torch.backends.cuda
    is_allowed = backends.flash_sdp_enabled() and backends.mem_efficient_sdp_enabled()
    if found.dropout or found.cap or not is_allowed or torch.are_deterministic_algorithms_enabled():
        return False
    others = [x for x in found.biases if x is found.learned or not is_mask(x)]
    if found.is_sdpa or found.sinks:  # The kernels take one bias, in the operands' type.
        return [example(x).dtype for x in others] in ([], [_narrow_dtype(found)])
    return not others and all(x.test in constants or x.value == -math.inf for x in found.masks)


def _is_zero_or_huge(choices: set[Any]) -> bool:
    return None not in choices and max(choices) == 0 and min(choices) <= FINITE_FILL


def _replace(found: WrittenOut, maker: NodeMaker, dtype: torch.dtype, *, exact_rows: bool) -> None:
    like, wide = found.last, example(found.operands[0]).dtype
    # The math kernel scales q and k themselves, and then their gradients.
    qkv, scale = [*found.operands], found.scale
    for n, x in enumerate(qkv[:2] if found.is_sdpa else ()):
        scaled = sole_user(found.gradients[n]) if n in found.gradients else x
        if operator_of(x) is aten.mul and is_number(x.args[1]) and _scales_alike(scaled, x):
            factor: Any = x.args[1]
            qkv[n], scale = x.all_input_nodes[0], scale * factor
            if scaled and n in found.gradients:
                found.gradients[n] = scaled
    sums = group_heads(qkv, [found.gradients], maker, like)
    qkv[1] = maker.call(like, aten.permute.default, qkv[1], _TRANSPOSE)
    q, k, v = (maker.cast(like, x, dtype) for x in qkv)
    given = Arguments(
        *(q, k, v, _bias(found, maker), found.learned, found.sinks, _scores(found, maker, q, k)),
        scale=scale,
        exact_rows=exact_rows,
        plain_softmax=not found.is_sdpa,
    )
    if found.dropout:
        given = given._replace(seeds=maker.seeds(like, q), dropout=found.dropout[1])
    output, log_sum_exp = maker.results(like, operators.FORWARD, *given)
    substitute(found.output, maker.cast(like, output, wide))

    if found.backward:
        like, grad = found.backward
        grad = maker.cast(like, grad, dtype)
        results = maker.results(like, operators.BACKWARD, *given, output, grad, log_sum_exp)
        for n, gradient in found.gradients.items():
            x = maker.cast(like, results[n], wide)
            x = maker.call(like, aten.permute.default, x, _TRANSPOSE) if n == 1 else x
            total, steps = sums.get(gradient, (gradient, None))
            substitute(total, steps.summed(maker, total, x) if steps else x)
        for old, reader in found.of_learned:
            x = maker.with_four_axes(like, maker.cast(like, results[3], example(old).dtype))
            if reader:
                reader.replace_input_with(old, x)
            else:
                substitute(old, x)
        if found.of_sinks:
            substitute(found.of_sinks, maker.cast(like, results[-1], example(found.of_sinks).dtype))
    if found.dropout:
        erase_with_users(found.dropout[0])


def _scales_alike(x: fx.Node | None, product: fx.Node) -> bool:
    return x is not None and x.target is product.target and x.args[1:] == product.args[1:]


def _scores(found: WrittenOut, maker: NodeMaker, q: fx.Node, k: fx.Node) -> fx.Node | None:
    """Caps the scores, and zeroes those that a finite fill replaces, so they get no gradient."""
    like, fills = found.last, [x for x in found.masks if x.value != -math.inf]
    if not (found.cap or fills):
        return None
    x = maker.call(like, operators.SCORES, q, k)
    if found.cap:
        x = maker.call(like, aten.mul.Tensor, maker.call(like, aten.tanh.default, x), found.cap)
    for fill in fills:
        x = _filled(maker, like, x, fill._replace(value=0.0))
    return x


def _bias(found: WrittenOut, maker: NodeMaker) -> fx.Node | None:
    """Applies the masks, and the biases that have no gradient, to scores of zero."""
    like, steps = found.last, list[Fill | fx.Node]()
    for n, bias in enumerate([*found.biases, None]):
        steps += (x for x in found.masks if x.later == n)
        steps += [bias] if bias else []
    if found.learned:
        steps.remove(found.learned)
    total, dtype = None, torch.promote_types(example(found.operands[0]).dtype, torch.float32)
    for step in reversed(steps):
        if isinstance(step, Fill):
            earlier = maker.cast(like, total, dtype) if total else maker.number(like, 0.0, dtype)
            total = _filled(maker, like, earlier, step)
        else:
            total = maker.call(like, aten.add.Tensor, total, step) if total else step
    return total


def _filled(maker: NodeMaker, like: fx.Node, x: fx.Node, fill: Fill) -> fx.Node:
    choices = maker.number(like, fill.value, example(x).dtype), x
    return maker.call(like, aten.where.self, fill.test, *choices[:: 1 if fill.hides else -1])
