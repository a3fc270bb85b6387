"""A fuzz case: a program with its inputs, as plain data whose `repr` is Python that rebuilds it.

`generator` makes cases, `checking` runs them, and `shrinking` reduces those that fail.
"""

from dataclasses import MISSING, dataclass, field, fields

import torch


class CompactRepr:
    def __repr__(self):
        values = ((f, getattr(self, f.name)) for f in fields(self))
        shown = (
            repr(x) if f.default is MISSING else f"{f.name}={x!r}"
            for f, x in values
            if x != f.default
        )
        return f"{type(self).__name__}({', '.join(shown)})"


data = dataclass(frozen=True, repr=False)


@data
class Ref(CompactRepr):
    """One result of the input or op call that has this name."""

    name: str
    result: int = 0


@data
class Size(CompactRepr):
    """The product of some of a tensor's sizes, taken at run time."""

    of: Ref
    dims: tuple[int, ...]


@data
class ShardingSpec(CompactRepr):
    """A mesh as nested lists of ranks, and for each tensor axis the mesh axes that shard it."""

    mesh: list
    mesh_axes: list[list[int]]


@data
class TensorInput(CompactRepr):
    """A tensor input. `shapes` and `highs` have an entry for each call."""

    dtype: torch.dtype
    shapes: list[tuple[int, ...]]
    seed: int
    kind: str = "normal"  # how `inputs` fills it
    highs: list[int] | None = None  # the size of the axis that it indexes
    strided: bool = False
    static: bool = False
    sharding: ShardingSpec | None = None
    shares: str | None = None  # the input whose memory it overlaps


@data
class ScalarInput(CompactRepr):
    """A scalar input, with a value for each call."""

    values: list


@data
class OpCall(CompactRepr):
    """A call of `fd.ops.<op>`."""

    op: str
    args: tuple
    options: dict | None = None


@data
class Output(CompactRepr):
    of: Ref
    order: list[int] | None = None
    into: str | None = None  # the input that it overwrites


@dataclass(frozen=True)
class Case:
    nodes: dict[str, TensorInput | ScalarInput | OpCall]
    outputs: list[Output]
    calls: list[int]
    ranks: int | None = None
    differentiates: bool = False
    multiprocessors: int | None = None  # A small GPU fills up at small sizes.
    environment: dict[str, str] = field(default_factory=dict)

    def named(self, *kinds):
        return {name: node for name, node in self.nodes.items() if isinstance(node, kinds)}

    def script(self, device):
        nodes = "".join(f"        {name!r}: {node!r},\n" for name, node in self.nodes.items())
        rest = "".join(f"    {f.name}={getattr(self, f.name)!r},\n" for f in fields(self)[1:])
        return (
            "from math import inf, nan\n\nimport torch\n\n"
            "from tests.fuzz.cases import *\nfrom tests.fuzz.checking import check\n\n"
            f"case = Case(\n    {{\n{nodes}    }},\n{rest})\ncheck(case, {str(device)!r})\n"
        )


def mapped(function, argument):
    """Applies `function` to each leaf of nested lists and tuples."""
    if isinstance(argument, list | tuple):
        return type(argument)(mapped(function, entry) for entry in argument)
    return function(argument)


def names_in(argument):
    if isinstance(argument, list | tuple):
        return {name for entry in argument for name in names_in(entry)}
    argument = argument.of if isinstance(argument, Size) else argument
    return {argument.name} if isinstance(argument, Ref) else set()
