"""Gradients whose sum over the ranks is put off while micro-batches accumulate."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from distfuse import _torch
from distfuse._torch import DisableTorchFunctionSubclass, pytree
from distfuse.ir.errors import DistfuseError
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor

_CLEARING = (Tensor.zero_, _torch.foreach_zero_)


class PartialGradient(Tensor):
    """A parameter's `.grad` meanwhile. It can be cleared or added to, and any read is an error."""

    terms: DistributedTensor
    summed: Tensor | None  # the rest of the gradient
    parameter: weakref.ref[Tensor]

    def __new__(cls, x: Tensor, terms: DistributedTensor) -> PartialGradient:
        self: PartialGradient = _torch.make_wrapper_subclass(
            cls, x.shape, dtype=x.dtype, device=x.device
        )
        self.terms, self.summed, self.parameter = terms, x.grad, weakref.ref(x)
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PartialGradient(shape={list(self.shape)})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in _CLEARING:
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        for x in pytree.tree_leaves(args):
            if not isinstance(x, cls):
                x.zero_()
            elif (parameter := x.parameter()) is not None:
                parameter.grad = torch.zeros_like(parameter)
        return args[0]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.add_.Tensor and not isinstance(args[1], cls):
            self, term = args[0], args[1] * (kwargs or {}).get("alpha", 1)
            self.summed = term if self.summed is None else self.summed + term
            return self
        raise partial_gradient_error()


def partial_gradient_error() -> DistfuseError:
    return DistfuseError(
        "The ranks have not summed a gradient yet. End the accumulation with a backward pass "
        "outside no_sync(), or call zero_grad()."
    )


class SyncState(NamedTuple):
    """What one backward pass does about the sums, by the parameters' positions."""

    earlier: dict[int, DistributedTensor]  # this rank's terms from the passes before it
    deferred: frozenset[int]


class GradientSync:
    """How the ranks sum the gradients of the first inputs, which are the `parameters`."""

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype, self.deferring = dtype, False
        self.parameters: Sequence[Tensor] = ()

    def begin_backward(
        self, edges: Sequence[tuple[Node | None, int]], *, deferring: bool
    ) -> SyncState:
        """`edges` lead from the running backward pass to its inputs."""
        earlier, deferred = {}, set()
        for k, (x, (node, _)) in enumerate(zip(self.parameters, edges)):
            gradient = x.grad
            if not (deferring or isinstance(gradient, PartialGradient)) or not _accumulates(node):
                continue
            if isinstance(gradient, PartialGradient):
                earlier[k], x.grad = gradient.terms, gradient.summed
            if deferring and not any(_torch.gradient_hooks(x)):
                deferred.add(k)  # a hook needs the sum
        return SyncState(earlier, frozenset(deferred))

    def defer(self, k: int, terms: DistributedTensor) -> None:
        self.parameters[k].grad = PartialGradient(self.parameters[k], terms)


def _accumulates(node: Node | None) -> bool:
    """Whether the running pass ends in this leaf's `.grad`, as `autograd.grad` does not."""
    try:
        return node is not None and _torch.will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that autograd.grad was asked about
        return False
