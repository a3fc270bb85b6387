"""A definition as plain data: one `Record` for each call, in order.

The recorder makes records. They are traced into graphs, printed as Python, and saved in cache
files.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from distfuse.ir.dtypes import DType, Number
from distfuse.ir.graph import Origin
from distfuse.ir.placement import Sharding


@dataclass(frozen=True, slots=True)
class Ref:
    """Refers to a result of an earlier record. Results of all kinds share one numbering."""

    kind: str  # "T" for a tensor, "S" for a scalar, "V" for a vector of scalars
    index: int
    name: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"{self.kind}{self.index}")

    def __str__(self) -> str:
        return self.name


Argument: TypeAlias = "Ref | Number | DType | Sharding | tuple[Argument, ...] | None"


class RecordResult(NamedTuple):
    ref: Ref
    size: int  # the number of a tensor's axes, or of a vector's entries


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """One call, such as "ops.add", with an argument for each parameter, defaults included."""

    name: str
    arguments: dict[str, Argument]
    results: tuple[RecordResult, ...]
    origin: Origin


def canonical(argument: Argument) -> str:
    """Returns text that is equal only for equal arguments.

    Cache files hold keys that are made from it, so it must never change.
    """
    match argument:
        case tuple():
            return f"[{','.join(map(canonical, argument))}]"
        case DType():
            return str(argument.torch)
        case Sharding(mesh):
            return ascii((mesh.ranks, mesh.shape, mesh.names, argument.entries))
    return str(argument)
