"""One trace of a parallelised model, which serves all calls with the same key (runner.py).

`ModelTrace` presents the module as a pure function of its parameters, buffers and arguments, with
the user's shardings and FSDP's all-gathers (fsdp.py) inserted as annotations. It hands that
function to autograd/differentiable.py, and rebuilds the module's result from each call's outputs.
"""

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

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.ir.errors import DefinitionError
from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Mesh, Sharding
from distfuse.pytorch.autograd.accumulation import GradientSync
from distfuse.pytorch.autograd.differentiable import Arguments, Differentiable
from distfuse.pytorch.autograd.lazy_gather import as_tensor, materialised
from distfuse.pytorch.fx.markers import AnnotationSpec, annotated
from distfuse.pytorch.lower import fallback_rules
from distfuse.pytorch.parallel import attributes, fsdp, replicas, treedef
from distfuse.pytorch.parallel.patterns import check_axes
from distfuse.runtime.jit.tensor_spec import TensorSpec
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor


@dataclass(frozen=True)
class Annotations:
    """The shardings that a trace inserts, by the name of a parameter, argument or submodule."""

    mesh: Mesh
    fsdp_gathers: Mapping[str, Sharding]  # by parameter: the sharding that it is gathered to
    inputs: Mapping[str, Sharding]
    activations: Mapping[str, Sharding]


class ModuleCall(NamedTuple):
    forward: Callable[..., Any]
    is_whole_model: bool
    arguments: treedef.TreeDef
    specs: Sequence[TensorSpec]


class ModelTrace:
    """A traced call. It takes the model's tensors, in the order of `names`, and then the call's."""

    def __init__(
        self,
        model: nn.Module,
        annotations: Annotations,
        names: Sequence[str],
        call: ModuleCall,
        sync: GradientSync,
        on_backward: Callable[[], None],
    ) -> None:
        self._model, self._annotations, self._names, self._call = model, annotations, names, call
        self._modules = [*model.modules()]
        # A trace cannot gather an earlier result that was left in an attribute.
        tensors = attributes.tensors_in(self._modules)
        wholes = {path: materialised(x) for path, x in tensors.items()}
        self._function = Differentiable(self._run, call.specs, names, sync, on_backward)
        self.explain, graphs = self._function.explain, self._function.graphs
        halves = [*filter(None, (graphs.forward, graphs.backward))]
        for half in halves:
            fallback_rules.note_head_ranks(half.graph, self._ranks_per_sample())
        self._generators = [x for half in halves for x in _own_generators(half)]
        constants = {*map(id, graphs.constants)}
        self._read = {path: tensors[path] for path, x in wholes.items() if id(x) in constants}

    def _ranks_per_sample(self) -> int:
        """Returns the size of the mesh without its data-parallel axes, which shard the batch."""
        wrapped = (x.sharding for x in self._call.specs[len(self._names) :] if x.sharding)
        by_batch = {a for s in (*self._annotations.inputs.values(), *wrapped) for a in s.axes_on(0)}
        return math.prod(n for a, n in enumerate(self._annotations.mesh.shape) if a not in by_batch)

    def is_current(self) -> bool:
        """Returns whether the plain tensors that the trace read are still in their attributes."""
        now = attributes.tensors_in({path[0] for path in self._read})
        return all(now.get(path) is x for path, x in self._read.items())

    def __call__(self, arguments: Arguments, originals: Sequence[Any]) -> Any:
        """Runs the trace, and repeats the model's writes to attributes and to the `originals`.

        Those are the call's own arguments, such as a key-value cache.
        """
        for generator in self._generators:  # replicas must draw alike, even if seeded apart
            state, mesh = generator.get_state(), self._annotations.mesh
            generator.set_state(replicas.from_first_rank(state, mesh, "a generator of the model"))
        outputs = self._function(arguments)
        result, written, assigned = self._result.unflatten(
            [as_tensor(x) if isinstance(x, DistributedTensor) else x for x in outputs]
        )
        for position, contents in written.items():
            treedef.overwrite(treedef.contents(originals[position]), contents)
        for (position, name), value in assigned.items():
            attributes.assign(self._modules[position], name, value)
        return result

    @contextlib.contextmanager
    def _run(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        model_tensors = dict(zip(self._names, tensors))
        for name, sharding in self._annotations.fsdp_gathers.items():
            model_tensors[name] = fsdp.all_gather(model_tensors[name], name, sharding)
        args, kwargs = self._call.arguments.unflatten(tensors[len(model_tensors) :])
        given = enumerate(map(treedef.contents, [*args, *kwargs.values()]))
        writable = {k: x for k, x in given if x is not None}
        before = {k: treedef.flatten(x) for k, x in writable.items()}
        tracker = attributes.AssignmentTracker(self._modules)
        with (
            tracker.restoring(),
            _torch.reparametrize_module(self._model, dict(model_tensors), tie_weights=True),
            self._hooks(),
        ):
            result = self._forward(args, kwargs)
            self._write_replaced_buffers(model_tensors)
            written = {k: x for k, x in writable.items() if treedef.differs(x, *before[k])}
            self._result, outputs = treedef.flatten((result, written, tracker.assigned()))
            yield outputs

    def _forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        bound = inspect.signature(self._call.forward).bind(*args, **kwargs)
        copies = []
        for name, sharding in self._annotations.inputs.items() if self._call.is_whole_model else ():
            place = bound.arguments if name in bound.arguments else _keywords(bound)
            if isinstance(x := place.get(name), Tensor):
                place[name] = _resharded(x, sharding, f"the input {name}")
                copies.append((x, place[name], _torch.version_of(place[name])))
        result = self._call.forward(*bound.args, **bound.kwargs)
        for x, copy, version in copies:
            if _torch.version_of(copy) != version:
                x.copy_(copy)
        return result

    def _write_replaced_buffers(self, model_tensors: Mapping[str, Tensor]) -> None:
        for name, new in self._model.named_buffers():
            if new is model_tensors.get(name, new):
                continue
            if (new.shape, new.dtype) != (model_tensors[name].shape, model_tensors[name].dtype):
                raise DefinitionError(
                    f"The model replaces its buffer {name} by one of another shape or dtype, which "
                    "a parallelised model cannot."
                )
            model_tensors[name].copy_(new.detach())

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, sharding in self._annotations.activations.items():
                hook = _resharding_hook(sharding, f"the output of {name}")
                hooks.enter_context(self._model.get_submodule(name).register_forward_hook(hook))
            yield


def _own_generators(module: fx.GraphModule) -> list[torch.Generator]:
    """Returns the generators that the model passes to random ops in place of the default one."""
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
    return annotated(
        x, AnnotationSpec(Reshard(sharding), Origin(what), for_gradient=Reshard(sharding))
    )


def _resharding_hook(sharding: Sharding, what: str) -> Callable[..., Any]:
    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        leaves, nesting = pytree.tree_flatten(output)
        for k in [k for k, x in enumerate(leaves) if isinstance(x, Tensor)][:1]:
            leaves[k] = _resharded(leaves[k], sharding, what)
        return pytree.tree_unflatten(leaves, nesting)

    return hook
