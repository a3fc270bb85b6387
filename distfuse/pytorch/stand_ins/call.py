"""The state of the running call of a parallelised model.

Dynamo's graphs are shared by all models with the same code, so what is particular to one model or
one call cannot be compiled into them. parallel/runner.py opens a `ModelCall`, and graphs and eager
operators find it through `current`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from distfuse.ir.placement import Sharding
from distfuse.planner.inspect.summary import Summary
from distfuse.pytorch.fx.fx_meta import is_native
from distfuse.pytorch.lower.program import FxProgram
from distfuse.runtime.tensor.device_mesh import DeviceMesh
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, distribute

_MAX_STEPS = 10_000  # A retained graph may run its backward pass any number of times.


@dataclass(eq=False)
class Log:
    """What a call ran, for `explain`: each step's heading, and its program if it has one."""

    steps: list[tuple[str, FxProgram | None]] = field(default_factory=list)

    def add(self, heading: str, program: FxProgram | None = None) -> None:
        if len(self.steps) < _MAX_STEPS:
            self.steps.append((heading, program))

    def explain(self, parameter_bytes: int) -> str:
        """Returns the totals of all steps, and then each distinct step."""
        programs = [program for _, program in self.steps if program]
        summaries = map(functools.cache(FxProgram.summary), programs)
        total = functools.reduce(Summary.then, summaries, Summary())
        lines = total.lines(f"the parameters' {parameter_bytes:,}")
        steps = dict.fromkeys(self.steps)
        parts = (f"{heading}\n{x.explain()}" if x else heading for heading, x in steps)
        return "\n\n".join(["\n".join(["in all, on this rank:", *lines]), *dict.fromkeys(parts)])


class Model(Protocol):
    name: str  # which no other model in this process has
    cuda_graphs: bool

    def stand_ins(self, called: nn.Module, values: Sequence[Any]) -> list[Any]:
        """Returns the values with a stand-in for each DTensor, named as the model names it."""

    def resuming(self, call: ModelCall) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which Python code runs as it did in that call."""


@dataclass(eq=False)
class ModelCall:
    """Autograd's nodes outlive the call, so they keep only `sync`, `on_backward` and `log`."""

    model: Model
    called: nn.Module  # the model, or a submodule of it
    mesh: DeviceMesh
    sync: Any  # the model's `GradientSync`, if there is a model
    on_backward: Callable[[], None]
    on_python: Callable[[], object]  # runs once, before any Python code outside a graph
    log: Log = field(default_factory=Log)
    is_of_whole_model: bool = False
    has_breaks: bool = False  # whether the call is more than one graph
    # By id: an argument, its name, and the sharding that the user gave it, if any.
    arguments: dict[int, tuple[Tensor, str, Sharding | None]] = field(default_factory=dict)
    batch: dict[int, Any] = field(default_factory=dict)  # by size: the mesh axes that shard it
    # Takes the plain tensors that a program reads, by name. They must be equal on all ranks.
    check_plain: Callable[[Mapping[str, Tensor]], None] = lambda tensors: None
    # A pipeline compiles Dynamo's graph itself, given its inputs and their names. It returns a
    # function, and the positions of the inputs that it writes to.
    compile: Callable[..., Any] | None = None
    # Which sizes were symbolic in each graph that has run, and in a checkpoint's recomputation, in
    # those that ran in the forward pass.
    served: list[Mapping[Any, Any]] = field(default_factory=list)
    repeated: Sequence[Mapping[Any, Any]] = ()

    def expect_python(self) -> None:
        if not self.has_breaks:
            self.has_breaks = True
            self.on_python()

    def ranks_per_sample(self) -> int:
        """Returns the size of the mesh without its data-parallel axes, which shard the batch."""
        by_batch = {a for x in self.batch.values() for a in self.mesh.sharding(x).axes_on(0)}
        return math.prod(n for a, n in enumerate(self.mesh.shape) if a not in by_batch)

    def note_batch(self, shape: tuple[int, ...], sharding: Sharding) -> None:
        if shape and sharding.axes_on(0) and sharding.mesh == self.mesh:
            self.batch[shape[0]] = sharding.entries[0]

    def sharded(self, x: Tensor, device: torch.device) -> Tensor | DistributedTensor:
        """Returns the shard of a plain tensor that a program on `device` should start from.

        Python code between graphs makes plain tensors, which have lost the arguments' shardings.
        One that is as long as the batch is sharded like it again. That sends nothing, and the
        result is right with any sharding.
        """
        if not is_native(x, device):  # Only fallback ops read it, and they take it whole.
            return x
        sharding = self.arguments[id(x)][2] if id(x) in self.arguments else None
        if sharding is None and self.has_breaks and x.ndim > 1 and x.shape[0] in self.batch:
            sharding = self.mesh.sharding(self.batch[x.shape[0]], *[None] * (x.ndim - 1))
        return distribute(x, sharding, copy=False) if sharding else x


class _Running(threading.local):
    call: ModelCall | None = None


_RUNNING = _Running()


def current() -> ModelCall | None:
    return _RUNNING.call


@contextlib.contextmanager
def running(call: ModelCall) -> Iterator[None]:
    outer, _RUNNING.call = _RUNNING.call, call
    try:
        yield
    finally:
        _RUNNING.call = outer
