"""Draws a step as an SVG: a lane for the GPU and for each mesh axis, above the memory curve."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from distfuse.pytorch.planning.timeline import GPU, KINDS, WAITING, Span, Timeline

_WIDTH, _LEFT, _RIGHT = 1000, 90, 20
_LANE, _GAP, _CURVE = 26, 6, 220
_PLOT = _WIDTH - _LEFT - _RIGHT
_INK, _GRID, _RED = "#222", "#ddd", "#d55e00"
# Okabe and Ito's colours, which readers with any colour vision can tell apart.
_COLOURS = {
    "matmuls": "#0072b2",
    "attention": "#56b4e9",
    "convolutions": "#f0e442",
    "memory-bound kernels": "#009e73",
    "optimiser": "#cc79a7",
    "communication": "#e69f00",
    "waiting": _RED,
}
_MEMORY_COLOURS = dict(zip(KINDS, ("#0072b2", "#cc79a7", "#56b4e9", "#009e73", "#e69f00")))
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def in_bytes(nbytes: float) -> str:
    return _with_unit(nbytes, [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")])


def in_seconds(seconds: float) -> str:
    return _with_unit(seconds, [(1, "s"), (1e-3, "ms"), (1e-6, "us")])


def _with_unit(x: float, units: Sequence[tuple[float, str]]) -> str:
    x = float(f"{x:.3g}")
    size, name = next((unit for unit in units if x >= unit[0]), units[-1])
    return f"{x / size:,.6g} {name}"


def draw(title: str, slowest: Timeline, fullest: Timeline, capacity: int) -> str:
    picture = _Picture(max(slowest.clock, fullest.clock, 1))
    picture.text(_LEFT, 26, title, font_size=16, font_weight="bold")
    picture.y = 52
    picture.lanes(slowest)
    picture.curve(fullest, capacity)
    return picture.finish()


class _Picture:
    """Draws from the top down. `y` is where the next part starts."""

    def __init__(self, duration: float) -> None:
        self._duration, self.y = duration, 0.0
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.attrib.update({"font-family": "sans-serif", "font-size": "12", "fill": _INK})
        self._add("rect", width="100%", height="100%", fill="white")

    def finish(self) -> str:
        size = {"width": str(_WIDTH), "height": f"{self.y:.0f}"}
        self._root.attrib.update(size, viewBox=f"0 0 {_WIDTH} {self.y:.0f}")
        return _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(self._root, encoding="unicode"))

    def text(self, x: float, y: float, text: str, **style: object) -> None:
        self._add("text", x=x, y=y, **style).text = text

    def lanes(self, timeline: Timeline) -> None:
        kinds = {*map(_kind, timeline.spans)}
        self._legend(f"Rank {timeline.rank}", {k: x for k, x in _COLOURS.items() if k in kinds})
        for phase in timeline.phases:
            left, right = self._x(phase.start), self._x(phase.end)
            self._add("path", d=f"M{left:.1f} {self.y}v14", stroke=_INK)
            for name in [x for x in (phase.name, phase.name[0]) if right - left > 7 * len(x) + 6][
                :1
            ]:
                self.text(left + 4, self.y + 11, name)
        self.y += 18
        for lane in dict.fromkeys([GPU, *(x.lane for x in timeline.spans)]):
            self.text(_LEFT - 8, self.y + 17, lane[:12], text_anchor="end")
            self._add("rect", x=_LEFT, y=self.y, width=_PLOT, height=_LANE, fill="#f4f4f4")
            for span in self._merged(
                sorted((x for x in timeline.spans if x.lane == lane), key=lambda x: x.start)
            ):
                left, colour = self._x(span.start), _COLOURS[_kind(span)]
                width = self._x(span.end) - left
                box = self._add("rect", x=left, y=self.y, width=width, height=_LANE, fill=colour)
                hint = f"{span.name}: {in_seconds((span.end - span.start) / 1e6)}"
                ElementTree.SubElement(box, "title").text = hint
            self.y += _LANE + _GAP
        self.y += 24

    def _merged(self, spans: Sequence[Span]) -> Iterator[Span]:
        """Joins the spans that share a pixel, under the kind that takes most of it."""
        pixel = self._duration / _PLOT

        def place(span: Span) -> object:
            return span if span.end - span.start >= pixel else span.start // pixel

        for _, found in itertools.groupby(spans, place):
            group, times = [*found], dict[str, float]()
            for x in group:
                times[x.kind] = times.get(x.kind, 0) + x.end - x.start
            longest = max(group, key=lambda x: (times[x.kind], x.end - x.start))
            name = longest.name + f" and {len(group) - 1} more" * (len(group) > 1)
            start = group[0].start
            yield longest._replace(name=name, start=start, end=start + sum(times.values()))

    def curve(self, timeline: Timeline, capacity: int) -> None:
        self._legend(f"Rank {timeline.rank}", _MEMORY_COLOURS)
        points = timeline.memory_curve()
        peak = max(sum(held) for _, held in points)
        shows_capacity = capacity <= 2 * peak
        top, bottom = 1.08 * max(peak, capacity * shows_capacity), self.y + _CURVE

        def height(nbytes: float) -> float:
            return bottom - _CURVE * nbytes / top

        for tick in _ticks(top):
            self._add("path", d=f"M{_LEFT} {height(tick):.1f}h{_PLOT}", stroke=_GRID)
            self.text(_LEFT - 8, height(tick) + 4, in_bytes(tick), text_anchor="end")
        columns = []  # for each pixel, its highest point and its last
        for x, found in itertools.groupby(points, lambda point: round(self._x(point[0]))):
            group = [held for _, held in found]
            columns += [(x - 0.5, max(group, key=sum)), (x + 0.5, group[-1])]
        for count in range(len(KINDS), 0, -1):
            outline = "".join(f"H{x}V{height(sum(held[:count])):.1f}" for x, held in columns)
            shape = f"M{_LEFT} {bottom}{outline}H{self._x(timeline.clock):.1f}V{bottom}Z"
            self._add("path", d=shape, fill=_MEMORY_COLOURS[KINDS[count - 1]])
        if shows_capacity:
            level = height(capacity)
            self._add("path", d=f"M{_LEFT} {level:.1f}h{_PLOT}", stroke=_RED, stroke_width=2)
        summary = f"peak {in_bytes(peak)} of {in_bytes(capacity)}"
        self.text(_LEFT + _PLOT, self.y - 12, summary, text_anchor="end", font_weight="bold")
        for tick in _ticks(self._duration):
            self._add("path", d=f"M{self._x(tick):.1f} {bottom}v5", stroke=_INK)
            label = in_seconds(tick / 1e6) if tick else "0"
            self.text(self._x(tick), bottom + 18, label, text_anchor="middle")
        self.y = bottom + 32

    def _legend(self, heading: str, colours: dict[str, str]) -> None:
        self.text(_LEFT - 8, self.y, heading, text_anchor="end", font_weight="bold")
        x = _LEFT
        for name, colour in colours.items():
            self._add("rect", x=x, y=self.y - 10, width=11, height=11, fill=colour)
            self.text(x + 15, self.y, name)
            x += 32 + 7 * len(name)
        self.y += 12

    def _x(self, time: float) -> float:
        return _LEFT + _PLOT * time / self._duration

    def _add(self, tag: str, **attributes: object) -> ElementTree.Element:
        texts = {
            name.replace("_", "-"): f"{x:.2f}" if isinstance(x, float) else str(x)
            for name, x in attributes.items()
        }
        return ElementTree.SubElement(self._root, tag, texts)


def _kind(span: Span) -> str:
    return "waiting" if span.kind.startswith(WAITING) else span.kind


def _ticks(top: float) -> list[float]:
    """Returns at most eight round numbers, from 0 up."""
    power = 10 ** math.floor(math.log10(top / 8))
    step = next(k * power for k in (1, 2, 5, 10) if top / (k * power) < 8 or k == 10)
    return [k * step for k in range(int(top / step) + 1)]
