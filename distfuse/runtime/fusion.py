"""Runs one definition: finds or makes the plan for each call."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from distfuse.ir.errors import ArgumentError, DefinitionError
from distfuse.ir.expr import Int, Symbol, substitute
from distfuse.ir.guards import current
from distfuse.plan.host_ir import Program
from distfuse.plan.planner import plan
from distfuse.runtime import collector, generator
from distfuse.runtime.arguments import INT64_RANGE, Call, TensorArgument, check_call
from distfuse.runtime.backends.choice import Backend, backend_for, gpu_for
from distfuse.runtime.communicator import Communicator
from distfuse.runtime.definition import Definition, NumberParameter, TensorParameter
from distfuse.runtime.device_mesh import coordinates_in
from distfuse.runtime.distributed_tensor import DistributedTensor
from distfuse.runtime.executor import Executable, make_executable
from distfuse.runtime.overlap import overlapping
from distfuse.runtime.peers import Peers
from distfuse.runtime.repeat import matcher_for
from distfuse.runtime.signature import Matcher, Measures, Signature, Slot, measure

_MAX_PLANS = 64
_MAX_REMEMBERED_CALLS = 1024
_STREAK = 8  # equal calls in a row, after which more of them are likely


@dataclass(frozen=True, slots=True)
class _Plan:
    form: Hashable
    match: Matcher
    program: Program
    run: Executable
    backend: Backend
    device: torch.device
    cpu_scalars: tuple[int, ...]  # the positions of tensors that are passed as numbers
    seconds: float  # that it took to plan and compile
    symbols: Sequence[Symbol]  # of its sizes

    def suits_environment(self) -> bool:
        return self.backend is backend_for(self.device)


@dataclass(frozen=True, slots=True)
class Planned:
    """A rank's program for one call."""

    program: Program
    sizes: Mapping[Symbol, Int]
    rank: int

    def evaluate(self, x: Int) -> int:
        """A size's `current` value is that of the call which made the plan, not this one's."""
        return current(substitute(x, self.sizes))


class _Known(NamedTuple):
    """A call that has passed the checks."""

    plan: _Plan
    sizes: tuple[int, ...]
    peers: Peers | None


class _Streak(NamedTuple):
    matches: Callable[..., bool]
    run: Executable
    sizes: tuple[int, ...]


class Fusion:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._by_value = [
            isinstance(p, NumberParameter) and p.shapes_graph for p in definition.parameters
        ]
        self.last_program: Program | None = None
        self.last_compile_seconds = 0.0  # of the plan that last ran
        self._latest: tuple[object, int] = (None, 0)  # a call, and how often it has come in a row
        self._streak: _Streak | None = None
        self._calls: dict[Hashable, _Known] = {}
        self._plans: list[_Plan] = []  # the most recently used first
        self._first: dict[Slot, int] = {}
        self._vary: set[Slot] = set()
        self._lock = threading.RLock()

    def execute(self, arguments: Sequence[Any], device: torch.device | None = None) -> list[Any]:
        """A call that looks like an earlier one in every way that matters is not checked again."""
        streak = self._streak
        if (
            streak
            and device is None
            and len(arguments) == len(self._by_value)
            and streak.matches(*arguments)
        ):
            return streak.run(*arguments, *streak.sizes)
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
            known.plan.backend is Backend.CUDA or known.plan.suits_environment()
        ):
            known = self.prepare(arguments, device, key)
        chosen, sizes, peers = known
        groups = peers.join() if peers else ()
        self._note_streak(known, arguments, device)
        self.last_program, self.last_compile_seconds = chosen.program, chosen.seconds
        for position in chosen.cpu_scalars:
            values[position] = values[position].item()
        if self.definition.random_ops:
            values += generator.draw(chosen.device, self.definition.random_ops)
        return chosen.run(*values, *sizes, *groups)

    def _note_streak(
        self, known: _Known, arguments: Sequence[Any], device: torch.device | None
    ) -> None:
        count, d = self._latest[1] + 1 if self._latest[0] is known else 1, self.definition
        self._latest, self._streak = (known, count), None
        if count != _STREAK or device is not None or known.plan.backend is not Backend.CUDA:
            return
        needs_more = d.updated or d.random_ops or d.meshes or known.plan.cpu_scalars
        if not needs_more and not any(self._by_value) and (matches := matcher_for(arguments)):
            self._streak = _Streak(matches, known.plan.run, known.sizes)

    def program_for(self, arguments: Sequence[Any], device: torch.device | None = None) -> Program:
        return self.planned(arguments, device).program

    def planned(self, arguments: Sequence[Any], device: torch.device | None = None) -> Planned:
        """What `execute` would run. Global tensors on the meta device give the first rank's."""
        call = check_call(self.definition, arguments, device)
        rank, measures = self._rank(call), self.measure(call)
        with self._lock:
            if found := self._find(call, measures):
                return Planned(found[0].program, dict(zip(found[0].symbols, found[1])), rank)
            return Planned(self._plan(call, measures)[0], {}, rank)

    def planned_for(self, arguments: Sequence[Any], ranks: Iterable[int]) -> Iterator[Planned]:
        """What these ranks would run on contiguous shards. It needs none of them."""
        call = _on_meta(check_call(self.definition, arguments, None))
        plans: list[tuple[Hashable, Matcher, Program, Sequence[Symbol]]] = []

        def served(measures: Measures, rank: int) -> Iterator[Planned]:
            for form, match, program, symbols in reversed(plans):
                if (
                    form == measures.form
                    and (sizes := match(*measures.integers.values())) is not None
                ):
                    yield Planned(program, dict(zip(symbols, sizes)), rank)

        for rank in ranks:
            measures = self.measure(call, rank)
            if not any(served(measures, rank)):
                program, signature = self._plan(call, measures)
                plans.append((measures.form, signature.matcher(), program, signature.guards.sizes))
            yield next(served(measures, rank))

    def prepare(
        self, arguments: Sequence[Any], device: torch.device | None, key: Hashable = None
    ) -> _Known:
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
        measures = self.measure(call)
        with self._lock:
            chosen, sizes = self._find(call, measures) or self._add_plan(call, measures)
            # Even if this plan has no communication: a peer that was given other shapes may wait.
            has_peers = len(self.definition.ranks) > 1 and any(measures.place)
            peers = Peers(self.definition, call, chosen.program) if has_peers else None
            if len(self._calls) >= _MAX_REMEMBERED_CALLS:
                del self._calls[next(iter(self._calls))]
            known = self._calls[key] = _Known(chosen, sizes, peers)
        return known

    def measure(self, call: Call, rank: int | None = None) -> Measures:
        meshes = self.definition.meshes
        if call.device.type != "meta":
            return measure(self.definition, call, tuple(map(coordinates_in, meshes)))
        rank = self._rank(call) if rank is None else rank
        place = tuple(mesh.coordinates(rank) if rank in mesh.ranks else None for mesh in meshes)
        return measure(self.definition, call, place)

    def _rank(self, call: Call) -> int:
        if not (meshes := self.definition.meshes):
            return 0
        return meshes[0].ranks[0] if call.device.type == "meta" else Communicator.instance().rank()

    def _find(self, call: Call, measures: Measures) -> tuple[_Plan, tuple[int, ...]] | None:
        backend = backend_for(call.device)
        for position, candidate in enumerate(self._plans):
            if candidate.form == measures.form and candidate.backend is backend:
                sizes = candidate.match(*measures.integers.values())
                if sizes is not None:
                    self._plans.insert(0, self._plans.pop(position))
                    return candidate, sizes
        return None

    def _add_plan(self, call: Call, measures: Measures) -> tuple[_Plan, tuple[int, ...]]:
        start = time.perf_counter()
        program, signature = self._plan(call, measures)
        backend, match = backend_for(call.device), signature.matcher()
        run = make_executable(program, signature.guards.sizes, backend, call.device)
        self._first, self._vary = self._first or measures.integers, self._varying(measures)
        cpu_scalars = tuple(
            k
            for k, (parameter, argument) in enumerate(
                zip(self.definition.parameters, call.arguments)
            )
            if isinstance(parameter, TensorParameter) and not isinstance(argument, TensorArgument)
        )
        seconds = time.perf_counter() - start
        made = (program, run, backend, call.device, cpu_scalars, seconds, signature.guards.sizes)
        self._plans.insert(0, _Plan(measures.form, match, *made))
        if len(self._plans) > _MAX_PLANS:
            dropped = self._plans.pop()
            self._calls = {
                key: known for key, known in self._calls.items() if known.plan is not dropped
            }
        sizes = match(*measures.integers.values())
        assert sizes is not None, "a plan serves the call that it was made for"
        return self._plans[0], sizes

    @collector.paused()
    def _plan(self, call: Call, measures: Measures) -> tuple[Program, Signature]:
        sharded, vary = bool(self.definition.meshes), self._varying(measures)
        signature = Signature(self.definition, call, measures, vary, sharded=sharded)
        try:
            graph = self.definition.trace(signature.given)
        except DefinitionError as error:
            raise self._misfit(call, measures, error) from None
        gpu, overlaps = gpu_for(call.device), os.environ.get("DISTFUSE_OVERLAP") != "0"
        return plan(
            graph, gpu, signature.place, signature.fixed, overlap_unasked=overlaps
        ), signature

    def _varying(self, measures: Measures) -> set[Slot]:
        return self._vary | {
            s for s, value in self._first.items() if measures.integers.get(s) != value
        }

    def _misfit(self, call: Call, measures: Measures, error: DefinitionError) -> ArgumentError:
        """Traces again without symbols, for a message in numbers."""
        constant = Signature(self.definition, call, measures, (), sharded=False)
        try:
            self.definition.trace(constant.given)
        except DefinitionError as concrete:
            error = concrete
        given = (list(x.shape) if isinstance(x, TensorArgument) else x for x in call.arguments)
        listed = ", ".join(f"argument {k} is {x}" for k, x in enumerate(given))
        return ArgumentError(f"{error}. In this call {listed}.")


def _on_meta(call: Call) -> Call:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, TensorArgument):
            return x
        return TensorArgument(torch.empty(x.shape, dtype=x.local.dtype, device="meta"), x.shape)

    return Call(tuple(map(stand_in, call.arguments)), torch.device("meta"), call.overlapping)
