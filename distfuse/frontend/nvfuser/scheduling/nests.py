"""Converts a tensor's loop axes and their bindings to the `Nest` of one stage, for `stages.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distfuse.codegen.schedule import Axis, Binding, Loop, Merge, Nest, Split
from distfuse.frontend.nvfuser.scheduling.iter_domain import (
    IterDomain,
    MergedAxis,
    RootAxis,
    SplitAxis,
    ancestors,
    is_broadcast,
)


def nest_of(
    roots: Sequence[RootAxis], loops: Mapping[IterDomain, Binding], launch: Mapping[Binding, int]
) -> Nest:
    """Builds the nest, with the loops in their given order.

    `launch` has the extent of each grid and block dimension. A loop with fewer iterations is
    padded.
    """
    axes: dict[IterDomain, Axis] = {root: Axis(f"i{root.dim}", root.extent) for root in roots}
    steps: list[Split | Merge] = []
    made = dict.fromkeys(domain for loop in loops for domain in ancestors(loop))
    for domain in (domain for domain in made if domain not in axes):
        steps += _make(domain, axes)
    own, idle = [], [Loop(axes[root]) for root in roots if root not in made]
    for domain, binding in loops.items():
        axis = axes[domain]
        if is_broadcast(domain):  # Every thread computes it, and one stores it.
            binding = Binding.SERIAL
        elif launch.get(binding, domain.extent) != domain.extent:
            steps.append(pad := Split(axis, Axis(f"{axis}o", 1), Axis(f"{axis}p", launch[binding])))
            axis = pad.inner
            idle.append(Loop(pad.outer))
        own.append(Loop(axis, binding))
    end = len(own) - any(loop.binding is Binding.VECTOR for loop in own[-1:])
    return Nest(tuple(axes[root] for root in roots), tuple(steps), (*own[:end], *idle, *own[end:]))


def _make(domain: IterDomain, axes: dict[IterDomain, Axis]) -> list[Split | Merge]:
    def add(domain: IterDomain, name: str) -> Axis:
        return axes.setdefault(domain, Axis(name, 1 if is_broadcast(domain) else domain.extent))

    if isinstance(domain, MergedAxis):
        outer, inner = axes[domain.outer], axes[domain.inner]
        axes[domain] = Axis(f"{outer}_{inner}", outer.extent * inner.extent)
        return [Merge(axes[domain], outer, inner)]
    assert isinstance(domain, SplitAxis)
    whole = axes[domain.whole]
    halves = (add(replace(domain, is_inner=x == "i"), f"{whole}{x}") for x in "oi")
    return [Split(whole, *halves)]
