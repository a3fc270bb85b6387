"""Runs the calls of a parallelised model, and of any submodule that is called alone.

convert.py makes one `Runner` for each model. For each call it opens a `ModelCall`, prepares the
arguments (arguments.py), and calls the module under Dynamo (capture.py). It also provides
`model.explain` and `model.no_sync`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse.ir.errors import DistfuseError
from distfuse.ir.placement import Sharding
from distfuse.pytorch.autograd.accumulation import GradientSync
from distfuse.pytorch.parallel import capture, fsdp, shallow_copies
from distfuse.pytorch.parallel.arguments import Arguments, positional_names
from distfuse.pytorch.parallel.entries import ParallelCall, ParallelForward, ParallelGenerate
from distfuse.pytorch.parallel.integrations import (
    decoding_masks,
    other_trainers,
    output_hooks,
    peft_support,
)
from distfuse.pytorch.parallel.integrations.saving import ParallelSave
from distfuse.pytorch.parallel.model_index import InUse, ModelIndex
from distfuse.pytorch.parallel.replicas import set_order
from distfuse.pytorch.parallel.replicas.added import AddedTensors
from distfuse.pytorch.parallel.replicas.generators import drawing_as_first_rank
from distfuse.pytorch.parallel.replicas.replica_check import ReplicaCheck
from distfuse.pytorch.stand_ins import call as calls
from distfuse.pytorch.stand_ins.call import Log, ModelCall
from distfuse.pytorch.stand_ins.tensor import parameter_type
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import from_dtensor

_NAMES = itertools.count()
_USED_AS_STORED = "_distfuse_used_as_stored"  # a module's attribute, with keys of its parameters
_MODEL_COUNTS = weakref.WeakKeyDictionary[Communicator, Counter[tuple[int, ...]]]()  # by ranks


@dataclass(frozen=True)
class Annotations:
    """The shardings that the parameters themselves do not show."""

    mesh: DeviceMesh
    inputs: Mapping[str, Sharding]
    fully_shard: str | None
    used_as_stored: Set[str]  # the parameters that FSDP does not gather, by their first names
    param_dtype: torch.dtype | None = None
    cuda_graphs: bool = False
    stage_meshes: tuple[DeviceMesh, ...] = ()  # a pipeline's slices of `mesh`
    microbatches: int = 1


class Runner:
    def __init__(
        self, model: nn.Module, annotations: Annotations, reduce_dtype: torch.dtype | None
    ) -> None:
        self._model, self.annotations = model, annotations
        self._sync = GradientSync(reduce_dtype)
        self.name, self.cuda_graphs = f"model {next(_NAMES)}", annotations.cuda_graphs
        self._added = AddedTensors(annotations.mesh)
        self._index = ModelIndex(model, self._in_use, self._take_over, self._added)
        self._captured: dict[tuple[type, bool, bool], Callable[..., Any]] = {}
        self._names = weakref.WeakKeyDictionary[nn.Module, list[str]]()  # of `forward`'s arguments
        self._check = ReplicaCheck(annotations.mesh)
        self._is_generating = False
        self._log: Log | None = None
        self._number: int | None = None  # among the models on these ranks
        peft_support.install()
        shallow_copies.install()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies the runner without its graphs.

        The empty object comes first and its state later, because the model refers back to it.
        """
        return object.__new__, (type(self),), (self._model, self.annotations, self._sync.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Runner:
        """A copy of a part keeps this runner, since a new one would need a copy of the model."""
        if id(self._model) not in memo:
            return self
        made = memo[id(self)] = object.__new__(type(self))
        made.__setstate__(copy.deepcopy(self.__reduce__()[2], memo))
        return made

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        type(self).__init__(self, *state)

    def _numbered(self) -> int:
        """The model's number on its ranks, given by `parallelize` or by a copy's first call."""
        if self._number is None:
            ranks = self.annotations.mesh.sorted_ranks
            counts = _MODEL_COUNTS.setdefault(Communicator.instance(), Counter())
            self._number = counts[ranks] = counts[ranks] + 1
        return self._number

    def install(self) -> None:
        self._numbered()
        self._added.know(self._model)
        self._mark_used_as_stored()
        for module in self._model.modules():
            self._take_over(module)
            if inspect.ismethod(generate := getattr(module, "generate", None)):
                vars(module)["generate"] = ParallelGenerate(self, generate)
                if self.cuda_graphs:
                    decoding_masks.install(module)
            save = getattr(module, "save_pretrained", None)
            if (
                inspect.ismethod(save)
                and save.__self__ is module
                and not peft_support.saves(module)
            ):
                vars(module)["save_pretrained"] = ParallelSave(module, self.annotations.mesh, save)
        vars(self._model)["forward"] = ParallelForward(self, self._model)
        for module in _unwrapped(self._model):
            if module is self._model or not _is_parallelised(module):
                vars(module).update(self._methods(module))
                if self.annotations.mesh.size > 1:
                    other_trainers.protect(module)

    def _methods(self, module: nn.Module) -> dict[str, Any]:
        """Returns what the model gains."""
        return {"explain": self.explain, "no_sync": self.no_sync}

    def _mark_used_as_stored(self) -> None:
        """Notes them on their modules, since a wrapper such as LoRA's changes their names."""
        if self.annotations.fully_shard:
            kept = {*map(self._model.get_parameter, self.annotations.used_as_stored)}
            for module in self._model.modules():
                if keys := {k for k, x in _torch.parameter_table(module).items() if x in kept}:
                    vars(module)[_USED_AS_STORED] = keys

    def _take_over(self, module: nn.Module) -> None:
        """Lets the module be called alone, and be captured as a whole after a graph break."""
        is_entry = module is self._model or next(module.parameters(), None) is not None
        is_other_model = module is not self._model and _is_parallelised(module)
        if is_entry and not is_other_model and not ParallelCall.is_installed(self, module):
            ParallelCall(self, module)

    def _in_use(self, module: nn.Module, key: str, parameter: DTensor) -> InUse:
        stored, axis = from_dtensor(parameter).sharding, self.annotations.fully_shard
        in_use = stored
        if axis and key not in vars(module).get(_USED_AS_STORED, ()):
            in_use = fsdp.sharding_in_use(stored, axis)
        gathered = None if in_use == stored else in_use
        capture.allow(parameter_type(stored, parameter.dtype, gathered))
        dtype = self.annotations.param_dtype
        is_cast = parameter.is_floating_point() and parameter.dtype is not dtype
        return gathered, dtype if is_cast else None

    def explain(self) -> str:
        """Returns the totals and plans of the latest call, and of its backward pass if it ran."""
        if self._log is None:
            raise DistfuseError("explain: call the model first, since a plan depends on shapes.")
        shards = (x.to_local() if isinstance(x, DTensor) else x for x in self._model.parameters())
        return self._log.explain(sum(x.nbytes for x in shards))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Defers the sum of gradients over the ranks to the next backward pass outside it."""
        with self._sync.deferred(True):
            yield

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        mesh, before, self._is_generating = self.annotations.mesh, self._is_generating, True
        try:
            with drawing_as_first_rank(mesh, "generate, which every rank must call"):
                yield
        finally:
            self._is_generating = before

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module with its hooks, or else only its `forward`."""
        call, captured = calls.current(), self._capturing(module)
        is_outermost = not (call and call.model is self)
        if not is_outermost and module is not self._model:
            return captured(module, forward, args, kwargs)
        with contextlib.ExitStack() as stack:
            if not call or is_outermost:
                output_hooks.install_for_router_logits(module, kwargs)
                call = self._open(module, stack)
            if module not in self._names:
                self._names[module] = positional_names(module.forward)
            shardings = self._inputs_of(module, args, kwargs)
            given = Arguments(call, stack, shardings, self.annotations.param_dtype)
            args, kwargs = given.prepared(args, kwargs, self._names[module])
            if is_outermost:
                self._log = call.log
                tensors = functools.partial(self._tensors, module)
                call.check_plain = stack.enter_context(
                    self._check.around_call(given.plain, tensors)
                )
            if self._is_generating:
                stack.enter_context(capture.symbolic_from_the_start(given.plain.values()))
            return captured(module, forward, args, kwargs)

    def _is_whole(self, module: nn.Module) -> bool:
        """Returns whether it is the model, the one inside a mere wrapper, or a copy of either."""
        return module is self._model or vars(module).get("no_sync") == self.no_sync

    def _inputs_of(self, module: nn.Module, args: Any, kwargs: Any) -> Mapping[str, Sharding]:
        """Another form of the whole model has them too, where they fit its arguments."""
        inputs = self.annotations.inputs
        if module is self._model:
            return inputs
        if not self._is_whole(module):
            return {}
        given = dict(zip(self._names[module], args)) | kwargs
        return {
            k: s for k, s in inputs.items() if len(getattr(given.get(k), "shape", ())) >= s.ndim
        }

    def _open(self, module: nn.Module, stack: contextlib.ExitStack) -> ModelCall:
        mesh = self.annotations.mesh
        other_trainers.check_caller(self._model)
        stack.enter_context(Communicator.instance().sharded_call(mesh.sorted_ranks))
        # Autograd's nodes hold this, so it must not refer to the model, which may hold a loss.
        log_pass = functools.partial(_log_pass, mesh.sorted_ranks, self._numbered())
        log_pass("forward")
        self._index.refresh(module)
        self._added.equalise()
        if self._index.sets:
            stack.enter_context(set_order.in_order(self._index.sets))
        if self.annotations.param_dtype:  # Only a stand-in can show the model another type.
            stack.enter_context(self._index.swapped())

        def on_python() -> None:
            self._index.refresh(module)
            what = "a call of a parallelised model that has a graph break"
            stack.enter_context(drawing_as_first_rank(mesh, what, self._index.generators))
            stack.enter_context(self._index.swapped())

        on_backward = functools.partial(log_pass, "backward")
        call = ModelCall(self, module, mesh, self._sync, on_backward, on_python)
        call.is_of_whole_model = self._is_whole(module)
        stack.enter_context(calls.running(call))
        stack.callback(capture.apply_settings())
        return call

    @contextlib.contextmanager
    def resuming(self, call: ModelCall) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if calls.current() is not call:
                stack.enter_context(calls.running(replace(call, check_plain=lambda tensors: None)))
                stack.callback(capture.apply_settings())
                self._index.refresh(call.called)
                stack.enter_context(set_order.in_order(self._index.sets))
                stack.enter_context(self._index.swapped())
            yield

    def _tensors(self, called: nn.Module) -> dict[str, Tensor]:
        self._index.refresh(called)
        return self._index.tensors()

    def stand_ins(self, called: nn.Module, values: Sequence[Any]) -> list[Any]:
        self._index.refresh(called)
        return [self._index.stand_in(x) if isinstance(x, DTensor) else x for x in values]

    def _capturing(self, module: nn.Module) -> Callable[..., Any]:
        """Modules of one class share their graphs, so that equal layers are captured once."""
        key = type(module), module is self._model, self._is_generating
        if key not in self._captured:
            self._captured[key] = capture.capturing()
        return self._captured[key]


def annotations_of(model: nn.Module) -> Annotations | None:
    """Returns those of a parallelised model, of a part of one, or of one inside a wrapper."""
    for module in model.modules():
        if isinstance(runner := ParallelCall.runner_of(module), Runner):
            return runner.annotations
    return None


def _is_parallelised(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), ParallelForward)


def _unwrapped(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module and, while it holds nothing but one child, that child.

    A script may go on with the inner model alone, as after PEFT's `merge_and_unload`.
    """
    yield module
    if len(children := [*module.children()]) == 1 and not _torch.parameter_table(module):
        yield from _unwrapped(children[0])


def _log_pass(ranks: tuple[int, ...], model: int, direction: str) -> None:
    """Logs which model a pass belongs to, since equal architectures have equal programs."""
    Communicator.instance().check_desync(ranks, _pass_of(model, direction), is_new=False)


@functools.lru_cache(maxsize=64)
def _pass_of(model: int, direction: str) -> Fingerprint:
    return Fingerprint.named(f"the {direction} pass of parallelised model {model}")
