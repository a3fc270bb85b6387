"""One trace of a parallelised model, for the calls that are like it."""

from __future__ import annotations

import contextlib
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.stateless import _reparametrize_module

from distfuse.ir.errors import DefinitionError
from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Mesh, Sharding
from distfuse.pytorch.autograd.accumulation import GradientSums
from distfuse.pytorch.autograd.differentiable import Arguments, Differentiable
from distfuse.pytorch.autograd.lazy_gather import as_tensor, ordinary
from distfuse.pytorch.fx.joint import StandIn
from distfuse.pytorch.fx.markers import Note, annotated
from distfuse.pytorch.lower import fallback_rules
from distfuse.pytorch.parallel import attributes, replicas, trees
from distfuse.pytorch.parallel.patterns import check_axes
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor


@dataclass(frozen=True)
class Annotations:
    mesh: Mesh
    gathered: Mapping[str, Sharding]  # parameters that are cut further while they rest
    inputs: Mapping[str, Sharding]
    activations: Mapping[str, Sharding]


class ModuleCall(NamedTuple):
    forward: Callable[..., Any]
    is_whole_model: bool
    arguments: trees.Skeleton
    form: Sequence[StandIn]


class Capture:
    """Its arguments are the model's tensors, as `names` lists them, and then the call's."""

    def __init__(
        self,
        model: nn.Module,
        annotations: Annotations,
        names: Sequence[str],
        call: ModuleCall,
        sums: GradientSums,
    ) -> None:
        self._model, self._annotations, self._names, self._call = model, annotations, names, call
        self._modules = [*model.modules()]
        # A trace cannot gather an earlier result that was left in an attribute.
        tensors = attributes.tensors_in(self._modules)
        wholes = {path: ordinary(x) for path, x in tensors.items()}
        self._step = Differentiable(self._run, call.form, names, sums)
        self.explain, passes = self._step.explain, self._step.passes
        halves = [*filter(None, (passes.forward, passes.backward))]
        for half in halves:
            fallback_rules.note_head_ranks(half.graph, self._ranks_per_sample())
        self._generators = [x for half in halves for x in _own_generators(half)]
        constants = {*map(id, passes.constants)}
        self._read = {path: tensors[path] for path, x in wholes.items() if id(x) in constants}

    def _ranks_per_sample(self) -> int:
        """The size of the mesh without its data-parallel axes, which cut the inputs' batch."""
        wrapped = (x.sharding for x in self._call.form[len(self._names) :] if x.sharding)
        by_batch = {a for s in (*self._annotations.inputs.values(), *wrapped) for a in s.axes_on(0)}
        return math.prod(n for a, n in enumerate(self._annotations.mesh.shape) if a not in by_batch)

    def is_current(self) -> bool:
        """Whether the plain tensors that the trace read are still the modules' attributes."""
        now = attributes.tensors_in({path[0] for path in self._read})
        return all(now.get(path) is x for path, x in self._read.items())

    def __call__(self, arguments: Arguments, originals: Sequence[Any]) -> Any:
        """`originals` are the call's own arguments, which get what the model wrote to theirs."""
        for generator in self._generators:  # replicas must draw alike, even if seeded apart
            state, mesh = generator.get_state(), self._annotations.mesh
            generator.set_state(replicas.from_first_rank(state, mesh, "a generator of the model"))
        outputs = self._step(arguments)
        result, written, assigned = self._result.filled(
            [as_tensor(x) if isinstance(x, DistributedTensor) else x for x in outputs]
        )
        for position, contents in written.items():
            trees.overwrite(trees.contents(originals[position]), contents)
        for (position, name), value in assigned.items():
            attributes.assign(self._modules[position], name, value)
        return result

    @contextlib.contextmanager
    def _run(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        held = dict(zip(self._names, tensors))
        for name, sharding in self._annotations.gathered.items():
            note = Note(Reshard(sharding), Origin(f"the parameter {name}"), transient=True)
            held[name] = annotated(held[name], note)
        args, kwargs = self._call.arguments.filled(tensors[len(held) :])
        given = enumerate(map(trees.contents, [*args, *kwargs.values()]))
        writable = {k: x for k, x in given if x is not None}
        before = {k: trees.taken_apart(x) for k, x in writable.items()}
        watch = attributes.Watch(self._modules)
        with (
            watch.restoring(),
            _reparametrize_module(self._model, dict(held), tie_weights=True),
            self._hooks(),
        ):
            result = self._forward(args, kwargs)
            self._write_replaced_buffers(held)
            written = {k: x for k, x in writable.items() if trees.differs(x, *before[k])}
            self._result, outputs = trees.taken_apart((result, written, watch.assigned()))
            yield outputs

    def _forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        bound = inspect.signature(self._call.forward).bind(*args, **kwargs)
        copies = []
        for name, sharding in self._annotations.inputs.items() if self._call.is_whole_model else ():
            place = bound.arguments if name in bound.arguments else _keywords(bound)
            if isinstance(x := place.get(name), Tensor):
                place[name] = _resharded(x, sharding, f"the input {name}")
                copies.append((x, place[name], place[name]._version))
        result = self._call.forward(*bound.args, **bound.kwargs)
        for x, copy, version in copies:
            if copy._version != version:
                x.copy_(copy)
        return result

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


def _own_generators(module: fx.GraphModule) -> list[torch.Generator]:
    """Those that the model passes to random ops, in place of the default one."""
    nodes = module.graph.find_nodes(op="get_attr")
    found = [operator.attrgetter(str(node.target))(module) for node in nodes]
    found += (node.kwargs.get("generator") for node in module.graph.nodes)
    return [x for x in found if isinstance(x, torch.Generator)]


def _keywords(bound: inspect.BoundArguments) -> dict[str, Any]:
    parameters = bound.signature.parameters.values()
    return next(
        (bound.arguments.get(p.name, {}) for p in parameters if p.kind is p.VAR_KEYWORD), {}
    )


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
