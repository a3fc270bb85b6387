"""Gives all ranks the same plan, so that their replicas of a value are equal bit for bit.

A `Fusion` uses `ReplicaSpecialiser` in place of `Specialiser` when its definition spans several
ranks. Each rank computes its own replica, and the rounding depends on the plan. A rank could get
another plan than its peers in two ways, and both are closed without any communication:

- By its inputs' strides and alignment. So plans are made for contiguous, aligned inputs, and any
  other input is copied first, unless its layout cannot affect a replica (see `mesh.replicas`).
- By its earlier calls, which decide which sizes are symbols, and for which values the heuristics
  chose. So a plan is always made for an *example*: the global shapes of a call that the ranks ran
  together, and the layouts of its residuals, which a forward pass made alike on all ranks. Every
  rank has the same list of examples, and takes the oldest whose plan serves.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Container, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from distfuse.ir.calling_convention import Residual
from distfuse.lru import LruCache
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit.arguments import CheckedCall, Slot, TensorArgument
from distfuse.runtime.jit.definition import Definition, ObjectParameter, TensorParameter
from distfuse.runtime.jit.plan import Plan
from distfuse.runtime.jit.planning import Specialiser, on_meta
from distfuse.runtime.jit.signature import CallMetadata
from distfuse.runtime.tensor.distributed_tensor import even_shape

_MAX_EXAMPLES, _MAX_DEFINITIONS = 256, 1024


@dataclass(frozen=True)
class _Example:
    """The global shapes for which all ranks make a plan."""

    static_key: Hashable
    integers: tuple[int, ...]
    vary: frozenset[Slot]  # the sizes that its plan takes as symbols
    call: CheckedCall = field(compare=False)  # of meta tensors, and residuals' layouts
    metadata: CallMetadata = field(compare=False)  # of that call, on this rank


@dataclass(frozen=True, slots=True)
class _Selection(CallMetadata):
    """A call's metadata, with the example to plan for and the treatment of each input's layout."""

    example: _Example
    # The strided inputs that are read in place, or None if no layout can affect a replica.
    kept: frozenset[int] | None
    copied: frozenset[int] = frozenset()  # the other strided inputs
    restrided: frozenset[int] = frozenset()  # contiguous, but for the strides of axes of size 1


# Each definition's examples. They outlive the fusion cache, which one rank may empty while the
# others do not. They are read with `peek`: all ranks add definitions in the same order, but they do
# not read them in the same order, and all must evict the same one.
_examples = weakref.WeakKeyDictionary[Communicator, LruCache[Hashable, list[_Example]]]()


def specialiser_for(definition: Definition) -> Specialiser:
    return ReplicaSpecialiser(definition) if len(definition.ranks) > 1 else Specialiser(definition)


class ReplicaSpecialiser(Specialiser):
    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        # An example has several plans if its shards are uneven. One example may be unlisted.
        self._plans = LruCache[_Example, list[Plan]](_MAX_EXAMPLES + 1)
        self._same_layout = {
            k
            for k, parameter in enumerate(definition.parameters)
            if isinstance(parameter, TensorParameter) and parameter.same_layout_on_all_ranks
        }
        # Residuals take their layouts from the inputs, and the backward pass relies on them.
        self._is_training = (
            bool(self._same_layout) or Residual.SAVED in definition.convention.output_layouts
        )

    def select(self, call: CheckedCall) -> CallMetadata:
        if call.device.type == "meta":
            return self.measure(call)
        tensors = [x for x in call.arguments if type(x) is TensorArgument]
        strided = {x.position for x in tensors if not x.is_contiguous_and_aligned}
        common = {k for k in strided & self._same_layout if self._is_even(call.arguments[k])}
        strided -= common
        meta_call = _with_layouts(self._meta_call(call), call, common)
        example = self._example_for(meta_call, metadata := self.measure(meta_call))
        free: Container[int] | None = self._same_layout
        if strided and not self._is_training:
            free = self._plan_of(example).program.free_layouts
        if free is None:
            own = self.measure(call)
            return _Selection(own.static_key, own.integers, own.coordinates, example, None)
        kept = frozenset(k for k in strided if k in free)
        copied = frozenset(strided - kept)
        unusual = frozenset(x.position for x in tensors if not x.has_contiguous_strides)
        restrided = unusual - strided - self._same_layout
        if kept:
            metadata = self.measure(_with_layouts(meta_call, call, kept))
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
        table = _examples.setdefault(Communicator.instance(), LruCache(_MAX_DEFINITIONS))
        if (examples := table.peek(self._key)) is None:
            examples = table.put(self._key, [])
        if metadata.example not in examples and len(examples) < _MAX_EXAMPLES:
            examples.append(metadata.example)

    @property
    def _key(self) -> Hashable:
        return self._definition.meshes, self._definition.digest

    def _is_even(self, x: TensorArgument) -> bool:
        """Whether all shards are equally large, so that one layout gives them the same strides."""
        parameter = self._definition.parameters[x.position]
        assert isinstance(parameter, TensorParameter)
        return not parameter.sharding or even_shape(x.local_shape, parameter.sharding) == x.shape

    def _example_for(self, call: CheckedCall, metadata: CallMetadata) -> _Example:
        """Returns the listed example whose plan serves the call, or else a new one.

        The list only grows, so a call gets the same example whenever a rank looks it up.
        """
        table = _examples.get(Communicator.instance())
        examples = (table.peek(self._key) if table else None) or []
        integers = tuple(metadata.integers.values())
        similar = [x for x in examples if x.static_key == metadata.static_key]
        found = next((x for x in similar if x.integers == integers), None)
        found = found or next((x for x in similar if self._serves(x, metadata)), None)
        if found:
            return found
        vary = frozenset[Slot]()
        # An example that does not fit in the list has no symbols, as it must serve no other sizes.
        if 0 < len(examples) < _MAX_EXAMPLES:
            changed = metadata.integers.items() - examples[0].metadata.integers.items()
            vary = examples[-1].vary | {slot for slot, _ in changed}
        return _Example(metadata.static_key, integers, vary, call, metadata)

    def _serves(self, example: _Example, metadata: CallMetadata) -> bool:
        """Tells whether the example's plans serve the call on every rank.

        Otherwise a rank with a shorter shard could take a new example alone.
        """
        if not (first := next(self._plans_of(example))).guards_coordinates:
            return first.sizes_for(metadata) is not None
        pairs = zip(self._plans_of(example), self._on_each_rank(metadata))
        return all(made.sizes_for(theirs) is not None for made, theirs in pairs)

    def _plan_of(self, example: _Example) -> Plan:
        """Returns this rank's plan for the example, whose layouts are the same on all ranks."""
        if not (first := next(self._plans_of(example))).guards_coordinates:
            return first
        own = example.metadata
        pairs = zip(self._plans_of(example), self._on_each_rank(own))
        return next(made for made, theirs in pairs if theirs.coordinates == own.coordinates)

    def _plans_of(self, example: _Example) -> Iterator[Plan]:
        """Yields each rank's plan. It reuses an earlier rank's if it can, even on short shards."""
        plans = self._plans.get_or_make(example, list)
        for metadata in self._on_each_rank(example.metadata):
            made = next((x for x in plans if x.sizes_for(metadata) is not None), None)
            if made is None:
                plans.append(made := self._plan(example.call, metadata, example.vary))
            yield made

    def _on_each_rank(self, metadata: CallMetadata) -> Iterator[CallMetadata]:
        """Yields the metadata of a call on meta tensors, as each rank of the mesh sees it.

        With several meshes, ranks share no plans, so it yields only this rank's.
        """
        mesh, *others = self._definition.meshes
        if others or metadata.coordinates[0] is None:
            yield metadata
            return
        yield from map(metadata.moved_to, map(mesh.coordinates_at, range(len(mesh.ranks))))

    def _meta_call(self, call: CheckedCall) -> CheckedCall:
        """Returns the call on meta tensors, without objects that an example would keep alive."""
        pairs = zip(self._definition.parameters, on_meta(call).arguments)
        arguments = [None if type(p) is ObjectParameter else x for p, x in pairs]
        return replace(call, arguments=tuple(arguments))


def _with_layouts(
    meta_call: CheckedCall, call: CheckedCall, positions: Collection[int]
) -> CheckedCall:
    """Returns `meta_call`, but with the strides and alignment of `call` at `positions`."""
    if not positions:
        return meta_call
    arguments: list[Any] = [
        (real if real.shape == x.shape else replace(real, shape=x.shape)) if k in positions else x
        for k, (x, real) in enumerate(zip(meta_call.arguments, call.arguments))
    ]
    return replace(meta_call, arguments=tuple(arguments))
