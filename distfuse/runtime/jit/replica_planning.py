"""Gives all ranks the same plan, so that their replicas of a value are equal bit for bit.

Each rank computes its own replica, and the rounding depends on the plan. A rank could get another
plan than its peers in two ways, and both are closed without any communication:

- By its inputs' strides and alignment. So plans are made for contiguous, aligned inputs, and any
  other input is copied first, unless its layout cannot reach a replica.
- By its earlier calls, which decide which sizes are symbols, and for which values the heuristics
  chose. So a plan is always made for an *example*: the global shapes of a call that the ranks ran
  together. Every rank has the same list of examples, and takes the oldest whose plan serves.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from distfuse.codegen.gpu import MAX_ACCESS_BYTES
from distfuse.ir.calling_convention import Residual
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.executor.intrinsics import contiguous_strides
from distfuse.runtime.jit.arguments import CheckedCall, TensorArgument
from distfuse.runtime.jit.definition import Definition, ObjectParameter, TensorParameter
from distfuse.runtime.jit.plan import Plan
from distfuse.runtime.jit.planning import Planner, on_meta
from distfuse.runtime.jit.signature import CallMetadata, Slot

_MAX_EXAMPLES, _MAX_DEFINITIONS = 256, 1024


@dataclass(frozen=True)
class _Example:
    static_key: Hashable
    sizes: tuple[tuple[Slot, int], ...]
    vary: frozenset[Slot]  # the sizes that its plan takes as symbols
    call: CheckedCall = field(compare=False)  # of meta tensors


@dataclass(frozen=True, slots=True)
class _Selection(CallMetadata):
    example: _Example
    kept: frozenset[int] | None  # the strided inputs that are read in place. None: no replicas
    copied: frozenset[int] = frozenset()
    restrided: frozenset[int] = frozenset()  # contiguous, but for the strides of axes of size 1


# By definition. They outlive the fusion cache, which one rank may empty while the others do not.
_examples = weakref.WeakKeyDictionary[Communicator, dict[Hashable, list[_Example]]]()


def planner_for(definition: Definition) -> Planner:
    return ReplicaPlanner(definition) if len(definition.ranks) > 1 else Planner(definition)


class ReplicaPlanner(Planner):
    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._plans: dict[_Example, list[Plan]] = {}  # several if shards are uneven
        self._alike = {
            k
            for k, parameter in enumerate(definition.parameters)
            if isinstance(parameter, TensorParameter) and parameter.same_layout_on_all_ranks
        }
        # Saved values take their layouts from the inputs, and the backward pass relies on them.
        self._is_training = (
            bool(self._alike) or Residual.SAVED in definition.convention.output_layouts
        )

    def select(self, call: CheckedCall) -> CallMetadata:
        if call.device.type == "meta":
            return self.measure(call)
        example = self._example_for(call)
        tensors = {
            k: x.local for k, x in enumerate(call.arguments) if isinstance(x, TensorArgument)
        }
        strided = {k for k, x in tensors.items() if not _is_contiguous_and_aligned(x)}
        free: Container[int] | None = self._alike
        if strided and not self._is_training:
            free = self._plan_of(example).program.free_layouts
        if free is None:
            own = self.measure(call)
            return _Selection(own.static_key, own.integers, own.coordinates, example, None)
        kept = frozenset(k for k in strided if k in free)
        copied = frozenset(strided - kept)
        restrided = frozenset(
            k
            for k in tensors.keys() - strided - self._alike
            if tensors[k].numel() and tensors[k].stride() != contiguous_strides(tensors[k].shape)
        )
        metadata = self.measure(_with_layouts(self._stand_in(call), call, kept))
        static_key = metadata.static_key, example, kept, copied, restrided
        return _Selection(
            static_key, metadata.integers, metadata.coordinates, example, kept, copied, restrided
        )

    def plan(self, call: CheckedCall, metadata: CallMetadata) -> tuple[Plan, tuple[int, ...]]:
        if not isinstance(metadata, _Selection) or metadata.kept is None:
            return super().plan(call, metadata)
        example, copied, made = metadata.example, metadata.copied, None
        if metadata.kept:
            mixed = _with_layouts(example.call, call, metadata.kept)
            strides = {slot for slot in self._varying(metadata) if slot[0] == "stride"}
            made = self._plan(mixed, self.measure(mixed), example.vary | strides)
        if made is None or made.match(*metadata.integers.values()) is None:
            made, copied = self._plan_of(example), copied | metadata.kept
        notes = (
            f"argument {k} is copied to contiguous, aligned memory, so that all ranks round alike."
            for k in sorted(copied)
        )
        program = replace(
            made.program,
            made_contiguous=tuple(sorted(copied | metadata.restrided)),
            notes=(*made.program.notes, *notes),
        )
        return replace(made, static_key=metadata.static_key, program=program).with_sizes(metadata)

    def record_run(self, metadata: CallMetadata) -> None:
        assert isinstance(metadata, _Selection)
        table = _examples.setdefault(Communicator.instance(), {})
        examples = table.setdefault(self._key, [])
        if metadata.example not in examples and len(examples) < _MAX_EXAMPLES:
            examples.append(metadata.example)
        if len(table) > _MAX_DEFINITIONS:
            del table[next(iter(table))]

    @property
    def _key(self) -> Hashable:
        return self._definition.meshes, self._definition.digest

    def _example_for(self, call: CheckedCall) -> _Example:
        """The list only grows, so a call gets the same example whenever a rank looks it up."""
        examples = _examples.get(Communicator.instance(), {}).get(self._key, [])
        metadata = self.measure(call := self._stand_in(call))
        sizes = tuple(x for x in metadata.integers.items() if x[0][0] in ("size", "number"))
        similar = [x for x in examples if x.static_key == metadata.static_key]
        found = next((x for x in similar if x.sizes == sizes), None)
        found = found or next((x for x in similar if self._serves(x, metadata)), None)
        if found:
            return found
        vary = frozenset[Slot]()
        if 0 < len(examples) < _MAX_EXAMPLES:  # one that cannot be listed must serve no other sizes
            vary = examples[-1].vary | {slot for slot, _ in {*sizes} - {*examples[0].sizes}}
        return _Example(metadata.static_key, sizes, vary, call)

    def _serves(self, example: _Example, metadata: CallMetadata) -> bool:
        """On every rank, since one with a shorter shard must not take a new example alone."""
        pairs = zip(self._plans_of(example), self._on_each_rank(metadata))
        return all(made.sizes_for(theirs) is not None for made, theirs in pairs)

    def _plan_of(self, example: _Example) -> Plan:
        """This rank's, for contiguous, aligned inputs."""
        own = self.measure(example.call)
        pairs = zip(self._plans_of(example), self._on_each_rank(own))
        return next(made for made, theirs in pairs if theirs.coordinates == own.coordinates)

    def _plans_of(self, example: _Example) -> Iterator[Plan]:
        """Each rank takes the plan of an earlier one if it can, even if its shards are shorter."""
        if example not in self._plans and len(self._plans) > _MAX_EXAMPLES:
            del self._plans[next(iter(self._plans))]
        plans = self._plans.setdefault(example, [])
        for metadata in self._on_each_rank(self.measure(example.call)):
            made = next((x for x in plans if x.sizes_for(metadata) is not None), None)
            if made is None:
                plans.append(made := self._plan(example.call, metadata, example.vary))
            yield made

    def _on_each_rank(self, metadata: CallMetadata) -> Iterator[CallMetadata]:
        """Of a call on meta tensors. With several meshes, each rank has plans of its own."""
        mesh, *others = self._definition.meshes
        if others or metadata.coordinates[0] is None:
            yield metadata
            return
        for at in map(mesh.coordinates_at, range(len(mesh.ranks))):
            coordinates = {("coordinate", 0, axis): c for axis, c in enumerate(at)}
            yield CallMetadata(metadata.static_key, metadata.integers | coordinates, (at,))

    def _stand_in(self, call: CheckedCall) -> CheckedCall:
        """It keeps none of the caller's memory alive."""
        pairs = zip(self._definition.parameters, on_meta(call).arguments)
        arguments = tuple(None if isinstance(p, ObjectParameter) else x for p, x in pairs)
        return replace(call, arguments=arguments)


def _with_layouts(
    stand_in: CheckedCall, call: CheckedCall, positions: Container[int]
) -> CheckedCall:
    """The global shapes of `stand_in`, with the strides and alignment of `call` at `positions`."""
    arguments: list[Any] = [
        TensorArgument(real.local, x.shape) if k in positions else x
        for k, (x, real) in enumerate(zip(stand_in.arguments, call.arguments))
    ]
    return replace(stand_in, arguments=tuple(arguments))


def _is_contiguous_and_aligned(x: torch.Tensor) -> bool:
    return not x.numel() or (x.is_contiguous() and x.data_ptr() % MAX_ACCESS_BYTES == 0)
