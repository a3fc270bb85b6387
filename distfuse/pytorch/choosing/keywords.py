"""Spells a choice as `parallelize`'s keyword arguments, with few patterns."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from distfuse.ir.placement import Sharding
from distfuse.pytorch.choosing.blocks import Blocks, Group
from distfuse.pytorch.parallel.wildcards import as_patterns
from distfuse.runtime.tensor.device_mesh import DeviceMesh


class Keywords(dict[str, Any]):
    """A dictionary that prints as the Python which makes it again, given a `mesh` and `torch`."""

    def __repr__(self) -> str:
        return "\n".join(["dict(", *(f"    {line}" for line in self._lines()), ")"])

    def _lines(self) -> Iterator[str]:
        for option, value in self.items():
            if isinstance(value, dict) and value:
                yield f"{option}={{"
                yield from (f"    {pattern!r}: {_spelled(x)}," for pattern, x in value.items())
                yield "},"
            else:
                yield f"{option}={value!r},"


def _spelled(x: object) -> str:
    return (
        f"mesh.sharding({', '.join(map(repr, x.entries))})" if isinstance(x, Sharding) else repr(x)
    )


@dataclass(frozen=True)
class Choice:
    """A layout without its recomputation, which holds for any number of equal blocks."""

    mesh: DeviceMesh
    parameters: tuple[tuple[str, Sharding], ...]  # the sharded ones, by `Blocks.first_name`
    inputs: tuple[tuple[str, Sharding], ...]
    outputs: tuple[tuple[Group, Sharding], ...]
    fully_shard: str | None

    def keywords(self, blocks: Blocks, recomputed: Collection[nn.Module]) -> Keywords:
        """Names the parameters and blocks that the model has now."""
        parameters, outputs, present = dict(self.parameters), dict(self.outputs), blocks.present()
        named = blocks.model.named_parameters(remove_duplicate=False)
        firsts = {name: blocks.first_name[x] for name, x in named}
        sharded = {name: parameters[x] for name, x in firsts.items() if x in parameters}
        groups = {name: blocks.group_of[x] for name, x in present.items()}
        annotated = {name: outputs[x] for name, x in groups.items() if x in outputs}
        repeated = {name: True for name, x in present.items() if x in recomputed}
        return Keywords(
            shardings=as_patterns(sharded, firsts),
            inputs=dict(self.inputs),
            activations=as_patterns(annotated, _outside(blocks.model, annotated)),
            fully_shard=self.fully_shard,
            recompute=[*as_patterns(repeated, _outside(blocks.model, repeated))],
        )


def _outside(model: nn.Module, names: Collection[str]) -> list[str]:
    """`parallelize` ignores what a pattern matches inside another of its matches."""
    inner = tuple(f"{name}." for name in names)
    return [name for name, _ in model.named_modules() if not name.startswith(inner)]
