"""Traces a definition's writes to its own inputs, as `add_output(value, alias_input)` makes them.

The tracer reports each write here. `Update` nodes come out, and `Snapshot` nodes where arguments
share memory. The planner orders each update after the readers of the old values.
"""

from __future__ import annotations

from collections.abc import Hashable, Set

from distfuse.ir.builder import Builder
from distfuse.ir.graph import Origin, Value
from distfuse.ir.ops.copies import Snapshot, Update


class HandleUses:
    """The handles that the user declared as inputs, wrote to inputs, and returned.

    Graph values cannot tell these apart, because `x ** 1` simplifies to `x`.
    """

    def __init__(self) -> None:
        self.inputs: set[Hashable] = set()
        self.written: set[Hashable] = set()  # to an input
        self.returned: dict[int, Hashable] = {}  # by position among the outputs


class Updates:
    """Tracks the writes of one trace.

    An input's handle keeps its old values after a write, so writes normally wait until the trace
    ends. But another argument on the same memory must see the write, as in PyTorch. So the
    `overlapping` arguments are written at once, and are read through snapshots that are taken again
    after each write.
    """

    def __init__(self, builder: Builder, overlapping: Set[int]) -> None:
        self._b, self._overlapping = builder, overlapping
        self.positions: dict[Value, int] = {}  # of the tensor inputs, and of their snapshots
        self.written: set[int] = set()
        self._snapshots: dict[Value, Value] = {}
        self._pending: dict[int, tuple[Value, Origin]] = {}
        self._stored: dict[Value, Value] = {}  # by the value that is written
        self._latest: dict[int, Value] = {}  # by position

    def add_input(self, value: Value, position: int) -> None:
        self.positions[value] = position
        if position in self._overlapping:
            self._take_snapshot(value)

    def read(self, tensor: Value) -> Value:
        return self._snapshots.get(tensor, tensor)

    def write(self, position: int, value: Value) -> None:
        self.written.add(position)
        if position not in self._overlapping:
            self._pending[position] = (value, self._b.origin)
            return
        self._store(Update(position=position, in_order=True), value)
        for other in [x for x in self._snapshots if self.positions[x] != position]:
            self._take_snapshot(other)

    def finish(self, outputs: list[Value], handles: HandleUses) -> list[Value]:
        """Emits the pending writes, and returns the graph's outputs.

        An output that is also written to an input, or is an input's own handle, is returned as that
        input's storage.
        """
        for position, (value, origin) in self._pending.items():
            self._b.origin = origin
            self._store(Update(position=position), value)
        return [self._returned(x, handles.returned.get(k), handles) for k, x in enumerate(outputs)]

    def _returned(self, value: Value, handle: Hashable, handles: HandleUses) -> Value:
        if handle in handles.written and value in self._stored:
            return self._stored[value]
        if handle in handles.inputs and value in self.positions:
            return self._latest.get(self.positions[value], value)
        return value

    def _store(self, update: Update, value: Value) -> None:
        self._stored[value] = self._latest[update.position] = self._b.add(update, value)

    def _take_snapshot(self, value: Value) -> None:
        snapshot = self._snapshots[value] = self._b.add(Snapshot(), value)
        self.positions[snapshot] = self.positions[value]
