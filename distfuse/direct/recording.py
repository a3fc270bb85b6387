"""`Recording`: the calls that a fusion has received so far, from ops and from scheduling.

Handles and `ops` write to it. Executors take a `Snapshot` of it, which later calls do not change.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from distfuse.direct import script, traced_ops  # noqa: F401  (importing the ops registers them)
from distfuse.direct.enums import DataType, recorded_type
from distfuse.direct.scheduling import Scheduling, Step
from distfuse.direct.structure import structure_of
from distfuse.frontend.handles import Handle
from distfuse.frontend.inspect import repro
from distfuse.frontend.ops import pointwise
from distfuse.frontend.record.fusion_table import FusionEntry
from distfuse.frontend.record.recorder import Recorder
from distfuse.frontend.record.replay import Replay
from distfuse.frontend.trace.records import Record, Ref
from distfuse.frontend.trace.registry import OVERLOADS
from distfuse.frontend.trace.tracer import ScalarValue, Tracer
from distfuse.ir.errors import DefinitionError, DistfuseError
from distfuse.ir.graph import Value
from distfuse.ir.guards import differ
from distfuse.ir.shapes import Dims

# UInt64 is the type of attention's random state. These calls take it, and none computes with it.
_TAKE_UNSIGNED = ("add_output", "direct.sdpfa_bwd", "ops.size", "ops.tensor_sizes")
_COPIES = ("ops.set", "ops.segment_set")


@dataclass(frozen=True, slots=True)
class Snapshot:
    entry: FusionEntry
    steps: tuple[Step, ...]
    unsigned: frozenset[Ref]  # the UInt64 tensors, which the records hold as Int


class Recording:
    def __init__(self, handles: Mapping[str, type[Handle]]) -> None:
        self._recorder = Recorder(self, sys.maxsize, handles)
        self.records: list[Record] = self._recorder.records
        self.producers: dict[Ref, Record] = {}
        self.steps: list[Step] = []
        self.unsigned: set[Ref] = set()
        self.is_open = True
        self._replay: Replay | None = None
        self._entry: FusionEntry | None = None
        self._scheduling: Scheduling | None = None

    @property
    def key(self) -> Hashable:
        """Equal for recordings of equal graphs. If they are scheduled, all calls must be equal."""
        if self.steps:  # They name tensors by their places among the records.
            return self._recorder.key, tuple(self.steps), frozenset(self.unsigned)
        return structure_of(self.records, self.unsigned)

    def _record(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records a call by its name in the registry. If it is refused, a script is logged."""
        given = (*args, *kwargs.values())
        try:
            is_unsigned = self._check(name, given)
            keywords = {keyword: _recorded(x) for keyword, x in kwargs.items()}
            results = self._recorder.record(name, [*map(_recorded, args)], keywords)
        except DistfuseError:
            if (unexpanded := self._unexpanded(name, args)) is not None:
                return self._record(name, unexpanded, kwargs)
            repro.logger.error(script.failure("recording", self.records, self.unsigned))
            raise
        self._entry = self._scheduling = None
        self.producers |= {ref: self.records[-1] for ref, _ in self.records[-1].results}
        if is_unsigned:
            self.unsigned.add(results._ref)
        if name == "direct.sdpfa_fwd":
            self.unsigned.update(state._ref for state in results[2:])
        return results

    def query(self, name: str, *args: object) -> Any:
        """Records a call that gives scalars. A finished fusion may gain them, as none is read."""
        was_open, self.is_open = self.is_open, True
        try:
            return self._record(name, args, {})
        finally:
            self.is_open = was_open

    def _check(self, name: str, arguments: Sequence[Any]) -> bool:
        """Returns whether the call's result is UInt64."""
        call = script.public_name(name)
        if not self.is_open:
            raise DefinitionError(f"fd.{call}: the definition's `with` block has ended.")
        flat = [x for y in arguments for x in (y if isinstance(y, list | tuple) else [y])]
        refs = [x._ref for x in flat if isinstance(x, Handle) and x._fd is self]
        if any(ref.kind not in ("T", "S") for ref in refs):
            raise DefinitionError(f"fd.{call} cannot take a tensor that scheduling has added.")
        if name == "direct.sdpfa_bwd" and any(map(self._is_biased_attention, refs)):
            raise DefinitionError(f"fd.{call}: it has no gradients for a bias or a mask.")
        is_unsigned = any(x is DataType.UInt64 for x in flat) or not self.unsigned.isdisjoint(refs)
        if is_unsigned and name not in ("define_tensor", *_COPIES, *_TAKE_UNSIGNED):
            raise DefinitionError(f"fd.{call}: UInt64 is only for attention's seed and offset.")
        return is_unsigned and name not in _TAKE_UNSIGNED

    def _is_biased_attention(self, ref: Ref) -> bool:
        record = self.producers[ref]
        return record.name == "direct.sdpfa_fwd" and any(
            map(record.arguments.get, ("bias", "mask"))
        )

    def _unexpanded(self, name: str, args: Sequence[Any]) -> list[Any] | None:
        """Shrinks an operand's axis to size 1, if it clashes with another's but is only expanded.

        In nvFuser an axis that `broadcast_in_dim` has added still broadcasts, whatever its size.
        """
        if not self.is_open or OVERLOADS[name][0].function.__module__ != pointwise.__name__:
            return None
        handles = ((k, x) for k, x in enumerate(args) if isinstance(x, Handle) and x._fd is self)
        shapes = {k: self.value(x._ref).shape for k, x in handles if x._ref.kind == "T"}
        for k, shape in shapes.items():
            record = self.producers[args[k]._ref]
            kept = record.arguments.get("broadcast_dims")
            for d, size in enumerate(shape) if isinstance(kept, tuple) else ():
                others = [x[d - len(shape)] for x in shapes.values() if len(x) >= len(shape) - d]
                clashes = size != 1 and any(n != 1 and differ(n, size) for n in others)
                if clashes and d not in cast(Dims, kept):
                    entry = self._record("ops.select", (args[k], 0, d), {})
                    flags = [axis == d for axis in range(len(shape))]
                    shrunk = self._record("ops.broadcast", (entry, flags), {})
                    return [*args[:k], shrunk, *args[k + 1 :]]
        return None

    def schedule(self, method: str, *arguments: Hashable) -> Any:
        """Applies a method of `Scheduling` to the abstract graph, and keeps it as a step."""
        try:
            result = self.scheduling.apply(step := Step(method, arguments))
        except Exception:
            self._scheduling = None  # It may have been applied in part.
            raise
        self.steps.append(step)
        return result

    @property
    def scheduling(self) -> Scheduling:
        """The abstract graph, with the steps so far."""
        if self._scheduling is None:
            self._scheduling = Scheduling(self.records, self.steps)
        return self._scheduling

    def value(self, ref: Ref) -> Value:
        """What a tensor or a scalar is in an abstract trace."""
        if ref.kind not in ("T", "S"):
            return self.scheduling.views[ref].value
        self._replay = self._replay or Replay(Tracer())
        self._replay.catch_up(self.records)
        state = self._replay.states[ref.index]
        assert isinstance(state, Value | ScalarValue)
        return state if isinstance(state, Value) else state.value

    def snapshot(self) -> Snapshot:
        self._entry = self._entry or self._recorder.finish()
        return Snapshot(self._entry, tuple(self.steps), frozenset(self.unsigned))


def _recorded(argument: Any) -> Any:
    return recorded_type(argument) if isinstance(argument, DataType) else argument
