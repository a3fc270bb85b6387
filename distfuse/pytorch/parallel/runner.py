"""Takes over the `forward` of a parallelised model, and of any submodule that is called alone.

convert.py installs one `Runner` for each model. On each call it builds a key from the arguments'
specs, the autograd and autocast modes and the modules' attributes, finds or makes the trace for
that key (capture.py), and runs it. It also provides `model.explain` and `model.no_sync`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from distfuse._torch import pytree
from distfuse.ir.errors import DistfuseError
from distfuse.lru import LruCache
from distfuse.pytorch.autograd.accumulation import GradientSync
from distfuse.pytorch.autograd.differentiable import MAX_TRACES, Arguments
from distfuse.pytorch.autograd.lazy_gather import LazilyGathered
from distfuse.pytorch.parallel import attributes, replicas, treedef
from distfuse.pytorch.parallel.capture import Annotations, ModelTrace, ModuleCall
from distfuse.pytorch.parallel.replica_check import ReplicaCheck
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.fingerprint import Fingerprint
from distfuse.runtime.tensor.distributed_tensor import is_dtensor

_MANY_TRACES = 32
_MODEL_COUNTS = weakref.WeakKeyDictionary[Communicator, Counter[tuple[int, ...]]]()  # by ranks


class Runner:
    def __init__(
        self, model: nn.Module, annotations: Annotations, reduce_dtype: torch.dtype | None
    ) -> None:
        self._model, self._annotations = model, annotations
        self._sync = GradientSync(reduce_dtype)
        self._traces = LruCache[Hashable, ModelTrace](MAX_TRACES)
        self._latest: ModelTrace | None = None
        self._ranks = annotations.mesh.sorted_ranks
        self._number: int | None = None  # among the models on these ranks
        self._check = ReplicaCheck(annotations.mesh)
        self._count = 0  # of the captures so far
        self.is_tracing = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies the runner without its traces.

        The empty object comes first and its state later, because the model refers back to it.
        """
        return object.__new__, (Runner,), (self._model, self._annotations, self._sync.dtype)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Runner.__init__(self, *state)

    def _numbered(self) -> int:
        """The model's number on its ranks, given by `parallelize` or by a copy's first call."""
        if self._number is None:
            counts = _MODEL_COUNTS.setdefault(Communicator.instance(), Counter())
            self._number = counts[self._ranks] = counts[self._ranks] + 1
        return self._number

    def install(self) -> None:
        self._numbered()
        for module in self._model.modules():
            if module is self._model or next(module.parameters(), None) is not None:
                vars(module)["forward"] = ParallelForward(self, module.forward)
            if inspect.ismethod(generate := getattr(module, "generate", None)):
                vars(module)["generate"] = ParallelGenerate(self, generate)
        vars(self._model).update(explain=self.explain, no_sync=self.no_sync)

    def explain(self) -> str:
        """Returns the plan of the latest call, and of its backward pass once that has run."""
        if self._latest is None:
            raise DistfuseError("explain: call the model first, since a plan depends on shapes.")
        return self._latest.explain()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Defers the sum of gradients over the ranks to the next backward pass outside it."""
        before, self._sync.deferring = self._sync.deferring, True
        try:
            yield
        finally:
            self._sync.deferring = before

    def sampling(self) -> contextlib.AbstractContextManager[None]:
        if self.is_tracing:
            return contextlib.nullcontext()
        device = Communicator.instance().device
        return replicas.drawing_as_first_rank(self._annotations.mesh, device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, forward: ParallelForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with Communicator.instance().sharded_call(self._ranks):
            return self._run(forward, args, kwargs)

    def _run(self, forward: ParallelForward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self._model
        parameters = dict(model.named_parameters())
        state = parameters | dict(model.named_buffers())
        self._sync.parameters = [*parameters.values()]
        structure, tensors = treedef.flatten((args, kwargs))
        tensors = [x.value if isinstance(x, LazilyGathered) else x for x in tensors]
        arguments = Arguments([*state.values(), *tensors], Communicator.instance().device)
        call = ModuleCall(forward.__wrapped__, forward is model.forward, structure, arguments.specs)
        key = call, _modes(), attributes.settings(model.modules())
        capture = self._traces.get(key)
        if capture is None or not capture.is_current():
            capture = self._traces.put(key, self._capture(call, [*state]))
        self._latest = capture
        _log_pass(self._ranks, self._numbered(), "forward")
        with self._check.around_call(_by_name(forward, args, kwargs, tensors), lambda: state):
            return capture(arguments, [*args, *kwargs.values()])

    def _capture(self, call: ModuleCall, names: list[str]) -> ModelTrace:
        self._count += 1
        if self._count == _MANY_TRACES:
            warnings.warn(
                f"A parallelised model has been traced {self._count} times. Each new shape, Python "
                "number or string costs a trace: pad to a few shapes, and pass numbers as tensors.",
                stacklevel=1,
            )
        self.is_tracing = True
        try:
            # Autograd's nodes hold this, so it must not refer to the model, which may hold a loss.
            on_backward = functools.partial(_log_pass, self._ranks, self._numbered(), "backward")
            return ModelTrace(self._model, self._annotations, names, call, self._sync, on_backward)
        finally:
            self.is_tracing = False


class ParallelForward:
    """Replaces a module's `forward`. `inspect` still finds the original signature."""

    def __init__(self, runner: Runner, forward: Callable[..., Any]) -> None:
        self._runner, self.__wrapped__ = runner, forward
        declared = inspect.signature(forward).parameters.values()
        self.positional = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._runner.is_tracing:
            return self.__wrapped__(*args, **kwargs)
        return self._runner.run(self, args, kwargs)


class ParallelGenerate:
    """Replaces `generate`, so that all ranks sample the same token between calls of `forward`."""

    def __init__(self, runner: Runner, generate: Callable[..., Any]) -> None:
        self._runner, self.__wrapped__ = runner, generate

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._runner.sampling():
            return self.__wrapped__(*args, **kwargs)


def _by_name(
    forward: ParallelForward, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]
) -> dict[str, Tensor]:
    """Names the plain ones among a call's tensors as the user would, such as `batch['x']`."""
    given = dict(zip(forward.positional, args)) | kwargs
    names = {
        id(x): name + pytree.keystr(path)
        for name, value in reversed(given.items())
        for path, x in pytree.tree_leaves_with_path(value)
    }
    return {
        names.get(id(x), f"tensor {k} of the arguments"): x
        for k, x in enumerate(tensors)
        if isinstance(x, Tensor) and not is_dtensor(x)
    }


def _log_pass(ranks: tuple[int, ...], model: int, direction: str) -> None:
    """Logs which model a pass belongs to, since equal architectures have equal programs."""
    call = Fingerprint.named(f"the {direction} pass of parallelised model {model}")
    Communicator.instance().check_desync(ranks, call, is_new=False)


def _modes() -> Hashable:
    casts = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    return torch.is_grad_enabled(), *casts
