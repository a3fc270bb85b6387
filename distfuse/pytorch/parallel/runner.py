"""Takes over the calls of a parallelised model, and of any submodule that is called alone.

convert.py installs one `Runner` for each model. For each call it opens a `ModelCall`, swaps the
parameters for stand-ins (swap.py), prepares the arguments (arguments.py), and calls the module
under Dynamo (capture.py). It also provides `model.explain` and `model.no_sync`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse.ir.errors import DistfuseError
from distfuse.ir.placement import Sharding
from distfuse.pytorch.autograd.accumulation import GradientSync
from distfuse.pytorch.parallel import capture, decoding, fsdp
from distfuse.pytorch.parallel.arguments import Arguments, positional_names
from distfuse.pytorch.parallel.generators import drawing_as_first_rank
from distfuse.pytorch.parallel.replica_check import ReplicaCheck
from distfuse.pytorch.parallel.swap import ParameterSwap
from distfuse.pytorch.stand_ins import call as calls
from distfuse.pytorch.stand_ins.call import Log, ModelCall
from distfuse.pytorch.stand_ins.tensor import StandIn, parameter_type
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import from_dtensor

_MODEL_COUNTS = weakref.WeakKeyDictionary[Communicator, Counter[tuple[int, ...]]]()  # by ranks


@dataclass(frozen=True)
class Annotations:
    """The shardings that the parameters themselves do not show."""

    mesh: DeviceMesh
    inputs: Mapping[str, Sharding]
    fully_shard: str | None
    used_as_stored: Set[str]  # the parameters that FSDP does not gather


class Runner:
    def __init__(
        self, model: nn.Module, annotations: Annotations, reduce_dtype: torch.dtype | None
    ) -> None:
        self._model, self._annotations = model, annotations
        self._sync = GradientSync(reduce_dtype)
        self._swap = ParameterSwap(model, ParallelForward, self._in_use, self._override_call)
        self._capturing: dict[tuple[type, bool, bool], Callable[..., Any]] = {}
        self._names = weakref.WeakKeyDictionary[nn.Module, list[str]]()  # of `forward`'s arguments
        self._check = ReplicaCheck(annotations.mesh)
        self._is_generating = False
        self._log: Log | None = None
        self._number: int | None = None  # among the models on these ranks

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies the runner without its graphs.

        The empty object comes first and its state later, because the model refers back to it.
        """
        return object.__new__, (Runner,), (self._model, self._annotations, self._sync.dtype)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Runner.__init__(self, *state)

    def _numbered(self) -> int:
        """The model's number on its ranks, given by `parallelize` or by a copy's first call."""
        if self._number is None:
            ranks = self._annotations.mesh.sorted_ranks
            counts = _MODEL_COUNTS.setdefault(Communicator.instance(), Counter())
            self._number = counts[ranks] = counts[ranks] + 1
        return self._number

    def install(self) -> None:
        self._numbered()
        for module in self._model.modules():
            if self._is_entry(module):
                vars(module)["forward"] = ParallelForward(self, module)
                self._override_call(module)
            if inspect.ismethod(generate := getattr(module, "generate", None)):
                vars(module)["generate"] = ParallelGenerate(self, generate)
        vars(self._model).update(explain=self.explain, no_sync=self.no_sync)

    def _is_entry(self, module: nn.Module) -> bool:
        return module is self._model or next(module.parameters(), None) is not None

    def _override_call(self, module: nn.Module) -> None:
        """Brings the module's hooks inside the call, and has it captured after a graph break."""
        if self._is_entry(module) and vars(module).get(_torch.CALL_OVERRIDE) is None:
            vars(module)[_torch.CALL_OVERRIDE] = functools.partial(_call_with_hooks, self, module)

    def _in_use(self, name: str, parameter: DTensor) -> Sharding | None:
        stored, axis = from_dtensor(parameter).sharding, self._annotations.fully_shard
        in_use = stored
        if axis and name not in self._annotations.used_as_stored:
            in_use = fsdp.sharding_in_use(stored, axis)
        gathered = None if in_use == stored else in_use
        capture.allow(parameter_type(stored, gathered))
        return gathered

    def explain(self) -> str:
        """Returns the plans of the latest call, and of its backward pass once that has run."""
        if self._log is None:
            raise DistfuseError("explain: call the model first, since a plan depends on shapes.")
        return str(self._log)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Defers the sum of gradients over the ranks to the next backward pass outside it."""
        before, self._sync.deferring = self._sync.deferring, True
        try:
            yield
        finally:
            self._sync.deferring = before

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        mesh, before, self._is_generating = self._annotations.mesh, self._is_generating, True
        try:
            with drawing_as_first_rank(mesh, "generate, which every rank must call"):
                yield
        finally:
            self._is_generating = before

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module with its hooks, or else only its `forward`."""
        call = calls.current()
        if call and module in call.modules and module is not self._model:
            return call.capturing(module)(module, forward, args, kwargs)
        with contextlib.ExitStack() as stack:
            is_outermost = not (call and module in call.modules)
            if not call or is_outermost:
                call = self._open(module, stack)
            if module not in self._names:
                self._names[module] = positional_names(module.forward)
            names, inputs = self._names[module], self._annotations.inputs
            given = Arguments(call, stack, inputs if module is self._model else {})
            args, kwargs = given.prepared(args, kwargs, names)
            if is_outermost and not _torch.is_in_backward():  # A checkpoint calls a module again.
                self._log = call.log
                checking = self._check.around_call(given.plain, self._swap.tensors)
                call.check_plain = stack.enter_context(checking)
            if self._is_generating:
                stack.enter_context(decoding.symbolic_from_the_start(given.plain.values()))
            return call.capturing(module)(module, forward, args, kwargs)

    def _open(self, module: nn.Module, stack: contextlib.ExitStack) -> ModelCall:
        mesh = self._annotations.mesh
        stack.enter_context(Communicator.instance().sharded_call(mesh.sorted_ranks))
        # Autograd's nodes hold this, so it must not refer to the model, which may hold a loss.
        log_pass = functools.partial(_log_pass, mesh.sorted_ranks, self._numbered())
        log_pass("forward")
        capture.allow(StandIn)
        self._swap.enter(module)
        stack.callback(self._swap.exit)
        what = "a call of a parallelised model that has a graph break"
        call = ModelCall(
            mesh,
            self._sync,
            functools.partial(log_pass, "backward"),
            self._swap.modules,
            self._capturing_for,
            on_python=lambda: stack.enter_context(
                drawing_as_first_rank(mesh, what, self._swap.generators)
            ),
        )
        stack.enter_context(calls.running(call))
        stack.enter_context(capture.settings())
        return call

    def _capturing_for(self, module: nn.Module) -> Callable[..., Any]:
        """Modules of one class share their graphs, so that equal layers are captured once."""
        if (
            key := (type(module), module is self._model, self._is_generating)
        ) not in self._capturing:
            self._capturing[key] = capture.capturing()
        return self._capturing[key]


class ParallelForward:
    """Replaces a module's `forward`. `inspect` still finds the original signature."""

    def __init__(self, runner: Runner, module: nn.Module) -> None:
        self._runner, self._module, self.__wrapped__ = runner, module, module.forward
        self.is_attribute = "forward" in vars(module)  # or else a method of its class

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner.run(self._module, self.__wrapped__, *args, **kwargs)


class ParallelGenerate:
    """Replaces `generate`, so that all ranks sample the same token between calls of `forward`."""

    def __init__(self, runner: Runner, generate: Callable[..., Any]) -> None:
        self._runner, self.__wrapped__ = runner, generate

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._runner.generating():
            return self.__wrapped__(*args, **kwargs)


def _call_with_hooks(runner: Runner, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _torch.call_with_hooks(module, *args, **kwargs)
    return runner.run(module, None, *args, **kwargs)


# These only pass a call on, so they are not worth a capture of their own.
_torch.skip_code(_call_with_hooks.__code__)
_torch.skip_code(ParallelForward.__call__.__code__)


def _log_pass(ranks: tuple[int, ...], model: int, direction: str) -> None:
    """Logs which model a pass belongs to, since equal architectures have equal programs."""
    Communicator.instance().check_desync(ranks, _pass_of(model, direction), is_new=False)


@functools.lru_cache(maxsize=64)
def _pass_of(model: int, direction: str) -> Fingerprint:
    return Fingerprint.named(f"the {direction} pass of parallelised model {model}")
