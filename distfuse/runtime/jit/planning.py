"""Plans one definition for calls and ranks. It compiles nothing, and runs nothing."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from distfuse.ir.errors import ArgumentError, DefinitionError
from distfuse.planner.fusion.matmul_policy import MatmulMode
from distfuse.planner.planner import plan
from distfuse.runtime.backends.choice import gpu_for
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit import gc_pause
from distfuse.runtime.jit.arguments import CheckedCall, TensorArgument, check_call
from distfuse.runtime.jit.definition import Definition
from distfuse.runtime.jit.plan import BoundCall, Plan
from distfuse.runtime.jit.signature import CallMetadata, Signature, Slot, measure
from distfuse.runtime.tensor.device_mesh import coordinates_in


class Planner:
    """A size is a constant until it is seen to change."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._first: dict[Slot, int] = {}
        self._vary: set[Slot] = set()

    def rank(self, device: torch.device) -> int:
        """Global tensors on the meta device stand for the first rank's shards."""
        if not (meshes := self._definition.meshes):
            return 0
        return meshes[0].ranks[0] if device.type == "meta" else Communicator.instance().rank()

    def measure(self, call: CheckedCall, rank: int | None = None) -> CallMetadata:
        meshes = self._definition.meshes
        if call.device.type != "meta":
            return measure(self._definition, call, tuple(map(coordinates_in, meshes)))
        rank = self.rank(call.device) if rank is None else rank
        place = tuple(mesh.coordinates(rank) if rank in mesh.ranks else None for mesh in meshes)
        return measure(self._definition, call, place)

    def select(self, call: CheckedCall) -> CallMetadata:
        """What a plan must match to serve the call."""
        return self.measure(call)

    def plan(self, call: CheckedCall, metadata: CallMetadata) -> tuple[Plan, tuple[int, ...]]:
        """A new plan, and its sizes in this call."""
        return self._plan(call, metadata, self._varying(metadata)).with_sizes(metadata)

    @gc_pause.paused()
    def _plan(self, call: CheckedCall, metadata: CallMetadata, vary: Collection[Slot]) -> Plan:
        sharded = bool(self._definition.meshes)
        signature = Signature(self._definition, call, metadata, vary, sharded=sharded)
        try:
            graph = self._definition.trace(signature.trace_inputs)
        except DefinitionError as error:
            raise self._misfit(call, metadata, error) from None
        gpu, overlaps = gpu_for(call.device), os.environ.get("DISTFUSE_OVERLAP") != "0"
        terms = signature.place, signature.fixed, self._definition.convention
        program = plan(
            graph, gpu, *terms, overlap_unasked=overlaps, matmuls=MatmulMode.from_environment()
        )
        return Plan(metadata.static_key, signature.matcher(), program, signature.guards.sizes)

    def record_run(self, metadata: CallMetadata) -> None:
        """Of a call that is about to run, as it then does on all its ranks."""

    def record_compile(self, metadata: CallMetadata) -> None:
        """Of a call that is compiled. One that is only planned has no effect on later plans."""
        self._first, self._vary = self._first or metadata.integers, self._varying(metadata)

    def for_ranks(self, arguments: Sequence[Any], ranks: Iterable[int]) -> Iterator[BoundCall]:
        """What these ranks would run on contiguous shards. It needs none of them."""
        call = on_meta(check_call(self._definition, arguments, None))
        plans: list[Plan] = []
        for rank in ranks:
            metadata = self.measure(call, rank)
            for made in reversed(plans):
                if (sizes := made.sizes_for(metadata)) is not None:
                    break
            else:
                made, sizes = self.plan(call, metadata)
                plans.append(made)
            yield BoundCall(made, sizes, rank)

    def _varying(self, metadata: CallMetadata) -> set[Slot]:
        return self._vary | {
            s for s, value in self._first.items() if metadata.integers.get(s) != value
        }

    def _misfit(
        self, call: CheckedCall, metadata: CallMetadata, error: DefinitionError
    ) -> ArgumentError:
        """Traces again without symbols, for a message in numbers."""
        constant = Signature(self._definition, call, metadata, (), sharded=False)
        try:
            self._definition.trace(constant.trace_inputs)
        except DefinitionError as concrete:
            error = concrete
        given = (list(x.shape) if isinstance(x, TensorArgument) else x for x in call.arguments)
        listed = ", ".join(f"argument {k} is {x}" for k, x in enumerate(given))
        return ArgumentError(f"{error}. In this call {listed}.")


def on_meta(call: CheckedCall) -> CheckedCall:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, TensorArgument):
            return x
        return TensorArgument(torch.empty(x.shape, dtype=x.local.dtype, device="meta"), x.shape)

    return CheckedCall(tuple(map(stand_in, call.arguments)), torch.device("meta"), call.overlapping)
