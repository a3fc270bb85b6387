"""Traces a function and its gradients as one joint graph, and partitions it.

A function and a `TensorSpec` for each argument go in, and `TracedGraphs` come out, for
autograd/differentiable.py to run. Tracing uses fake tensors of the global shapes, so the graph is
that of one process. mesh/ derives the SPMD program later, from the shardings of the inputs and of
the `ANNOTATE` nodes.
"""

from __future__ import annotations

import contextlib
import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from distfuse import _torch
from distfuse._torch import TorchDispatchMode, fake_tensor, from_functional, to_functional
from distfuse.ir.errors import DefinitionError
from distfuse.ir.graph import Origin
from distfuse.ir.locations import user_location
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx import markers, min_cut, packed_qkv, rng, strides
from distfuse.pytorch.fx.decompositions import DECOMPOSITIONS, BeforeDispatch
from distfuse.pytorch.fx.fx_meta import aten, tensors_of
from distfuse.runtime.jit.tensor_spec import TensorSpec

_NEED_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)

# The function to trace returns a context that yields its outputs. The context stays open while the
# backward pass is traced, since checkpointed regions run again then.
Traceable = Callable[..., contextlib.AbstractContextManager[Sequence[Tensor]]]


@dataclass(frozen=True)
class TracedGraphs:
    """The forward and backward graphs of a function, and how to call them.

    The forward graph returns the outputs, the new values of the `updated` inputs, and what it
    saves. The backward graph takes, by name, what was saved and the tangents. It returns a gradient
    or None for each input.
    """

    forward: fx.GraphModule
    backward: fx.GraphModule | None
    outputs: int
    updated: tuple[int, ...]
    tangents: dict[str, int]  # by name: the position of the forward result that it belongs to
    packed: dict[int, Sharding]  # see `packed_qkv.shard_within_parts`
    constants: list[Tensor]  # that the function read, though they are not among its inputs
    addressed: dict[int, bool]  # see `strides.assumed_contiguous`


def trace(function: Traceable, inputs: Sequence[TensorSpec]) -> TracedGraphs:
    joint = _Joint(function, with_gradients=torch.is_grad_enabled())
    with torch.inference_mode(False), torch.random.fork_rng([]), _torch.enable_python_dispatcher():
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fakes = [
                torch.empty(x.shape, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)
                for x in inputs
            ]
        try:
            with (
                mode,
                torch.autograd.set_multithreading_enabled(False),
                _torch.as_compiling(),  # Libraries ask this before they read a tensor's data.
                _torch.without_mkldnn(),  # oneDNN's RNNs do not trace.
            ):
                module = make_fx(joint.run, DECOMPOSITIONS)(*fakes)
        except _NEED_DATA as error:
            *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
            # Frames that have ended lead back only as far as the nearest generator.
            location = user_location(innermost) or user_location(sys._getframe())
            raise DefinitionError(
                f"{location} needs the values in a tensor ({error.func}), for a "
                "branch, a number or a shape. One plan serves all values, so write it without: "
                "torch.where can replace a branch or a boolean index."
            ) from error
    tangents = dict(zip(_name_inputs(module.graph), joint.differentiable))
    module.graph.eliminate_dead_code(_is_needed)
    addressed = strides.assumed_contiguous(module.graph)
    if node := strides.read_from_dense_tensors(module.graph):
        raise DefinitionError(
            f"{node.meta['origin']} depends on the storage around a tensor's elements, which a "
            "plan does not keep. Take the view of a contiguous tensor."
        )
    _sink_fsdp_gathers(module.graph)
    shardings = {k: x.sharding for k, x in enumerate(inputs)}
    packed = packed_qkv.shard_within_parts(module.graph, shardings)
    metadata = joint.outputs, joint.updated, tangents, packed, _constants(module), addressed
    if not tangents:
        rng.functionalise(module.graph)
        return TracedGraphs(module, None, *metadata)
    halves = min_cut.partition(module, None, num_fwd_outputs=joint.outputs + len(joint.updated))
    return TracedGraphs(halves[0], halves[1], *metadata)


class _Joint:
    def __init__(self, function: Traceable, *, with_gradients: bool) -> None:
        self._function, self._with_gradients = function, with_gradients
        self.outputs, self.updated, self.differentiable = 0, tuple[int, ...](), list[int]()

    def run(self, *primals: Tensor) -> list[Any]:
        with _torch.without_cpp_functionalization(), _torch.FunctionalTensorMode():
            inputs = [*map(to_functional, primals)]
            # A write moves a tensor to a new place in autograd's graph. These are the old places.
            starts = {k: get_gradient_edge(x) for k, x in enumerate(inputs) if x.requires_grad}
            with (
                torch.set_grad_enabled(self._with_gradients),
                _OriginRecorder(),
                BeforeDispatch(),
                self._function(*inputs) as outputs,
            ):
                # Before the backward pass, in which a checkpoint would repeat its writes.
                latest = [*map(from_functional, inputs)]
                self.outputs = len(outputs)
                self.updated = tuple(k for k, x in enumerate(latest) if x is not primals[k])
                results = [*map(from_functional, outputs), *(latest[k] for k in self.updated)]
                ends = {k: x for k, x in enumerate(outputs) if x.requires_grad and x.grad_fn}
                for position, k in enumerate(self.updated, len(outputs)):
                    if k in starts and get_gradient_edge(inputs[k]).node is not starts[k].node:
                        ends[position] = inputs[k]
                self.differentiable = [*ends]
                found = dict(zip(starts, _gradients([*ends.values()], [*starts.values()])))
            unwritten = (k for k in range(len(inputs)) if k not in self.updated)
            if any(from_functional(inputs[k]) is not primals[k] for k in unwritten):
                raise DefinitionError(
                    "The backward pass writes to a parameter, buffer or argument that the forward "
                    "pass does not, which a traced function cannot."
                )
            return [*results, *(from_functional(found.get(k)) for k in range(len(inputs)) if ends)]


def _gradients(ends: Sequence[Tensor], starts: Sequence[GradientEdge]) -> Sequence[Tensor | None]:
    if not ends:
        return []
    with _torch.DisableAutocast():
        tangents = [markers.TANGENT(x.detach()) for x in ends]
        return torch.autograd.grad(ends, starts, tangents, allow_unused=True)


class _OriginRecorder(TorchDispatchMode):
    """Records on each new node the user's line, and on a random one the generator's state."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._origins: dict[int, Origin] = {}  # by autograd's sequence number

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(op, "namespace", None) == "prim":
            return op(*args, **kwargs or {})
        graph: fx.Graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        count, result = len(graph.nodes), op(*args, **kwargs or {})
        origin = self._origin(op.__name__.partition(".")[0])
        for _, node in zip(range(len(graph.nodes) - count), reversed(graph.nodes)):
            node.meta["origin"] = origin
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                with _torch.disable_current_modes():
                    node.meta["state"] = torch.randint(1 << 62, (), device="cpu").item()
        return result

    def _origin(self, call: str) -> Origin:
        if node := _torch.current_autograd_node():
            forward = self._origins.get(_torch.sequence_nr(node), Origin(call))
            return Origin(f"the backward pass of {forward.call}", forward.location)
        origin = markers.ORIGIN.get() or Origin(call, user_location(sys._getframe()))
        self._origins.setdefault(_torch.next_sequence_nr() - 1, origin)
        return origin


def _constants(module: fx.GraphModule) -> list[Tensor]:
    found = []
    for node in module.graph.nodes:
        if any(x.layout is not torch.strided for x in tensors_of(node)):
            raise DefinitionError(f"{node.meta['origin']} gives a sparse tensor. Use a dense one.")
        if node.op == "get_attr" and isinstance(x := getattr(module, node.target), Tensor):
            if x.requires_grad:
                raise DefinitionError(
                    f"{min(node.users).meta['origin']} reads a tensor that requires a gradient, "
                    "but is neither a parameter of the model nor an argument."
                )
            found.append(x)
    return found


def _name_inputs(graph: fx.Graph) -> list[str]:
    """Names the inputs as the partitioner expects, and returns the names of the tangents.

    Nodes that the backward pass traced are pinned to it, so that checkpointed regions run again.
    Such a region first restores the generator's state, so a random node whose state was seen before
    is replaced by that earlier node.
    """
    for k, node in enumerate(graph.find_nodes(op="placeholder")):
        node.target = f"primals_{k}"
    first = next(node for node in graph.nodes if node.op != "placeholder")
    names: list[str] = []
    draws: dict[int, fx.Node] = {}
    for node in [*graph.nodes]:
        replacement = draws.setdefault(node.meta["state"], node) if "state" in node.meta else node
        if node.target is markers.TANGENT:
            with graph.inserting_before(first):
                replacement = graph.placeholder(f"tangents_{len(names)}")
            replacement.meta["val"] = node.meta["val"]
            names.append(replacement.name)
        if replacement is not node:
            node.replace_all_uses_with(replacement)
            graph.erase_node(node)
        elif names and node.op == "call_function" and node.target is not operator.getitem:
            node.meta["partitioner_tag"] = "must_be_in_backward"
    return names


def _is_needed(node: fx.Node) -> bool:
    return node.op in ("placeholder", "output") or node.target is aten._assert_async.msg


def _sink_fsdp_gathers(graph: fx.Graph) -> None:
    """Moves each of FSDP's all-gathers from the start of the graph to just before its first use."""
    waiting = {node for node in graph.nodes if markers.is_fsdp_gather(node)}
    for node in [*graph.nodes]:
        for operand in node.all_input_nodes:
            if operand in waiting:
                waiting.remove(operand)
                node.prepend(operand)
