"""One trace of a parallelised model, for the calls that are like it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from distfuse.ir.errors import DefinitionError
from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch import trees
from distfuse.pytorch.differentiable import Arguments, Differentiable
from distfuse.pytorch.gradients import GradientSums
from distfuse.pytorch.joint import StandIn
from distfuse.pytorch.lazy import as_tensor
from distfuse.pytorch.markers import Note, annotated
from distfuse.pytorch.patterns import check_axes
from distfuse.runtime.distributed_tensor import DistributedTensor


@dataclass(frozen=True)
class Annotations:
    """By name."""

    gathered: Mapping[str, Sharding]  # parameters that are cut further while they rest
    inputs: Mapping[str, Sharding]
    activations: Mapping[str, Sharding]


class Capture:
    """Its arguments are the model's tensors, as `names` lists them, and then the call's."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        annotations: Annotations,
        names: Sequence[str],
        call: trees.Skeleton,
        form: Sequence[StandIn],
        sums: GradientSums,
    ) -> None:
        self._model, self._forward, self._annotations = model, forward, annotations
        self._names, self._call = names, call
        self._step = Differentiable(self._run, form, names, sums)
        self.explain = self._step.explain

    def __call__(self, arguments: Arguments, originals: Sequence[Any]) -> Any:
        """`originals` are the call's own arguments, which get what the model wrote to theirs."""
        outputs = (
            as_tensor(x) if isinstance(x, DistributedTensor) else x for x in self._step(arguments)
        )
        result, changed = self._result.filled([*outputs])
        for position, copy in changed.items():
            vars(originals[position]).update(vars(copy))
        return result

    @contextlib.contextmanager
    def _run(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        held = dict(zip(self._names, tensors))
        for name, sharding in self._annotations.gathered.items():
            note = Note(Reshard(sharding), Origin(f"the parameter {name}"), transient=True)
            held[name] = annotated(held[name], note)
        args, kwargs = self._call.filled(tensors[len(held) :])
        stateful = {k: x for k, x in enumerate([*args, *kwargs.values()]) if _is_stateful(x)}
        bound = inspect.signature(self._forward).bind(*args, **kwargs)
        for name, sharding in self._annotations.inputs.items():
            place = bound.arguments if name in bound.arguments else _keywords(bound)
            if isinstance(place.get(name), Tensor):
                place[name] = _resharded(place[name], sharding, f"the input {name}")
        with _reparametrize_module(self._model, dict(held), tie_weights=True), self._hooks():
            result = self._forward(*bound.args, **bound.kwargs)
            self._write_replaced_buffers(held)
            self._result, outputs = trees.taken_apart((result, stateful))
            yield outputs

    def _write_replaced_buffers(self, held: Mapping[str, Tensor]) -> None:
        for name, new in self._model.named_buffers():
            if new is held.get(name, new):
                continue
            if (new.shape, new.dtype) != (held[name].shape, held[name].dtype):
                raise DefinitionError(
                    f"The model replaces its buffer {name} by one of another shape or dtype, which "
                    "a parallelised model cannot."
                )
            held[name].copy_(new.detach())

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, sharding in self._annotations.activations.items():
                hook = _resharding_hook(sharding, f"the output of {name}")
                hooks.enter_context(self._model.get_submodule(name).register_forward_hook(hook))
            yield


def _keywords(bound: inspect.BoundArguments) -> dict[str, Any]:
    parameters = bound.signature.parameters.values()
    return next(
        (bound.arguments.get(p.name, {}) for p in parameters if p.kind is p.VAR_KEYWORD), {}
    )


def _is_stateful(x: object) -> bool:
    return hasattr(x, "__dict__") and not isinstance(x, Tensor) and not callable(x)


def _resharded(x: Tensor, sharding: Sharding, what: str) -> Tensor:
    check_axes(what, x.shape, sharding)
    return annotated(x, Note(Reshard(sharding), Origin(what), for_gradient=Reshard(sharding)))


def _resharding_hook(sharding: Sharding, what: str) -> Callable[..., Any]:
    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        leaves, nesting = torch.utils._pytree.tree_flatten(output)
        for k in [k for k, x in enumerate(leaves) if isinstance(x, Tensor)][:1]:
            leaves[k] = _resharded(leaves[k], sharding, what)
        return torch.utils._pytree.tree_unflatten(leaves, nesting)

    return hook
