"""Replaces the calls of ATen's fused attention kernels by our operators.

A call stays a fallback op if the program itself reads more than its output. So does one with
dropout, whose mask only that kernel can draw again, unless our own kernels are to run it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from distfuse import _torch
from distfuse.ir.ops.attention.kernels import Kernel
from distfuse.ir.ops.attention.library import FINITE_FILL
from distfuse.pytorch.fx.attention import operators
from distfuse.pytorch.fx.attention.grouping import are_operands, group_heads
from distfuse.pytorch.fx.attention.matching import constant_of
from distfuse.pytorch.fx.attention.operators import Arguments
from distfuse.pytorch.fx.fx_meta import aten, example, have_one_shape, is_native
from distfuse.pytorch.fx.nodes import (
    NodeMaker,
    erase_with_users,
    items_of,
    readers_of,
    sole_user,
    substitute,
)
from distfuse.runtime.backends.choice import gpu_for, is_gpu

_FORWARD = {getattr(aten, f"_scaled_dot_product_{x.value}").default: x for x in Kernel}
_BACKWARD = {x: getattr(aten, f"_scaled_dot_product_{x.value}_backward").default for x in Kernel}


def replace_kernels(graph: fx.Graph, maker: NodeMaker) -> None:
    for target, kernel in _FORWARD.items():
        for node in graph.find_nodes(op="call_function", target=target):
            dropout, (q, _, v) = _arguments(node)["dropout_p"], map(example, node.args[:3])
            is_generated = operators.is_generated(q, v, q.dtype)
            if not dropout or (is_generated and isinstance(dropout, float) and dropout < 1):
                _replace(node, kernel, maker, is_generated=is_generated)


def _replace(node: fx.Node, kernel: Kernel, maker: NodeMaker, *, is_generated: bool) -> None:
    traced, items = _arguments(node), items_of(node)
    qkv, bias = [traced[x] for x in ("query", "key", "value")], _bias(traced)
    if not items or 0 not in items or not are_operands(*map(example, qkv)):
        return
    device = example(qkv[0]).device
    if bias and (traced["is_causal"] or not is_native(example(bias), device)):
        return
    backward = sorted({x for k, item in items.items() if k for x in readers_of(item)})
    if not all(x.target is _BACKWARD[kernel] and items_of(x) for x in backward):
        return

    gradients = [items_of(x) or {} for x in backward]
    sums = group_heads(qkv, gradients, maker, node)
    (q, k, v), kernels = qkv, operators.names_of(_kernels(kernel, device))
    given = Arguments(q, k, v, causal=traced["is_causal"], scale=traced["scale"], kernels=kernels)
    given = given._replace(lower_right=kernel is Kernel.FLASH, exact_rows=is_generated)
    if any(3 in x for x in gradients):
        given = given._replace(learned=_unexpanded(bias, gradients))
        # Exact rows would rule the library out, as dropout does anyway.
        if operators.is_short(example(q), example(k)) and not traced["dropout_p"]:
            given = given._replace(exact_rows=False)
    else:
        given = given._replace(bias=bias and _with_infinite_fill(bias, node, maker))
    if dropout := traced["dropout_p"]:
        given = given._replace(seeds=maker.seeds(node, q), dropout=dropout)
    output, log_sum_exp = maker.results(node, operators.FORWARD, *given)
    substitute(items[0], output)
    for old, wanted in zip(backward, gradients):
        saved = _arguments(old)["out"], old.args[0], log_sum_exp
        results = maker.results(old, operators.BACKWARD, *given, *saved)
        for n, item in wanted.items():
            if item in sums:
                total, steps = sums[item]
                substitute(total, steps.summed(maker, total, results[n]))
            else:
                substitute(item, results[n])
    erase_with_users(node)


def _arguments(node: fx.Node) -> dict[str, Any]:
    declared = _torch.schema_of(node.target).arguments
    defaults = {x.name: x.default_value for x in declared}
    return defaults | dict(zip(defaults, node.args)) | node.kwargs


def _bias(given: dict[str, Any]) -> Any:
    return given.get("attn_mask") or given.get("attn_bias")


def _with_infinite_fill(bias: fx.Node, call: fx.Node, maker: NodeMaker) -> fx.Node:
    """Returns a boolean mask as 0 and -inf, where PyTorch has given it to cuDNN as 0 and -65504.

    Only its source tells it from a finite bias that the program has made.
    """
    is_own = bias.meta.get("source_fn_stack") == call.meta.get("source_fn_stack")
    if not is_own or bias.target is not aten.where.self:
        return bias
    if [*map(constant_of, bias.args[1:])] != [0, FINITE_FILL]:
        return bias
    fill = maker.number(call, -math.inf, example(bias).dtype)
    return maker.call(call, aten.where.self, *bias.args[:2], fill)


def _kernels(traced: Kernel, device: torch.device) -> list[Kernel]:
    """Returns the kernel that PyTorch chose, and those it would choose for a simpler call.

    Only the mask can have kept it from flash attention, which has none.
    """
    if traced is Kernel.CPU and is_gpu(device):  # Recent PyTorch prefers cuDNN from Hopper on.
        return [*[Kernel.CUDNN] * gpu_for(device).has_tma, Kernel.FLASH, Kernel.EFFICIENT]
    has_flash = device.type == "cuda" and torch.backends.cuda.flash_sdp_enabled()
    flash = [Kernel.FLASH] if has_flash and torch.cuda.get_device_capability(device)[0] >= 8 else []
    match traced:
        case Kernel.CUDNN:
            return [traced, *flash, Kernel.EFFICIENT]
        case Kernel.FLASH:
            return [traced, Kernel.EFFICIENT]
        case Kernel.EFFICIENT:
            return [*flash, traced]
    return [traced]


def _unexpanded(bias: fx.Node, gradients: Sequence[dict[int, fx.Node]]) -> fx.Node:
    """Returns the bias before its `expand`, if that lets the op do the sum of its gradient."""
    if bias.target is not aten.expand.default:
        return bias
    source, wanted = bias.all_input_nodes[0], [x for x in gradients if 3 in x]
    totals = [total for x in wanted if (total := sole_user(x[3]))]
    if len(totals) < len(wanted) or not all(
        x.target is aten.sum.dim_IntList and have_one_shape(example(x).shape, example(source).shape)
        for x in totals
    ):
        return bias
    for x, total in zip(wanted, totals):
        x[3] = total
    return source
