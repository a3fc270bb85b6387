"""Draws a host program as a Graphviz graph, for `fd.explain(format="dot")`.

Kernels, library calls and collectives are boxes, and the tensors between them are edges.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from distfuse.ir.graph import Value
from distfuse.planner import host_ir as h
from distfuse.planner.inspect import report
from distfuse.planner.inspect.estimates import Estimates

_COLOURS = {h.Launch: "palegreen", h.LibraryCall: "lightblue", h.Communicate: "orange"}


def draw(program: h.Program, estimates: Estimates) -> str:
    writer = _DotWriter(estimates)
    lines = [writer.box([report.argument_name(x)], "white", [], [x]) for x in program.inputs]
    lines += writer.steps(program.steps)
    for k, output in enumerate(program.outputs):
        label = [f"output {k}", *map(str, filter(None, [output.sharding]))]
        lines.append(writer.box(label, "white", [output.value], []))
    heading = f"label={_quoted(report.summary(program, estimates))}; node [shape=box, style=filled]"
    return "\n  ".join(["digraph plan {", heading, *lines, *writer.edges]) + "\n}\n"


class _DotWriter:
    def __init__(self, estimates: Estimates) -> None:
        self._estimates, self._count = estimates, 0
        self._bases: dict[Value, Value] = {}
        self._writers: dict[Value, int] = {}  # the latest box to write each buffer
        self.edges: dict[str, None] = {}

    def steps(self, steps: Iterable[h.Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, h.Alias):
                self._bases[step.value] = self._bases.get(step.base, step.base)
            elif isinstance(step, h.ChunkLoop):
                title = _quoted([f"in chunks, for {step.origin}"])
                yield f"subgraph cluster{self._count} {{ label={title}"
                yield from self.steps(step.steps)
                yield "}"
            elif isinstance(step, h.Work):
                details, colour = report.details(step, self._estimates), _COLOURS[type(step)]
                if isinstance(step, h.Launch):
                    label, segment = [step.kernel.source.name, *details], step.segment
                    yield self.box(label, colour, segment.inputs, segment.outputs)
                else:
                    node = step.node
                    yield self.box([str(node.op), *details], colour, node.args, node.results)

    def box(
        self, label: list[str], colour: str, reads: Collection[Value], writes: Collection[Value]
    ) -> str:
        self._count += 1
        for value in reads:
            if writer := self._writers.get(self._bases.get(value, value)):
                edge = f"n{writer} -> n{self._count} [label={_quoted([str(value.type)])}]"
                self.edges[edge] = None
        self._writers.update((self._bases.get(value, value), self._count) for value in writes)
        return f"n{self._count} [label={_quoted(label)}, fillcolor={colour}]"


def _quoted(lines: Iterable[str]) -> str:
    """Escapes a label, since names of files and mesh axes come from the user."""
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'
