"""`Fusion` runs one definition: it takes a call's arguments and returns the outputs.

Both frontends call `Fusion.execute`, which plans and compiles on demand.

A *cold* call, the first of its kind, goes through `prepare`:

1. `arguments.check_call` checks the arguments against the definition.
2. `Specialiser.select` reduces them to the metadata that plans depend on.
3. The fusion looks for an `Executable` whose plan's guards accept that metadata. If it has none,
   `Specialiser.plan` traces and plans the definition, and the executor compiles that `Plan`.
4. The executable, the call's sizes and the call's `Peers` make a `BoundCall`, which is cached under
   the arguments' `call_key`.
5. The executable's host function runs. In a sharded call, `Peers.run` first compares fingerprints
   with the other ranks and connects the groups.

A *warm* call computes its `call_key`, finds the `BoundCall`, and goes straight to step 5. Once
several calls in a row on a GPU have found the same one, `fast_path` generates a guard that
recognises the next such call without building a key.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch

from distfuse.ir.errors import ArgumentError
from distfuse.ir.ops.leaves import Input
from distfuse.ir.shapes import Layout
from distfuse.lru import LruCache
from distfuse.planner.host_ir import Program
from distfuse.runtime.backends.choice import Backend, backend_for
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.groups import Group
from distfuse.runtime.executor.host_function import (
    HostFunction,
    compile_host_function,
)
from distfuse.runtime.jit import peer_memory, repeated_work, rng
from distfuse.runtime.jit.arguments import CheckedCall, TensorArgument, check_call
from distfuse.runtime.jit.cuda_graphs import CudaGraphs, Entry
from distfuse.runtime.jit.definition import Definition, TensorParameter
from distfuse.runtime.jit.fast_path import Guard, guard_for
from distfuse.runtime.jit.peers import Peers, Traffic
from distfuse.runtime.jit.plan import BoundCall, Executable
from distfuse.runtime.jit.planning import Specialiser
from distfuse.runtime.jit.replica_planning import specialiser_for
from distfuse.runtime.jit.signature import CallMetadata
from distfuse.runtime.jit.tensor_spec import CallKey, call_key
from distfuse.runtime.jit.weights import Weights
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor

_MAX_EXECUTABLES = 64
_MAX_BOUND_CALLS = 1024
_REPEATS_BEFORE_FAST_PATH = 8  # After so many equal calls in a row, more of them are likely.
_CUDA = Backend.CUDA  # Reading an enum's member takes long enough to show in a warm call.

_Key: TypeAlias = tuple[torch.device | None, Communicator | None, CallKey]
# A guard, the `device` that the repeated call passes, and the call. Last comes the host function,
# if it takes the arguments as they are.
_FastPath: TypeAlias = tuple[Guard, torch.device | None, BoundCall, HostFunction | None]


class _Others(NamedTuple):
    """The arguments that are no weights, with what `call_key` needs to know of them."""

    positions: list[int]
    by_value: list[bool]
    updated: set[int]


class Fusion:
    """A definition with its caches of executables and bound calls. Threads may share it.

    `on_plan` is called whenever a new plan has been compiled.
    """

    def __init__(
        self,
        definition: Definition,
        on_plan: Callable[[BoundCall], object] | None = None,
        specialiser: Specialiser | None = None,
    ) -> None:
        self.definition, self.specialiser = definition, specialiser or specialiser_for(definition)
        self.last_call: BoundCall | None = None
        self._on_plan, self._by_value = on_plan, definition.by_value
        self._updated = definition.updated
        self._calls = LruCache[Hashable, BoundCall](_MAX_BOUND_CALLS)
        # The callback is no method, because a reference cycle would keep a dropped fusion alive.
        forget = functools.partial(_forget_calls, self._calls)
        self._executables = LruCache[Executable, None](_MAX_EXECUTABLES, forget)
        self._latest: tuple[BoundCall | None, int] = (None, 0)  # and how often it came in a row
        self._fast_path: _FastPath | None = None
        self._checked: tuple[_Key, list[TensorArgument | None]] | None = None  # the last cold call
        self._others: tuple[Weights, _Others] | None = None
        self._graphs = CudaGraphs(definition) if definition.convention.cuda_graphs else None
        self._has_twin = not (definition.convention.in_callers_graph or specialiser)
        self._needs_host = self._has_twin and bool(definition.random_ops)
        self._lock = threading.RLock()

    @property
    def last_program(self) -> Program | None:
        return self.last_call.program if self.last_call else None

    def execute(self, arguments: Sequence[Any], device: torch.device | None = None) -> list[Any]:
        """Runs the definition. If its calling convention donates inputs, it empties `arguments`."""
        if self._needs_host and _is_capturing():
            return self._capturable.execute(arguments, device)
        if self._graphs and (known := self._graphs.recognise(arguments, None)):
            return self._run(known[0], arguments, known[1])
        if fast_path := self._fast_path:
            guard, requested, bound, run = fast_path
            if device == requested and len(arguments) == len(self._by_value) and guard(*arguments):
                return run(*arguments, *bound.sizes) if run else self._run(bound, arguments)
        if not self.definition.meshes:
            return self._run(self._look_up(arguments, device, None), arguments)
        communicator = Communicator.instance()
        with communicator.sharded_call(self.definition.ranks):
            return self._run(self._look_up(arguments, device, communicator), arguments)

    def repeat(self, bound: BoundCall, arguments: Sequence[Any]) -> list[Any]:
        """Runs an earlier `last_call`. The caller knows that the arguments have its key."""
        return self._run(bound, arguments)

    def execute_with(
        self, weights: Weights, arguments: list[Any], device: torch.device
    ) -> list[Any]:
        """Does what `execute` does, for a model that passes its `weights` as local tensors."""
        if self._needs_host and _is_capturing():
            return self._capturable.execute_with(weights, arguments, device)
        if self._graphs and (known := self._graphs.recognise(arguments, weights)):
            return self._run(known[0], arguments, known[1])
        communicator, others = Communicator.instance(), self._others_than(weights)
        with communicator.sharded_call(self.definition.ranks):
            specs = call_key([*map(arguments.__getitem__, others.positions)], *others[1:])
            key = device, communicator, weights.key(arguments), specs
            bound = self._calls.get(key)
            if bound is None or not _is_current(bound):
                bound = self._look_up(weights.wrapped(arguments), device, communicator)
                distributed = tuple(k for k in bound.distributed if k not in weights.layouts)
                bound = self._calls.put(key, replace(bound, distributed=distributed))
            self.last_call = bound
            if self._graphs:
                self._graphs.expect(bound, arguments, weights)
            return self._run(bound, arguments)

    @functools.cached_property
    def _capturable(self) -> Fusion:
        """Takes the calls in a caller's CUDA graph, where the host can neither draw nor wait."""
        convention = replace(self.definition.convention, in_callers_graph=True)
        return Fusion(replace(self.definition, convention=convention), self._on_plan)

    def _others_than(self, weights: Weights) -> _Others:
        if self._others is None or self._others[0] is not weights:
            positions = [k for k in range(len(self._by_value)) if k not in weights.layouts]
            updated = {j for j, k in enumerate(positions) if k in self._updated}
            self._others = (
                weights,
                _Others(positions, [self._by_value[k] for k in positions], updated),
            )
        return self._others[1]

    def _look_up(
        self,
        arguments: Sequence[Any],
        device: torch.device | None,
        communicator: Communicator | None,
    ) -> BoundCall:
        # The communicator is in the key because simulated ranks share one fusion.
        specs = call_key(arguments, self._by_value, self._updated)
        bound = self._calls.get((device, communicator, specs))
        if bound is None or not _is_current(bound):
            bound = self.prepare(arguments, device, (device, communicator, specs))
        latest, repeats = self._latest
        repeats = repeats + 1 if latest is bound else 1
        self._latest, self._fast_path = (bound, repeats), None
        if repeats == _REPEATS_BEFORE_FAST_PATH:
            self._fast_path = self._fast_path_for(bound, arguments, device)
        self.last_call = bound
        if self._graphs:
            self._graphs.expect(bound, arguments, None)
        return bound

    def _fast_path_for(
        self, bound: BoundCall, arguments: Sequence[Any], device: torch.device | None
    ) -> _FastPath | None:
        """A fast path for this call, unless it needs its shardings checked."""
        definition, executable = self.definition, bound.executable
        assert executable
        if executable.backend is not _CUDA:
            return None
        if definition.meshes or bound.distributed or self._graphs:
            return None
        if (guard := guard_for(arguments, self._by_value, self._updated)) is None:
            return None
        converted = executable.cpu_scalars or executable.device_numbers
        adapts_arguments = (
            definition.random_ops or definition.convention.donates_inputs or converted
        )
        return guard, device, bound, None if adapts_arguments or bound.peers else executable.run

    def _run(
        self, bound: BoundCall, arguments: Sequence[Any], graph: Entry | None = None
    ) -> list[Any]:
        if bound.peers:
            return bound.peers.run(functools.partial(self._launch, bound, arguments, graph))
        return self._launch(bound, arguments, graph, ())

    def _launch(
        self,
        bound: BoundCall,
        arguments: Sequence[Any],
        graph: Entry | None,
        groups: Sequence[Group],
    ) -> list[Any]:
        definition, executable, values = self.definition, bound.executable, [*arguments]
        assert executable
        for position in bound.distributed:
            values[position] = values[position].local
        for position in executable.cpu_scalars:
            values[position] = values[position].item()
        for position, dtype in executable.device_numbers:
            values[position] = torch.full(
                (), values[position], dtype=dtype, device=executable.device
            )
        if definition.random_ops:
            draw = rng.draw_on_device if definition.convention.in_callers_graph else rng.draw
            values += draw(executable.device, definition.random_ops)
        if definition.convention.donates_inputs:
            # The host function then holds the only references, and frees each after its last use.
            assert isinstance(arguments, list)
            arguments.clear()
            if self._graphs:
                rest = *bound.sizes, *groups
                return self._graphs.run(bound, values, lambda xs: executable.run(xs, *rest), graph)
            return executable.run(values, *bound.sizes, *groups)
        return executable.run(*values, *bound.sizes, *groups)

    def program_for(self, arguments: Sequence[Any], device: torch.device | None = None) -> Program:
        return self.planned(arguments, device).program

    def planned(self, arguments: Sequence[Any], device: torch.device | None = None) -> BoundCall:
        """Returns what `execute` would run, without compiling it or affecting later plans."""
        call = check_call(self.definition, arguments, device)
        metadata = self.specialiser.select(call)
        with self._lock:
            found = self._find(call, metadata)
            plan, sizes = (
                (found[0].plan, found[1]) if found else self.specialiser.plan(call, metadata)
            )
        return BoundCall(plan, sizes, self.specialiser.rank(call.device))

    def has_compiled(self, arguments: Sequence[Any], device: torch.device | None = None) -> bool:
        call = check_call(self.definition, arguments, device)
        with self._lock:
            return self._find(call, self.specialiser.select(call)) is not None

    def prepare(
        self, arguments: Sequence[Any], device: torch.device | None, key: _Key | None = None
    ) -> BoundCall:
        """Checks a call, and plans and compiles it if need be.

        Only a call that is about to run has a `key`, under which the result is cached. No other
        rank takes part, unless this is the first call on a mesh that may have peer memory.
        """
        key, known = self._with_unchanged(key) if key else (None, ())
        call = check_call(self.definition, arguments, device, known)
        if call.device.type == "meta":
            position = next(
                k for k, x in enumerate(call.arguments) if isinstance(x, TensorArgument)
            )
            raise ArgumentError(
                f"Argument {position}: expected a CUDA or CPU tensor, but got one on meta, which "
                "has no data. Only explain takes those."
            )
        if meshes := self.definition.meshes:
            wanted = self.definition.peer_memory
            peer_memory.connect(meshes, call.device, wanted)
            call = replace(call, peer_memory=peer_memory.available(meshes, call.device, wanted))
        metadata, rank = self.specialiser.select(call), self.specialiser.rank(call.device)
        distributed = tuple(k for k, x in enumerate(arguments) if type(x) is DistributedTensor)
        with self._lock:
            executable, sizes = self._find(call, metadata) or self._compile(call, metadata)
            # Even a plan without communication has peers: one that was given other shapes may wait.
            is_among_ranks = len(self.definition.ranks) > 1 and any(metadata.coordinates)
            has_peers = is_among_ranks or bool(executable.traffic.groups)
            peers = Peers(self.definition, call, executable.traffic) if has_peers else None
            bound = BoundCall(executable.plan, sizes, rank, executable, peers, distributed)
            if key is not None:
                self.specialiser.record_run(metadata)
                self._calls.put(key, bound)
                self._checked = (
                    key,
                    [x if type(x) is TensorArgument else None for x in call.arguments],
                )
        return bound

    def _with_unchanged(self, key: _Key) -> tuple[_Key, list[TensorArgument | None]]:
        """Finds the tensors that are as in the last cold call, and need no second check.

        In a model, most arguments are weights, which never change. The key that it returns shares
        their specs with the earlier one, to save memory.
        """
        if (checked := self._checked) is None:
            return key, []
        (_, communicator, old), tensors = checked
        if communicator is not key[1] or len(old) != len(key[2]):
            return key, []
        specs = tuple([a if a == b else b for a, b in zip(old, key[2])])
        return (*key[:2], specs), [x if a is b else None for x, a, b in zip(tensors, old, specs)]

    def _find(
        self, call: CheckedCall, metadata: CallMetadata
    ) -> tuple[Executable, tuple[int, ...]] | None:
        """Returns the most recently found executable that serves the call, and the call's sizes."""
        backend = backend_for(call.device)
        for candidate, _ in reversed(self._executables.items()):
            sizes = candidate.plan.sizes_for(metadata) if candidate.backend is backend else None
            if sizes is not None:
                self._executables.put(candidate, None)
                return candidate, sizes
        return None

    def _compile(
        self, call: CheckedCall, metadata: CallMetadata
    ) -> tuple[Executable, tuple[int, ...]]:
        start, backend = time.perf_counter(), backend_for(call.device)
        plan, sizes = self.specialiser.plan(call, metadata)
        run = compile_host_function(plan.program, plan.symbols, backend, call.device)
        self.specialiser.record_compile(metadata)
        cpu_scalars = tuple(
            k
            for k, (parameter, argument) in enumerate(
                zip(self.definition.parameters, call.arguments)
            )
            if isinstance(parameter, TensorParameter) and not isinstance(argument, TensorArgument)
        )
        device_numbers = tuple(
            (k, x.dtype.torch)
            for k, (x, argument) in enumerate(zip(plan.program.inputs, call.arguments))
            if isinstance(op := x.node.op, Input)
            and op.layout == Layout.dense(())
            and not isinstance(argument, TensorArgument)
        )
        seconds = time.perf_counter() - start
        traffic = Traffic.of(plan.program)
        self._needs_host |= self._has_twin and traffic.is_ragged
        executable = Executable(
            plan, run, backend, call.device, cpu_scalars, device_numbers, seconds, traffic
        )
        self._executables.put(executable, None)
        planned = BoundCall(plan, sizes, self.specialiser.rank(call.device))
        if self.definition.ranks and planned.rank == min(self.definition.ranks):
            repeated_work.warn_once(planned)
        if self._on_plan:
            self._on_plan(planned)
        return executable, sizes


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_current(bound: BoundCall) -> bool:
    """On the CPU, DISTFUSE_BACKEND may have changed since the call was bound."""
    executable = bound.executable
    return executable is not None and (
        executable.backend is _CUDA or executable.backend is backend_for(executable.device)
    )


def _forget_calls(calls: LruCache[Hashable, BoundCall], evicted: Executable, _: None) -> None:
    """Drops the calls bound to an evicted executable, which would otherwise keep it alive."""
    for key, bound in calls.items():
        if bound.executable is evicted:
            calls.pop(key)
