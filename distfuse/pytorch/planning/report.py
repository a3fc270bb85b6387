"""`PlanReport`: the figures that `plan` returns, and their text."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from distfuse.hardware import Hardware
from distfuse.ir.placement import Mesh
from distfuse.pytorch.planning import picture
from distfuse.pytorch.planning.picture import in_bytes, in_seconds
from distfuse.pytorch.planning.timeline import HOST, KINDS, Timeline

_ADVICE = {
    "weights": "shard them further, with fully_shard or tensor parallelism",
    "gradients": "shard them further, with fully_shard or tensor parallelism",
    "optimiser state": "shard it further, with fully_shard or tensor parallelism",
    "saved activations": "recompute some, shard the sequence, or take a smaller batch",
    "buffers": "shard the largest tensors, such as the logits, or take a smaller batch",
}


class PlanReport:
    """The estimates for one step. Each is that of the rank on which it is highest.

    `memory` splits `peak_bytes`, and `seconds` splits `step_seconds`, by what they go to.
    `memory_curve` has that split of the memory over time, in seconds. `bytes_sent` is by mesh axis.
    """

    def __init__(
        self,
        timelines: Sequence[Timeline],
        hardware: Hardware,
        mesh: Mesh | None,
        *,
        cuda_graphs: bool,
    ) -> None:
        self.hardware, self._mesh = hardware, mesh
        self._slowest = slowest = max(timelines, key=lambda x: x.clock)
        times = slowest.times()
        # The host runs ahead of the GPU, so it counts only if it is the slower of the two.
        host = max(x.host_time + x.launching_time * (not cuda_graphs) for x in timelines)
        times[HOST] += max(host - slowest.clock, 0)  # type: ignore[assignment]
        self.seconds = {kind: time / 1e6 for kind, time in (+times).most_common()}
        self.step_seconds = max(host, slowest.clock) / 1e6
        self.flops = max(x.flops for x in timelines)
        self.bytes_sent = dict.fromkeys(mesh.names if mesh else (), 0)
        for axis, sent in (item for x in timelines for item in x.bytes_sent.items()):
            self.bytes_sent[axis] = max(self.bytes_sent.get(axis, 0), round(sent))

        curves = [(x, x.memory_curve()) for x in timelines]
        self._fullest, curve = max(curves, key=lambda x: max(sum(held) for _, held in x[1]))
        self.memory_curve = [(time / 1e6, dict(zip(KINDS, held))) for time, held in curve]
        peak = max(self.memory_curve, key=lambda point: sum(point[1].values()))
        self._peak_time, self.memory = peak
        self.peak_bytes = sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.hardware.gpu.memory_bytes

    def svg(self, path: str | os.PathLike[str] | None = None, title: str = "") -> str:
        """Draws the timeline and the memory curve, and with a `path` also writes them there."""
        heading, capacity = title or self._heading(), self.hardware.gpu.memory_bytes
        drawn = picture.draw(heading, self._slowest, self._fullest, capacity)
        if path is not None:
            Path(path).write_text(drawn, encoding="utf-8")
        return drawn

    def _repr_svg_(self) -> str:
        """Notebooks show this."""
        return self.svg()

    def __str__(self) -> str:
        return "\n".join([self._heading(), *self._memory_lines(), *self._time_lines()])

    __repr__ = __str__

    def _heading(self) -> str:
        gpu, per_node = self.hardware.gpu.name, self.hardware.ranks_per_node
        if self._mesh is None or len(self._mesh.ranks) == 1:
            return f"One step on one {gpu}"
        axes = " x ".join(f"{name}={n}" for name, n in zip(self._mesh.names, self._mesh.shape))
        return f"One step on {len(self._mesh.ranks):,} {gpu}s ({axes}), {per_node} to a node"

    def _memory_lines(self) -> Iterator[str]:
        capacity, peak = self.hardware.gpu.memory_bytes, self.peak_bytes
        phases = (x.name for x in self._fullest.phases if x.end / 1e6 >= self._peak_time)
        yield (
            f"memory: {in_bytes(peak)} of {in_bytes(capacity)} on rank {self._fullest.rank}, "
            f"at its peak in the {next(phases, 'backward')} pass"
        )
        for kind, nbytes in self.memory.items():
            most = max(held[kind] for _, held in self.memory_curve)
            later = f"  (at most {in_bytes(most)})" * (in_bytes(most) != in_bytes(nbytes))
            yield f"  {kind:<24}{in_bytes(nbytes):>10}{nbytes / peak:>6.0%}{later}"
        if not self.fits:
            kind = Counter(self.memory).most_common(1)[0][0]
            yield f"  It does not fit, by {in_bytes(peak - capacity)}."
            yield f"  Most goes to the {kind}: {_ADVICE[kind]}."

    def _time_lines(self) -> Iterator[str]:
        step, gpu = self.step_seconds, self.hardware.gpu
        dominant = f", dominated by {next(iter(self.seconds))}" if self.seconds else ""
        yield f"time: {in_seconds(step)} on rank {self._slowest.rank}{dominant}"
        for kind, seconds in self.seconds.items():
            yield f"  {kind:<24}{in_seconds(seconds):>10}{seconds / step:>6.0%}"
        share = self.flops / (step * 1e6 * gpu.tensor_core_flops * gpu.multiprocessors or 1)
        yield f"arithmetic: {self.flops / 1e12:,.4g} TFLOP a rank, {share:.0%} of the 16-bit peak"
        if sent := [f"{in_bytes(n)} over {axis}" for axis, n in self.bytes_sent.items() if n]:
            yield f"sent by a rank: {', '.join(sent)}"
            yield "Communication times are nominal. The ranks' programs cannot deadlock."
