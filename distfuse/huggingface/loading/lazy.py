"""A tensor whose values are still in files, and which reads only the part that is asked for.

Operators on it are deferred. Say `transformers` fuses the experts of a layer:

    cat([stack(gates), stack(ups)], 1)

A part of that result is a part of some of the stored tensors, and `read` passes the request down to
them, through casts, transposes, `stack` and `cat`. Any other operator is computed whole, on the
host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx.writes import written_by

aten = torch.ops.aten
_COPIES = (aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default)

# Fills a tensor with the part, of that tensor's shape, that starts at the given indices.
Read = Callable[[Tensor, Sequence[int]], None]


class LazyTensor(Tensor):
    read: Read
    __torch_function__ = _torch.no_torch_function

    def __new__(cls, like: Tensor, read: Read) -> LazyTensor:
        self: LazyTensor = _torch.make_wrapper_subclass(
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device="cpu"
        )
        self.read = read
        return self

    def __init__(self, like: Tensor, read: Read) -> None:
        pass

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def part(self, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
        self.read(out := torch.empty(shape, dtype=self.dtype, device="cpu"), starts)
        return out

    def whole(self) -> Tensor:
        self.read(out := torch.empty_like(self.on_meta(), device="cpu"), [0] * self.ndim)
        return out

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if written := written_by(op, args, kwargs):
            if any(isinstance(x, LazyTensor) for x in written):
                raise NotImplementedError(f"{op} writes to a weight before it has been read.")
            return _computed(op, args, kwargs)
        meta_args, meta_kwargs = pytree.tree_map(_on_meta, (args, kwargs))
        try:
            results, structure = pytree.tree_flatten(op(*meta_args, **meta_kwargs))
        except (NotImplementedError, RuntimeError):  # The result's shape depends on the values.
            return _computed(op, args, kwargs)
        lazy = [
            LazyTensor(x, functools.partial(_read_result, op, args, kwargs, k, x.dtype))
            for k, x in enumerate(results)
        ]
        return pytree.tree_unflatten(lazy, structure)


def copy_part(whole: Tensor, out: Tensor, starts: Sequence[int]) -> None:
    """The `Read` of any tensor, lazy or not."""
    if isinstance(whole, LazyTensor):
        whole.read(out, starts)
    else:
        out.copy_(whole[tuple(slice(start, start + n) for start, n in zip(starts, out.shape))])


def _read_result(
    op: Any,
    args: Any,
    kwargs: Any,
    index: int,
    dtype: torch.dtype,
    out: Tensor,
    starts: Sequence[int],
) -> None:
    # Two casts in a row must both round.
    if op in _COPIES and dtype in (out.dtype, args[0].dtype):
        copy_part(args[0], out, starts)
    elif op is aten.transpose.int:
        x, a, b = args
        swapped = [*starts]
        swapped[a], swapped[b] = starts[b], starts[a]
        copy_part(x, out.transpose(a, b), swapped)
    elif op is aten.stack.default:
        dim, rest = args[1] if len(args) > 1 else 0, [*starts]
        for x, piece in zip(args[0][rest.pop(dim) :], out.unbind(dim)):
            copy_part(x, piece, rest)
    elif op is aten.cat.default:
        dim, within = args[1] if len(args) > 1 else 0, [*starts]
        for x in (x for x in args[0] if x.numel()):
            length = max(0, min(x.shape[dim] - within[dim], out.shape[dim]))
            if length:
                piece, out = out.split([length, out.shape[dim] - length], dim)
                copy_part(x, piece, within)
            within[dim] = max(0, within[dim] - x.shape[dim])
    else:
        copy_part(pytree.tree_leaves(_computed(op, args, kwargs))[index], out, starts)


def _computed(op: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = pytree.tree_map_only(LazyTensor, LazyTensor.whole, (args, kwargs))
    return op(*args, **kwargs)


def _on_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.on_meta() if isinstance(x, LazyTensor) else x.to("meta")
    return torch.device("meta") if isinstance(x, torch.device) else x
