"""Runs one definition: finds or compiles the plan for each call."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from distfuse.ir.errors import ArgumentError
from distfuse.planner.host_ir import Program
from distfuse.runtime.backends.choice import Backend, backend_for
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.groups import Group
from distfuse.runtime.executor.executable import (
    Executable,
    communications_by_group,
    make_executable,
)
from distfuse.runtime.jit import rng
from distfuse.runtime.jit.aliasing import overlapping
from distfuse.runtime.jit.arguments import INT64_RANGE, CheckedCall, TensorArgument, check_call
from distfuse.runtime.jit.definition import Definition, NumberParameter, TensorParameter
from distfuse.runtime.jit.fast_path import matcher_for
from distfuse.runtime.jit.peers import Peers
from distfuse.runtime.jit.planning import Plan, Planned, Planner
from distfuse.runtime.jit.replica_planning import planner_for
from distfuse.runtime.jit.signature import CallMetadata
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor

_MAX_PLANS = 64
_MAX_REMEMBERED_CALLS = 1024
_STREAK = 8  # equal calls in a row, after which more of them are likely


@dataclass(frozen=True, slots=True)
class Compiled:
    plan: Plan
    run: Executable
    backend: Backend
    device: torch.device
    cpu_scalars: tuple[int, ...]  # the positions of tensors that are passed as numbers
    seconds: float  # that it took to plan and compile
    communicates: bool

    def suits_environment(self) -> bool:
        return self.backend is backend_for(self.device)


class Known(NamedTuple):
    """A call that has passed the checks."""

    compiled: Compiled
    sizes: tuple[int, ...]
    peers: Peers | None


class _Streak(NamedTuple):
    matches: Callable[..., bool]
    device: torch.device | None  # as the calls name it
    known: Known
    is_plain: bool  # its executable takes the arguments as they are


class Fusion:
    def __init__(
        self,
        definition: Definition,
        on_plan: Callable[[Planned], object] | None = None,
        planner: Planner | None = None,
    ) -> None:
        self._on_plan = on_plan
        self.definition, self.planner = definition, planner or planner_for(definition)
        self._by_value = [
            isinstance(p, NumberParameter) and p.shapes_graph for p in definition.parameters
        ]
        self.last_program: Program | None = None
        self._latest: tuple[object, int] = (None, 0)  # a call, and how often it has come in a row
        self._streak: _Streak | None = None
        self._calls: dict[Hashable, Known] = {}
        self._plans: list[Compiled] = []  # the most recently used first
        self._lock = threading.RLock()

    def execute(self, arguments: Sequence[Any], device: torch.device | None = None) -> list[Any]:
        """A call that looks like an earlier one in every way that matters is not checked again."""
        streak = self._streak
        if (
            streak
            and device == streak.device
            and len(arguments) == len(self._by_value)
            and streak.matches(*arguments)
        ):
            known = streak.known
            if streak.is_plain:
                return known.compiled.run(*arguments, *known.sizes)
            return self._run(known, [*arguments], arguments)
        if not self.definition.meshes:
            return self._run(*self._look_up(arguments, device), arguments)
        with Communicator.instance().sharded_call(self.definition.ranks):
            return self._run(*self._look_up(arguments, device), arguments)

    def _run(self, known: Known, values: list[Any], arguments: Sequence[Any]) -> list[Any]:
        if known.peers:
            return known.peers.run(functools.partial(self._launch, known, values, arguments))
        return self._launch(known, values, arguments, ())

    def _launch(
        self, known: Known, values: list[Any], arguments: Sequence[Any], groups: Sequence[Group]
    ) -> list[Any]:
        chosen, sizes, _ = known
        for position in chosen.cpu_scalars:
            values[position] = values[position].item()
        if self.definition.random_ops:
            values += rng.draw(chosen.device, self.definition.random_ops)
        if self.definition.convention.donates_inputs:
            assert isinstance(arguments, list)
            arguments.clear()
            return chosen.run(values, *sizes, *groups)
        return chosen.run(*values, *sizes, *groups)

    def _look_up(
        self, arguments: Sequence[Any], device: torch.device | None
    ) -> tuple[Known, list[Any]]:
        """Also the local tensors and numbers."""
        looks: list[Any] = [device, len(arguments)]
        if self.definition.meshes:
            looks.append(Communicator.instance())  # simulated ranks share this fusion
        values = []
        try:
            for x, by_value in zip(arguments, self._by_value):
                if type(x) is DistributedTensor:
                    looks += (x.sharding, x.shape)
                    x = x.local
                if isinstance(x, torch.Tensor):
                    looks += (type(x), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
                    looks += (x.is_neg(), x.is_conj())
                else:
                    looks += (type(x), repr(x) if by_value else type(x) is int and x in INT64_RANGE)
                values.append(x)
        except RuntimeError:  # a tensor without strides or storage
            check_call(self.definition, arguments, device)
            raise
        if self.definition.updated:
            looks.append(overlapping(values, self.definition.updated))
        key = tuple(looks)
        known = self._calls.get(key)
        if known is None or not (
            known.compiled.backend is Backend.CUDA or known.compiled.suits_environment()
        ):
            known = self.prepare(arguments, device, key)
        self._note_streak(known, arguments, device)
        self.last_program = known.compiled.plan.program
        return known, values

    def _note_streak(
        self, known: Known, arguments: Sequence[Any], device: torch.device | None
    ) -> None:
        count, d = self._latest[1] + 1 if self._latest[0] is known else 1, self.definition
        self._latest, self._streak = (known, count), None
        if count != _STREAK or known.compiled.backend is not Backend.CUDA or d.updated or d.meshes:
            return
        needs_more = d.random_ops or d.convention.donates_inputs or known.compiled.cpu_scalars
        if matches := matcher_for(arguments, self._by_value):
            self._streak = _Streak(matches, device, known, not (needs_more or known.peers))

    def program_for(self, arguments: Sequence[Any], device: torch.device | None = None) -> Program:
        return self.planned(arguments, device).program

    def planned(self, arguments: Sequence[Any], device: torch.device | None = None) -> Planned:
        """What `execute` would run."""
        call = check_call(self.definition, arguments, device)
        metadata = self.planner.select(call)
        with self._lock:
            found = self._find(call, metadata)
            plan, sizes = (found[0].plan, found[1]) if found else self.planner.plan(call, metadata)
        return plan.at(sizes, self.planner.rank(call.device))

    def prepare(
        self, arguments: Sequence[Any], device: torch.device | None, key: Hashable = None
    ) -> Known:
        """Checks the call, and plans and compiles it if need be. No other rank takes part."""
        call = check_call(self.definition, arguments, device)
        if call.device.type == "meta":
            position = next(
                k for k, x in enumerate(call.arguments) if isinstance(x, TensorArgument)
            )
            raise ArgumentError(
                f"Argument {position}: expected a CUDA or CPU tensor, but got one on meta, which "
                "has no data. Only explain takes those."
            )
        metadata = self.planner.select(call)
        with self._lock:
            chosen, sizes = self._find(call, metadata) or self._add_plan(call, metadata)
            if key is not None:  # or else only this rank may be inspecting it
                self.planner.record_run(metadata)
            # Even if this plan has no communication: a peer that was given other shapes may wait.
            has_peers = len(self.definition.ranks) > 1 and any(metadata.place)
            has_peers = has_peers or chosen.communicates
            peers = Peers(self.definition, call, chosen.plan.program) if has_peers else None
            if len(self._calls) >= _MAX_REMEMBERED_CALLS:
                del self._calls[next(iter(self._calls))]
            known = self._calls[key] = Known(chosen, sizes, peers)
        return known

    def _find(
        self, call: CheckedCall, metadata: CallMetadata
    ) -> tuple[Compiled, tuple[int, ...]] | None:
        backend = backend_for(call.device)
        for position, candidate in enumerate(self._plans):
            sizes = candidate.plan.sizes_for(metadata) if candidate.backend is backend else None
            if sizes is not None:
                self._plans.insert(0, self._plans.pop(position))
                return candidate, sizes
        return None

    def _add_plan(
        self, call: CheckedCall, metadata: CallMetadata
    ) -> tuple[Compiled, tuple[int, ...]]:
        start, backend = time.perf_counter(), backend_for(call.device)
        plan, sizes = self.planner.plan(call, metadata)
        run = make_executable(plan.program, plan.symbols, backend, call.device)
        self.planner.remember(metadata)
        cpu_scalars = tuple(
            k
            for k, (parameter, argument) in enumerate(
                zip(self.definition.parameters, call.arguments)
            )
            if isinstance(parameter, TensorParameter) and not isinstance(argument, TensorArgument)
        )
        seconds = time.perf_counter() - start
        communicates = bool(communications_by_group(plan.program))
        compiled = Compiled(plan, run, backend, call.device, cpu_scalars, seconds, communicates)
        self._plans.insert(0, compiled)
        if len(self._plans) > _MAX_PLANS:
            dropped = self._plans.pop()
            self._calls = {
                key: known for key, known in self._calls.items() if known.compiled is not dropped
            }
        if self._on_plan:
            self._on_plan(plan.at(sizes, self.planner.rank(call.device)))
        return compiled, sizes
