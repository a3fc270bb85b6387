"""Keeps a `bincount` of chosen experts in Dynamo's graph, as a histogram.

Its size depends on the greatest element, so it is a graph break and makes the host wait. But the
indices that `topk` gives lie within its axis, and a `minlength` that covers the axis is the size.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from distfuse import _dynamo

# These give some of their first operand's elements, by the name of the function or method.
_MOVES = {
    *("view", "reshape", "flatten", "ravel", "squeeze", "unsqueeze", "t", "transpose", "permute"),
    *("clone", "contiguous", "detach", "to", "long", "int", "getitem"),
}


def install() -> None:
    _dynamo.replace_calls(("distfuse", "parallelize"), "bincount", _as_histogram)


def count_choices(keys: Tensor, bins: int) -> Tensor:
    return torch.histc(keys.double(), bins, 0, bins - 1).long()


def _as_histogram(input: fx.Proxy, weights: Any = None, minlength: Any = 0) -> Any:
    keys = _dynamo.unwritten_value(input.node)
    if weights is not None or type(minlength) is not int or keys is None or keys.ndim != 1:
        return None
    choices = _choices(input.node)
    return (count_choices, (input, minlength)) if choices and choices <= minlength else None


def _choices(node: Any) -> int | None:
    """If the node holds the indices from a `topk`, returns the length of their axis."""
    x = _dynamo.unwritten_value(node)
    if x is None or x.dtype not in (torch.int32, torch.int64) or not node.args:
        return None
    if not isinstance(source := node.args[0], fx.Node):
        return None
    if _name(source) == "topk" and node.target is operator.getitem and node.args[1] == 1:
        given: Any = dict(zip(("input", "k", "dim"), source.args)) | source.kwargs
        scores, dim = given["input"].meta["example_value"], given.get("dim", given.get("axis", -1))
        length = scores.shape[dim] if scores.ndim and type(dim) is int else None
        return length if type(length) is int else None
    return _choices(source) if _name(node) in _MOVES else None


def _name(node: fx.Node) -> Any:
    if node.op == "call_function":
        name = getattr(node.target, "__name__", "")
        return name if node.target in (getattr(torch, name, None), operator.getitem) else None
    return node.target if node.op == "call_method" else None
