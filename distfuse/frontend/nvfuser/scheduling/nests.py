"""A tensor's loops, as a nest for the lowering."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distfuse.codegen.schedule import Axis, Binding, Loop, Merge, Nest, Split
from distfuse.frontend.nvfuser.scheduling.parts import (
    Merged,
    Part,
    Piece,
    Root,
    is_broadcast,
    lineage,
)


def nest_of(
    roots: Sequence[Root], loops: Mapping[Part, Binding], launch: Mapping[Binding, int]
) -> Nest:
    """Its loops keep their positions. A loop with fewer iterations than `launch` has is padded."""
    axes: dict[Part, Axis] = {root: Axis(f"i{root.dim}", root.extent) for root in roots}
    steps: list[Split | Merge] = []
    made = dict.fromkeys(part for loop in loops for part in lineage(loop))
    for part in (part for part in made if part not in axes):
        steps += _make(part, axes)
    own, idle = [], [Loop(axes[root]) for root in roots if root not in made]
    for part, binding in loops.items():
        axis = axes[part]
        if is_broadcast(part):  # every thread computes it, and one stores it
            binding = Binding.SERIAL
        elif launch.get(binding, part.extent) != part.extent:
            steps.append(pad := Split(axis, Axis(f"{axis}o", 1), Axis(f"{axis}p", launch[binding])))
            axis = pad.inner
            idle.append(Loop(pad.outer))
        own.append(Loop(axis, binding))
    end = len(own) - any(loop.binding is Binding.VECTOR for loop in own[-1:])
    return Nest(tuple(axes[root] for root in roots), tuple(steps), (*own[:end], *idle, *own[end:]))


def _make(part: Part, axes: dict[Part, Axis]) -> list[Split | Merge]:
    def add(part: Part, name: str) -> Axis:
        return axes.setdefault(part, Axis(name, 1 if is_broadcast(part) else part.extent))

    if isinstance(part, Merged):
        outer, inner = axes[part.outer], axes[part.inner]
        axes[part] = Axis(f"{outer}_{inner}", outer.extent * inner.extent)
        return [Merge(axes[part], outer, inner)]
    assert isinstance(part, Piece)
    whole = axes[part.whole]
    halves = (add(replace(part, is_inner=x == "i"), f"{whole}{x}") for x in "oi")
    return [Split(whole, *halves)]
