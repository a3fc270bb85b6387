"""Gradient accumulation: `no_sync` defers the sum over the ranks until the last micro-batch.

Before each backward pass, sharded_graph.py asks the model's `GradientSync` what to do. The answer,
a `SyncState`, tells backward.py which gradients to leave as partial sums and which earlier partial
sums to add in. Between passes, a partial sum waits in its parameter's `.grad` as a
`PartialGradient`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse._torch import DisableTorchFunctionSubclass, pytree
from distfuse.ir.errors import DistfuseError
from distfuse.pytorch.stand_ins.tensor import resharded
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, from_dtensor

_CLEARING = (Tensor.zero_, _torch.foreach_zero_)


class PartialGradient(Tensor):
    """A parameter's `.grad` while the ranks have not summed it yet.

    It can be cleared or added to. Any read is an error, since it would see only this rank's share.
    """

    terms: DistributedTensor  # this rank's share of the sum
    summed: Tensor | None  # the part of the gradient that needs no more reduction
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
    """Tells one backward pass how to reduce the gradients, by the parameters' positions."""

    earlier: dict[int, DistributedTensor]  # this rank's terms from the passes before it
    deferred: frozenset[int]  # the gradients that this pass leaves as partial sums


class GradientSync:
    """A model's settings for summing gradients over the ranks, and the sums that are waiting.

    `dtype` is `parallelize`'s `reduce_dtype`, and `deferring` is true inside `no_sync`.
    """

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype, self.deferring = dtype, False
        self._waiting: dict[int, Tensor] = {}  # the parameters with a partial sum, by id

    @contextlib.contextmanager
    def deferred(self, deferring: bool) -> Iterator[None]:
        before, self.deferring = self.deferring, deferring
        try:
            yield
        finally:
            self.deferring = before

    def begin_backward(self, parameters: Mapping[int, Tensor], *, deferring: bool) -> SyncState:
        """Takes the waiting partial sums out of `.grad`, and decides which gradients to defer."""
        earlier: dict[int, DistributedTensor] = {}
        deferred = set()
        if not (deferring or self._waiting):
            return SyncState(earlier, frozenset())
        reached = {k: x for k, x in parameters.items() if _accumulates(x)}
        for k, x in reached.items():
            if isinstance(gradient := x.grad, PartialGradient):
                earlier[k], x.grad = gradient.terms, gradient.summed
            self._waiting.pop(id(x), None)
            if deferring and not any(_torch.gradient_hooks(x)):
                deferred.add(k)  # A parameter with a hook is not, since the hook needs the sum.
        if reached and self._waiting and not deferring:
            _torch.after_backward_pass(self.sum_waiting)
        return SyncState(earlier, frozenset(deferred))

    def defer(self, parameter: Tensor, terms: DistributedTensor) -> None:
        parameter.grad = PartialGradient(parameter, terms)
        self._waiting[id(parameter)] = parameter

    def sum_waiting(self, only: Iterable[Tensor] | None = None) -> None:
        """Sums the gradients that the last pass has not reached, such as a skipped layer's."""
        for key in [*self._waiting] if only is None else map(id, only):
            x = self._waiting.pop(key, None)
            if x is not None and isinstance(gradient := x.grad, PartialGradient):
                whole = gradient.terms.mesh.sharding(*[None] * x.ndim)
                sharding = from_dtensor(x).sharding if isinstance(x, DTensor) else whole
                total = gradient_for(x, resharded(gradient.terms, sharding).to(x.dtype))
                x.grad = total if gradient.summed is None else total + gradient.summed


def gradient_for(parameter: Tensor, local: Tensor) -> Tensor:
    """Wraps this rank's shard. A parameter that was added after `parallelize` is a plain tensor."""
    if not isinstance(parameter, DTensor):
        return local
    gradient: Tensor = _torch.new_dtensor(local, _torch.dtensor_spec(parameter))
    return gradient


def _accumulates(x: Tensor) -> bool:
    """Returns whether the running pass writes this leaf's `.grad`. `autograd.grad` does not."""
    try:
        return x.requires_grad and _torch.will_engine_execute_node(get_gradient_edge(x).node)
    except RuntimeError:  # The engine raises for a leaf that is an input of autograd.grad.
        return False
