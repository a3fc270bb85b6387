"""A differentiable operator for the grouped matmul, in every type. lower/aten/ lowers it.

PyTorch's own `_grouped_mm` traces only in bfloat16, and only with aligned strides. So `fd(...)`
differentiates this one, and it replaces the loop over experts that transformers has for the rest.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from distfuse.pytorch.fx.fx_meta import aten, elements_of, views_under
from distfuse.pytorch.fx.markers import declare
from distfuse.pytorch.fx.nodes import recompute


def replaces(function: Any) -> bool:
    """Whether it is transformers' operator, whose backward pass reads the offsets on the host."""
    return str(getattr(function, "overloadpacket", function)) == "transformers.grouped_mm_fallback"


def call(input: Tensor, weight: Tensor, offs: Tensor) -> Any:
    """Takes the arguments of the operator that it replaces, by their names."""
    return GROUPED_MM(input, weight, offs)


def recompute_gathers(graph: fx.Graph) -> None:
    """Makes the backward pass gather a grouped matmul's tokens again, and save no repeats.

    That costs little, since the matmul gathers in its loads unless a separate kernel is faster.
    """
    for target in GROUPED_MATMULS:
        for matmul in graph.find_nodes(op="call_function", target=target):
            for chain in map(views_under, matmul.all_input_nodes):
                is_gather = chain[0].target in (aten.index.Tensor, aten.index_select.default)
                if is_gather and elements_of(chain[0].all_input_nodes[0]) < elements_of(chain[0]):
                    for node in chain:
                        recompute(node)


def _fake(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    groups = offsets.shape if left.ndim == right.ndim else ()
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    left, right, offsets = ctx.saved_tensors

    def laid_out_like(operand: Tensor, x: Tensor, y: Tensor) -> Any:
        if operand.stride(-1) != 1:
            return GROUPED_MM(y.mT, x.mT, offsets).mT
        return GROUPED_MM(x, y, offsets)

    return laid_out_like(left, grad, right.mT), laid_out_like(right, left.mT, grad), None


GROUPED_MM = declare("grouped_mm", "(Tensor left, Tensor right, Tensor offsets) -> Tensor", _fake)
torch.library.register_autograd(GROUPED_MM, _backward, setup_context=_save)
GROUPED_MATMULS = (aten._grouped_mm.default, GROUPED_MM)
