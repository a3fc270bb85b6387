"""Finds the ATen operators behind a node of Dynamo's graph, by running it on fake tensors.

A node may be any function of PyTorch's, such as `F.cross_entropy`. Its operators tell what it
writes, whether it is random, and what it does along the batch. Equal nodes are run once.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from distfuse import _torch
from distfuse._torch import TorchDispatchMode, pytree
from distfuse.pytorch.fx.writes import written_by
from distfuse.pytorch.parallel.pipeline.sizes import expression, is_mapped, tensors_of, value_of


class Call(NamedTuple):
    op: Any
    arguments: dict[str, Any]  # by the names in its schema, with the defaults
    result: Any
    written: list[Tensor]

    @property
    def is_random(self) -> bool:
        """Attention and dropout have the tag even if they drop nothing."""
        given = self.arguments
        is_off = given.get("dropout_p") == 0 or given.get("train", given.get("training")) is False
        return torch.Tag.nondeterministic_seeded in self.op.tags and not is_off


class Expansion(NamedTuple):
    """`operands` stand for the node's `all_input_nodes`. `calls` is None if it could not run."""

    operands: list[Any]
    calls: list[Call] | None
    result: Any

    def written(self) -> list[int]:
        """Returns the positions of the operands that it writes to."""
        memory = {x.untyped_storage() for call in self.calls or () for x in call.written}
        tensors = ((k, x) for k, x in enumerate(self.operands) if isinstance(x, Tensor))
        return [k for k, x in tensors if x.untyped_storage() in memory]


class Body(NamedTuple):
    """The graph that a checkpoint or an `autograd.Function` runs forwards."""

    module: fx.GraphModule
    arguments: dict[fx.Node, fx.Node]  # by its placeholders
    result: Any


def body_of(module: fx.GraphModule, node: fx.Node) -> Body | None:
    is_function = node.target is _torch.autograd_function_apply
    checkpoints = _torch.tag_activation_checkpoint, _torch.wrap_activation_checkpoint
    if not (is_function or node.target in checkpoints):
        return None
    body = operator.attrgetter(str(node.all_input_nodes[0].target))(module)
    pairs = zip(reversed(body.graph.find_nodes(op="placeholder")), reversed(node.args))
    result = body.graph.output_node().args[0]
    arguments = {inner: outer for inner, outer in pairs if isinstance(outer, fx.Node)}
    return Body(body, arguments, result[0] if is_function else result)


class Expansions:
    def __init__(self) -> None:
        self._known: dict[Hashable, Expansion] = {}

    def of(self, node: fx.Node) -> Expansion:
        if any(map(is_mapped, (node, *node.all_input_nodes))):
            return Expansion([], None, None)
        places = {x: k for k, x in enumerate(node.all_input_nodes)}
        arguments = fx.map_arg((node.args, node.kwargs), lambda x: f"%{places[x]}")
        kinds = [pytree.tree_map(_kind, value_of(x)) for x in places]
        key = node.op, node.target, repr((arguments, kinds))
        if key not in self._known:
            # Operands of different types may have relied on autocast.
            self._known[key] = _run(node, None)
            if self._known[key].calls is None:
                self._known[key] = _run(node, torch.float32)
        return self._known[key]


def _kind(x: Any) -> Any:
    if isinstance(x, Tensor):
        return str((x.dtype, x.device, [*map(expression, (*x.shape, *x.stride()))]))
    return str(expression(x))


def _run(node: fx.Node, dtype: torch.dtype | None) -> Expansion:
    def fresh(x: Tensor) -> Tensor:
        own = dtype if dtype and x.is_floating_point() else x.dtype
        return torch.empty_strided(x.shape, x.stride(), dtype=own, device=x.device)

    fakes = [x for y in (node, *node.all_input_nodes) for x in tensors_of(y)]
    mode = _torch.detect_fake_mode(fakes) or contextlib.nullcontext()
    with mode, _torch.enable_python_dispatcher(), torch.inference_mode(False), torch.no_grad():
        given = {x: pytree.tree_map_only(Tensor, fresh, value_of(x)) for x in node.all_input_nodes}
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        try:
            with _Recording() as recording, _torch.DisableAutocast():
                if isinstance(node.target, str):
                    result = getattr(args[0], node.target)(*args[1:], **kwargs)
                else:
                    result = node.target(*args, **kwargs)
        except Exception:
            return Expansion([*given.values()], None, None)
    return Expansion([*given.values()], recording.calls, result)


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, declared = op(*args, **kwargs), _torch.schema_of(op).arguments
        if op.namespace != "prim":  # which only asks a fake tensor for its device
            arguments = {x.name: x.default_value for x in declared}
            arguments |= dict(zip(arguments, args)) | kwargs
            self.calls.append(Call(op, arguments, result, written_by(op, args, kwargs)))
        return result
