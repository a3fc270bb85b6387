"""A definition as plain data: the calls that made it, in order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from distfuse.ir.dtypes import DType, Number
from distfuse.ir.graph import Origin
from distfuse.ir.placement import Sharding


@dataclass(frozen=True, slots=True)
class Ref:
    """The result of an earlier record."""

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
    size: int  # a tensor's axes, or a vector's entries


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    name: str
    arguments: dict[str, Argument]
    results: tuple[RecordResult, ...]
    origin: Origin


def canonical(argument: Argument) -> str:
    """Text that is equal for equal arguments alone. Files hold keys made of it, so it is fixed."""
    match argument:
        case tuple():
            return f"[{','.join(map(canonical, argument))}]"
        case DType():
            return str(argument.torch)
        case Sharding(mesh):
            return ascii((mesh.ranks, mesh.shape, mesh.names, argument.entries))
    return str(argument)
