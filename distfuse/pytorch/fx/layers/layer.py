"""The call of an outlined layer, which AOTAutograd records as one forward and one backward node.

AOTAutograd runs `call` as it interprets the graph from outline.py. The layer is traced when it
meets inputs or tangents of a new kind, so a call shares a trace only with calls that would have
traced alike. A layer that cannot be opaque is interpreted like any other part of the graph.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from distfuse import _torch
from distfuse.pytorch.fx.fx_meta import aten, example
from distfuse.pytorch.fx.layers import tracing
from distfuse.pytorch.fx.layers.opaque import Opaque
from distfuse.pytorch.fx.layers.tracing import Modes, Signature, Trace


class Layer(torch.nn.Module):
    """The graph that equal layers share, with its traces. It takes tensors, and then sizes."""

    def __init__(self, body: fx.GraphModule) -> None:
        super().__init__()
        self.body = body
        self.calls: list[Opaque] = []  # This keeps them alive for inline.py.
        self._traces: dict[Hashable, _Traces | None] = {}

    def traces_for(self, inputs: Sequence[Any]) -> _Traces | None:
        """Returns None if a call with these inputs cannot be opaque."""
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not all(map(tracing.is_plain, tensors)) or _torch.are_transforms_active():
            return None
        requires_grad, modes = tuple(x.requires_grad for x in tensors), Modes.current()
        key = tuple(map(kind_of, inputs)), requires_grad, modes
        if key not in self._traces:
            signature = Signature([*map(_torch.from_functional, inputs)], requires_grad, modes)
            try:
                self._traces[key] = _Traces(self.body, signature)
            except Exception:  # If the layer itself is at fault, AOTAutograd will say so.
                self._traces[key] = None
        traces = self._traces[key]
        if traces and (written := traces.usual.written):
            others = [x for k, x in enumerate(tensors) if k not in written]
            return None if tracing.shares_storage([tensors[k] for k in written], others) else traces
        return traces


def kind_of(x: Any) -> Hashable:
    """Returns a key for a tensor's type and layout, or for a size. It adds no guards."""
    if not isinstance(x, Tensor):
        return _expression(x)
    return x.dtype, x.device, *map(_expression, (*x.shape, *x.stride(), x.storage_offset()))


def _expression(size: Any) -> Hashable:
    return size.node.expr if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


class _Traces:
    """A layer's traces for one signature, which differ in the tangents that they expect."""

    def __init__(self, body: fx.GraphModule, signature: Signature) -> None:
        self._body, self._signature = body, signature
        self.usual = usual = tracing.trace(body, signature)
        tangents = zip(usual.differentiable, map(example, usual.tangents))
        self._by_tangents = {tuple((k, kind_of(x)) for k, x in tangents): usual}

    def for_tangents(self, tangents: dict[int, Tensor]) -> Trace:
        key = tuple((k, kind_of(x)) for k, x in tangents.items())
        if key not in self._by_tangents:
            fakes = {k: _torch.from_functional(x) for k, x in tangents.items()}
            self._by_tangents[key] = tracing.trace(self._body, self._signature, fakes)
        return self._by_tangents[key]


class Forward(Opaque):
    """A call's forward pass. The backward pass replaces its trace if the tangents are unusual."""

    def __init__(self, trace: Trace) -> None:
        super().__init__([*map(example, trace.results)])
        self.trace = trace


class Backward(Opaque):
    def __init__(self, forward: Forward) -> None:
        super().__init__([*map(example, forward.trace.gradients.values())])
        self.forward = forward


def call(layer: Layer, *inputs: Any) -> Sequence[Any]:
    """Returns the layer's outputs."""
    if not fx.traceback.has_preserved_node_meta():  # The graph was left to eager PyTorch.
        return layer.body(*inputs)  # type: ignore[no-any-return]
    if (traces := layer.traces_for(inputs)) is None:
        return fx.Interpreter(layer.body).run(*inputs)  # type: ignore[no-any-return]
    trace = traces.usual
    # Autograd must connect the outputs only to the inputs that their gradients can reach.
    reached = [inputs[k] for k in trace.gradients]
    results = [*_OpaqueFunction.apply(layer, traces, inputs, *reached)]  # type: ignore[no-untyped-call]
    for k, is_seen in reversed(trace.written.items()):
        with contextlib.nullcontext() if is_seen else _torch.preserve_version(inputs[k]):
            inputs[k].copy_(results.pop())
    # AOTAutograd has to know if an output of its graph is a view.
    outputs = (aten.alias.default(x) if k in trace.views else x for k, x in enumerate(results))
    values = [*inputs, *outputs]
    return [values[k] for k in trace.returned]


class _OpaqueFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, traces: _Traces, inputs: Sequence[Any], *_: Tensor) -> Any:
        ctx.layer, ctx.traces, ctx.call = layer, traces, Forward(traces.usual)
        layer.calls.append(ctx.call)
        results = ctx.call(inputs)
        moving = traces.usual.differentiable
        ctx.mark_non_differentiable(*(x for k, x in enumerate(results) if k not in moving))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        given = {k: aten.to_dense(x) for k, x in enumerate(tangents) if x is not None}
        gradients = {}
        if given:
            ctx.call.trace = ctx.traces.for_tangents(given)
            ctx.layer.calls.append(backward := Backward(ctx.call))
            gradients = dict(zip(ctx.call.trace.gradients, backward([*given.values()])))
        return None, None, None, *map(gradients.get, ctx.traces.usual.gradients)
