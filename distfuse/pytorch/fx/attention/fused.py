"""Replaces the calls of ATen's fused attention kernels by our operators.

A call stays a fallback op if it has dropout, whose mask only that kernel can draw again, or if the
program itself reads more than its output.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from distfuse import _torch
from distfuse.ir.ops.attention.kernels import Kernel
from distfuse.pytorch.fx.attention import operators
from distfuse.pytorch.fx.attention.grouping import Repetition, have_one_shape
from distfuse.pytorch.fx.attention.nodes import NodeMaker, erase_with_users, items_of, sole_user
from distfuse.pytorch.fx.fx_meta import aten, example, is_native

_FORWARD = {getattr(aten, f"_scaled_dot_product_{x.value}").default: x for x in Kernel}
_BACKWARD = {x: getattr(aten, f"_scaled_dot_product_{x.value}_backward").default for x in Kernel}


def replace_kernels(graph: fx.Graph, maker: NodeMaker) -> bool:
    """Returns whether it has changed the graph."""
    calls = [x for target in _FORWARD for x in graph.find_nodes(op="call_function", target=target)]
    return any([_replace(node, maker) for node in calls])  # noqa: C419  (it must not stop early)


def _replace(node: fx.Node, maker: NodeMaker) -> bool:
    kernel, given, items = _FORWARD[node.target], _arguments(node), items_of(node)
    qkv, bias = [given[x] for x in ("query", "key", "value")], _bias(given)
    fakes = [example(x) for x in (*qkv, bias) if x]
    if given["dropout_p"] or (bias and given["is_causal"]) or not items or 0 not in items:
        return False
    if not all(is_native(x, fakes[0].device) for x in fakes) or not _fit(*fakes[:3]):
        return False
    readers = {user for k, item in items.items() if k for user in _readers(item)}
    backward = [*filter(lambda x: x.target is _BACKWARD[kernel], sorted(readers))]
    if len(backward) < len(readers) or any(items_of(x) is None for x in backward):
        return False

    gradients = [items_of(x) or {} for x in backward]
    kernels = operators.names_of(_kernels(kernel, fakes[0].device))
    sums = group_heads(qkv, gradients, maker, node)
    if bias and any(3 in x for x in gradients):
        bias = _unexpanded(bias, gradients)
    shared = *qkv, bias, given["is_causal"], given["scale"], kernels
    output, log_sum_exp = maker.results(node, operators.FORWARD, *shared)
    substitute(items[0], output)
    for old, wanted in zip(backward, gradients):
        saved = _arguments(old)["out"], old.args[0], log_sum_exp, 3 in wanted
        results = maker.results(old, operators.BACKWARD, *shared, *saved)
        for k, item in wanted.items():
            if item in sums:
                total, steps = sums[item]
                substitute(total, steps.summed(maker, total, results[k]))
            else:
                substitute(item, results[k])
    erase_with_users(node)
    return True


def substitute(old: fx.Node, new: fx.Node) -> None:
    """The new node keeps the old strides, which views and the graph's outputs rely on."""
    old.replace_all_uses_with(new)
    new.meta["val"] = example(old)


def group_heads(
    qkv: list[fx.Node], gradients: Sequence[dict[int, fx.Node]], maker: NodeMaker, like: fx.Node
) -> dict[fx.Node, tuple[fx.Node, Repetition]]:
    """Puts a key and a value without repeated heads in `qkv`, if it can.

    For each of their gradients, it returns the sum over the copies and the steps that lead to it.
    """
    key, value = map(Repetition.behind, qkv[1:])
    if not key or not value or key.copies != value.copies:
        return {}
    pairs = [(x[k], found) for x in gradients for k, found in ((1, key), (2, value)) if k in x]
    sums = {item: total for item, found in pairs if (total := found.sum_of(item))}
    if len(sums) < len(pairs):
        return {}
    qkv[1:] = key.once(maker, like), value.once(maker, like)
    return sums


def _arguments(node: fx.Node) -> dict[str, Any]:
    declared = _torch.schema_of(node.target).arguments
    defaults = {x.name: x.default_value for x in declared}
    return defaults | dict(zip(defaults, node.args)) | node.kwargs


def _bias(given: dict[str, Any]) -> Any:
    return given.get("attn_mask") or given.get("attn_bias")


def _fit(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> bool:
    """Some kernels broadcast, or take keys and values with different numbers of heads."""
    is_alike = q.ndim == 4 and have_one_shape(k.shape[:3], v.shape[:3])
    return is_alike and have_one_shape(q.shape[:1], k.shape[:1])


def _readers(node: fx.Node) -> list[fx.Node]:
    aliases = [x for x in node.users if x.target is aten.alias.default]
    return [
        *(x for x in node.users if x not in aliases),
        *(y for x in aliases for y in _readers(x)),
    ]


def _kernels(traced: Kernel, device: torch.device) -> list[Kernel]:
    """Returns the kernel that PyTorch chose, and those it would choose for a simpler call.

    Only the mask can have kept it from flash attention, which has none.
    """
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
