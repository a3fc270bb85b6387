"""Captures a model's joint graph for planning, without data, ranks or a GPU.

Dynamo and AOTAutograd trace the call as they do for `parallelize`. In place of each tensor, meta or
real, they see a CPU tensor without memory, which `planning_for` makes pass for a GPU's. The capture
is abandoned as soon as the graph exists, so nothing runs and the model stays as it was.

The graph has no shardings yet, so one capture serves many layouts (halves.py).
"""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx, nn

from distfuse import _dynamo, _torch
from distfuse._torch import pytree
from distfuse.hardware import GpuSpec
from distfuse.ir.errors import DistfuseError
from distfuse.ir.placement import Sharding
from distfuse.pytorch import backend
from distfuse.pytorch.parallel import capture as parallel
from distfuse.pytorch.parallel import recomputation
from distfuse.pytorch.parallel.activations import ReshardingHook, keep_aliases
from distfuse.pytorch.parallel.arguments import positional_names
from distfuse.pytorch.parallel.entries import ParallelForward
from distfuse.pytorch.planning import autocast as gpu_autocast
from distfuse.pytorch.stand_ins.metadata import without_data
from distfuse.runtime.backends.choice import planning_for

_CPU = torch.device("cpu")


class Input(NamedTuple):
    """An input of the graph, with the user's tensor. A tied parameter has its first name."""

    name: str
    tensor: Tensor
    arguments: tuple[str, ...] = ()  # its names among `forward`'s arguments, if it is one


@dataclass(frozen=True)
class Captured:
    """A joint graph, or without gradients an inference graph, whose `metadata` is then None."""

    module: fx.GraphModule
    inputs: Sequence[Input]
    state: Sequence[Input]  # all parameters and buffers, also those that the call does not read
    examples: Any  # AOTAutograd's arguments for the partitioner
    metadata: dict[str, Any] | None
    gpu: GpuSpec
    tracing: Any  # Dynamo's context, which holds the fake mode

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Returns the context in which passes may go on with the graph."""
        with planning_for(self.gpu), _torch.tracing(self.tracing), _torch.DisableAutocast():
            yield


class _Done(BaseException):
    """Carries the graph out through Dynamo, which would catch and log an `Exception`."""


def capture(
    model: nn.Module,
    example: Any,
    gpu: GpuSpec,
    *,
    activations: Mapping[str, Sharding] | None = None,
    recompute: Collection[str] = (),
    param_dtype: torch.dtype | None = None,
    autocast: torch.dtype | None = None,
    function: Any = None,
    use: Callable[..., Any] | None = None,
) -> Captured:
    """Traces `model(**example)`, or `model(*example)` for a tuple, or else `model(example)`.

    `activations` annotates the outputs of submodules, by their full names. The other options are
    those of `df.plan`. A pipeline calls the model through a `function`, and gives the graph to
    `use` in place of `traced`.
    """
    check_model(model)
    args, kwargs = _arguments(model, example)
    plain = _Traced(model, args, kwargs, param_dtype)

    def plan(module: fx.GraphModule, examples: Sequence[Any]) -> NoReturn:
        keep_aliases(module)
        recomputation.tag(module)
        inputs = [*map(plain.input_for, examples)]
        raise _Done((use or traced)(module, examples, inputs, plain.state, gpu))

    with contextlib.ExitStack() as stack:
        for name, sharding in (activations or {}).items():
            hook = ReshardingHook(name, sharding)
            stack.enter_context(model.get_submodule(name).register_forward_hook(hook))
        for name in recomputation.matched(model, recompute):
            for handle in recomputation.install(model.get_submodule(name)):
                stack.enter_context(handle)
        if torch.get_default_device() != _CPU:
            stack.enter_context(_CPU)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
        stack.enter_context(planning_for(gpu))
        stack.enter_context(gpu_autocast.emulated(autocast))
        stack.enter_context(_dynamo.tensors_traced_as(plain.of))
        try:
            parallel.capture_whole(plan, model, function, args, kwargs)
        except _Done as done:
            return done.args[0]  # type: ignore[no-any-return]
        except _torch.DynamoError as error:
            if isinstance(inner := getattr(error, "inner_exception", None), DistfuseError):
                raise inner from None
            raise DistfuseError(parallel.why_not(error, "plan", "Without data")) from error
    raise DistfuseError("plan: the call of the model has no operator on tensors.")


def traced(
    module: fx.GraphModule,
    examples: Sequence[Any],
    inputs: Sequence[Input],
    state: Sequence[Input],
    gpu: GpuSpec,
) -> Captured:
    """Takes Dynamo's graph through AOTAutograd."""

    def finish(graph: fx.GraphModule, given: Any, **metadata: Any) -> NoReturn:
        backend.expand(graph)
        tracing = _torch.tracing_context()
        raise _Done(Captured(graph, inputs, state, given, metadata or None, gpu, tracing))

    try:
        backend.trace(module, examples, finish, finish, finish)
    except _Done as done:
        return done.args[0]  # type: ignore[no-any-return]
    raise AssertionError("AOTAutograd has called one of the three")


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model.forward, ParallelForward):
        raise TypeError("plan takes an nn.Module that has not been parallelised yet.")
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(x):  # Dynamo would initialise the user's module.
            raise ValueError(f"plan: {name} has no shape yet. Call the lazy module once first.")


def _arguments(model: nn.Module, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        args, kwargs = (), {**example}
    else:
        args, kwargs = example if isinstance(example, tuple) else (example,), {}
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"plan: the example does not fit the model's forward: {error}.") from None
    return args, kwargs


class _Traced:
    """The tensors that Dynamo traces, in the types in which the model sees them."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        param_dtype: torch.dtype | None,
    ) -> None:
        self._dtype = param_dtype
        state = (*model.named_parameters(), *model.named_buffers())
        self.state = [Input(name, x) for name, x in state]
        self._known = {id(x.tensor): x for x in self.state}
        names = [*positional_names(model.forward), *(f"argument {k}" for k in range(len(args)))]
        for name, given in (*zip(names, args), *kwargs.items()):
            for path, x in pytree.tree_leaves_with_path(given):
                full = name + pytree.keystr(path)
                known = self._known.get(id(x)) or Input(full, x)
                self._known[id(x)] = known._replace(arguments=(*known.arguments, full))
        self._made: dict[int, Tensor] = {}
        self._inputs: dict[int, Input] = {}  # by the id of what Dynamo traces

    def of(self, x: Tensor) -> Tensor:
        if id(x) not in self._made:
            known = self._known.get(id(x)) or Input("a tensor of the model's", x)
            is_cast = isinstance(x, nn.Parameter) or (known.arguments and x.ndim > 0)
            dtype = self._dtype if is_cast and x.is_floating_point() else None
            made = self._made[id(x)] = without_data(x, dtype, _CPU) if x.ndim else _scalar(x, dtype)
            made.__dict__ = {**vars(x)}  # Dynamo writes to it.
            self._inputs[id(made)] = known
        return self._made[id(x)]

    def input_for(self, made: Any) -> Input:
        return self._inputs.get(id(made)) or Input("a number", made)


def _scalar(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Dynamo reads the value of a CPU tensor without axes, so that one needs memory."""
    made = torch.ones((), dtype=dtype or x.dtype, device=_CPU, requires_grad=x.requires_grad)
    return nn.Parameter(made, x.requires_grad) if isinstance(x, nn.Parameter) else made
