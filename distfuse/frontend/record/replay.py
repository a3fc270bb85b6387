"""Traces records, by calling each one's function from `ops/` on a `Tracer`, which builds the graph.

The trie cursor replays records for the abstract trace, and the runtime does so again for each plan.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from distfuse.frontend import ops  # noqa: F401  (importing it fills the registry)
from distfuse.frontend.trace.records import Argument, Record, RecordResult, Ref
from distfuse.frontend.trace.registry import KINDS, overload_of
from distfuse.frontend.trace.tracer import ScalarValue, Tracer, VectorValue
from distfuse.ir.graph import Origin, Value
from distfuse.runtime.jit.definition import Definition


class Replay:
    """A trace in progress, with the value that each `Ref` stands for."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.length = 0  # how many records have been applied
        self.states: list[Value | ScalarValue | VectorValue] = []  # by `Ref.index`

    def apply(
        self, name: str, arguments: Mapping[str, Argument], origin: Origin
    ) -> tuple[RecordResult, ...]:
        self.tracer.origin = origin
        values = {parameter: self._lookup(argument) for parameter, argument in arguments.items()}
        outputs, first = len(self.tracer.outputs), len(self.states)
        returned = overload_of(name, arguments).call(self.tracer, values)
        if name == "define_tensor":
            self.tracer.handles.inputs.add(Ref("T", first))
        elif name == "add_output" and arguments.get("alias_input") is None:
            self.tracer.handles.returned[outputs] = arguments["output"]
        elif name == "add_output":
            self.tracer.handles.written.add(arguments["output"])
        states = returned if isinstance(returned, tuple | list) else [returned]
        states = [state for state in states if state is not None]
        self.states += states
        self.length += 1
        return tuple(
            RecordResult(Ref(KINDS[type(s)], k), _size(s)) for k, s in enumerate(states, first)
        )

    def catch_up(self, records: Sequence[Record]) -> None:
        """Applies those of the records that have not been applied yet."""
        for record in records[self.length :]:
            self.apply(record.name, record.arguments, record.origin)

    def _lookup(self, argument: Argument) -> Any:
        if isinstance(argument, Ref):
            state = self.states[argument.index]
            if isinstance(state, Value):
                return self.tracer.read(state)
            return state.entries if isinstance(state, VectorValue) else state
        return tuple(map(self._lookup, argument)) if isinstance(argument, tuple) else argument


def definition_of(records: Sequence[Record], abstract: Replay) -> Definition:
    """Finishes an abstract trace of the records, and returns what the runtime needs of them."""

    def trace(tracer: Tracer) -> None:
        Replay(tracer).catch_up(records)

    abstract.catch_up(records)
    return abstract.tracer.definition(trace)


def _size(state: Value | ScalarValue | VectorValue) -> int:
    return (
        state.ndim
        if isinstance(state, Value)
        else len(state.entries)
        if isinstance(state, VectorValue)
        else 0
    )
