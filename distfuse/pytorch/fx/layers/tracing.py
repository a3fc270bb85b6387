"""Traces a layer of Dynamo's graph, with its gradients, into functional ATen operators.

layer.py calls `trace` in the middle of AOTAutograd's own tracing, and the nodes come out as that
would have made them: with the same decompositions, source lines and checkpoint tags.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

from distfuse import _torch
from distfuse.pytorch.fx.decompositions import DECOMPOSITIONS, BeforeDispatch
from distfuse.pytorch.fx.fx_meta import outputs_of
from distfuse.pytorch.fx.layers.opaque import OPAQUE, Opaque

_DEVICES = ("cpu", "cuda")


class NotOpaqueError(Exception):
    """The layer does something that AOTAutograd must see, such as slicing an input."""


class Modes(NamedTuple):
    """The global settings that a graph may switch, and that change what its operators trace to."""

    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # by device

    @staticmethod
    def current() -> Modes:
        autocast = ((torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in _DEVICES)
        return Modes(torch.is_grad_enabled(), tuple(autocast))

    def set(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, (enabled, dtype) in zip(_DEVICES, self.autocast):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


class Signature(NamedTuple):
    """All that a layer's forward pass depends on."""

    inputs: Sequence[Any]  # fake tensors, then sizes
    requires_grad: Sequence[bool]
    modes: Modes


@dataclass(frozen=True)
class Trace:
    """A layer's joint graph. The positions are those of the layer's inputs or outputs."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    forward: list[fx.Node]
    # The new tensors (the outputs), then the new values of the `written` inputs.
    results: list[fx.Node]
    written: dict[int, bool]  # whether autograd sees the write, as it does not in batch norm
    returned: list[int]  # what the layer returns, as positions in its inputs and then its outputs
    views: list[int]  # the outputs that are views of the layer's own tensors
    differentiable: list[int]  # the outputs that require a gradient
    tangents: list[fx.Node]
    backward: list[fx.Node]
    gradients: dict[int, fx.Node]


def trace(
    layer: fx.GraphModule, signature: Signature, tangents: dict[int, Tensor] | None = None
) -> Trace:
    """Traces the layer for tangents like these, which are given by their outputs' positions.

    By default, each differentiable output gets a dense tangent with its own order of axes.
    """
    joint = _Joint(layer, signature, tangents)
    with _apart_from_outer_trace(signature):
        inputs = [x.detach() if isinstance(x, Tensor) else x for x in signature.inputs]
        module = make_fx(joint.run, DECOMPOSITIONS)(*inputs)
    graph = module.graph
    graph.eliminate_dead_code()
    returned = iter(outputs_of(graph))
    results, given, gradients = ([*itertools.islice(returned, n)] for n in joint.counts)
    boundary = min(graph.find_nodes(op="call_function", target=OPAQUE))
    forward, backward = list[fx.Node](), list[fx.Node]()
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and node not in (boundary, *boundary.users):
            (forward if node < boundary else backward).append(node)
            node.meta["partitioner_tag"] = "is_forward" if node < boundary else "is_backward"
    return Trace(
        module,
        graph.find_nodes(op="placeholder"),
        forward,
        results,
        joint.written,
        joint.returned,
        joint.views,
        joint.differentiable,
        given,
        backward,
        dict(zip(joint.reached, gradients)),
    )


@contextlib.contextmanager
def _apart_from_outer_trace(signature: Signature) -> Iterator[None]:
    fake_mode, before = _torch.detect_fake_mode(signature.inputs), Modes.current()
    with (
        _torch.disable_current_modes(),
        fake_mode,
        _torch.without_cpp_functionalization(),
        fx.traceback.preserve_node_meta(),
        warnings.catch_warnings(),
    ):
        # In anomaly mode, autograd's nodes remember the user's line for the backward pass.
        warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
        signature.modes.set()
        try:
            with torch.autograd.detect_anomaly(check_nan=False):
                yield
        finally:
            before.set()


class _Joint:
    """The function that is traced. It keeps what it learns about the layer on the way."""

    def __init__(
        self, layer: fx.GraphModule, signature: Signature, tangents: dict[int, Tensor] | None
    ) -> None:
        self._layer, self._signature, self._tangents = layer, signature, tangents

    def run(self, *fakes: Any) -> list[Tensor]:
        """Returns the results, the tangents and the gradients, in lists of `counts` elements."""
        with _torch.FunctionalTensorMode(), BeforeDispatch():
            inputs = [*map(_torch.to_functional, fakes)]
            tensors = [x.requires_grad_(y) for x, y in zip(inputs, self._signature.requires_grad)]
            returned = fx.Interpreter(self._layer).run(*inputs)
            # Several nodes have one tensor if an operator, such as `to` or `add_`, returns its own.
            given = {*map(id, tensors)}
            outputs = [*{id(x): x for x in returned if id(x) not in given}.values()]
            places = {id(x): k for k, x in enumerate((*inputs, *outputs))}
            self.returned = [places[id(x)] for x in returned]
            latest = [*map(_torch.from_functional, tensors)]
            changed = (k for k, x in enumerate(latest) if x is not fakes[k])
            self.written = {k: _torch.version_of(tensors[k]) > 0 for k in changed}
            self._check(tensors, fakes, outputs)
            results = [*map(_torch.from_functional, outputs), *(latest[k] for k in self.written)]
            self.views = [k for k, x in enumerate(outputs) if _torch.is_view(x)]
            self.differentiable = [k for k, x in enumerate(outputs) if x.requires_grad]

            like = self._tangents or {
                k: _torch.from_functional(torch.empty_like(outputs[k])) for k in self.differentiable
            }
            tangents = Opaque([*like.values()])([x.detach() for x in tensors[:1]])
            found = _gradients([outputs[k] for k in like], tensors, tangents)
            self.reached = [*found]
            parts = [results, tangents, [*found.values()]]
            self.counts = [*map(len, parts)]
            if any(_torch.from_functional(x) is not y for x, y in zip(tensors, latest)):
                raise NotOpaqueError("Its backward pass writes to an input.")
            if any(x.layout is not torch.strided for x in found.values()):
                raise NotOpaqueError("A gradient is sparse.")
            return [_torch.from_functional(x) for part in parts for x in part]

    def _check(self, inputs: list[Tensor], fakes: Sequence[Tensor], outputs: Any) -> None:
        """Raises unless a call amounts to making new tensors and copying into some inputs."""
        if Modes.current() != self._signature.modes:
            raise NotOpaqueError("It leaves autocast or the gradient mode switched.")
        if [x.requires_grad for x in inputs] != [*self._signature.requires_grad]:
            raise NotOpaqueError("It changes whether an input requires a gradient.")
        for k in self.written:
            if inputs[k].requires_grad or _torch.was_restrided(inputs[k], fakes[k]):
                raise NotOpaqueError("It changes an input in a way that `copy_` would not.")
        if not all(map(is_plain, outputs)) or any(x.requires_grad and x.is_leaf for x in outputs):
            raise NotOpaqueError("An output is not a plain result of a computation.")
        if not outputs or shares_storage(outputs, inputs):
            raise NotOpaqueError("An output is a view of an input or of another output.")


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], tangents: Sequence[Tensor]
) -> dict[int, Tensor]:
    """Returns the gradients that the tangents reach, by their inputs' positions."""
    if not outputs:
        return {}
    wanted = {k: x for k, x in enumerate(inputs) if x.requires_grad}
    _torch.keep_source_lines_in_backward([x.grad_fn for x in outputs])
    with _torch.DisableAutocast():
        found = torch.autograd.grad(outputs, [*wanted.values()], tangents, allow_unused=True)
    return {k: x for k, x in zip(wanted, found) if x is not None}


def is_plain(x: object) -> bool:
    """Returns whether `x` is how AOTAutograd traces a strided tensor without subclass or flags."""
    return (
        isinstance(x, _torch.FunctionalTensor)
        and x.layout is torch.strided
        and not (x.is_nested or x.is_conj() or x.is_neg())
    )


def shares_storage(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Returns whether one of the tensors aliases another one, or one of the `others`."""
    own, foreign = ({StorageWeakRef(x.untyped_storage()) for x in xs} for xs in (tensors, others))
    return len(own - foreign) < len(tensors)
