"""Prints records as the Python function that would record them again.

That is a definition's `repr`, and the body of a repro script (`inspect/repro.py`).
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence

from distfuse.frontend.data_type import DataType
from distfuse.frontend.trace.records import Argument, Record, Ref
from distfuse.frontend.trace.registry import overload_of
from distfuse.ir.dtypes import DType
from distfuse.ir.placement import Sharding

MAX_LENGTH = 100_000  # records, unless the definition asks for more


def function_name(fusion_id: int | None) -> str:
    return "distfuse_incomplete_fusion" if fusion_id is None else f"distfuse_fusion_id{fusion_id}"


def function(records: Sequence[Record], fusion_id: int | None) -> str:
    body = "".join(f"    {line}\n" for line in [*map(statement, records)] or ["pass"])
    return f"\ndef {function_name(fusion_id)}(fd : FusionDefinition) -> None :\n{body}"


def statement(record: Record) -> str:
    results = ", ".join(str(result.ref) for result in record.results)
    if results and overload_of(record.name, record.arguments).packing is list:
        results = f"[{results}]"
    return (f"{results} = " if results else "") + call(record.name, record.arguments)


def call(name: str, arguments: Mapping[str, Argument]) -> str:
    """Prints a call with its leading handles by position, and its other arguments by keyword."""
    parameters = overload_of(name, arguments).signature.parameters
    parts: list[str] = []
    by_position = True
    for parameter, argument in arguments.items():
        kind = parameters[parameter].kind
        by_position &= kind is inspect.Parameter.POSITIONAL_ONLY or (
            isinstance(argument, Ref) and kind is not inspect.Parameter.KEYWORD_ONLY
        )
        if parameter == "sharding" and argument is None:
            continue
        text = (
            repr(DataType.Null) if parameter == "dtype" and argument is None else literal(argument)
        )
        parts.append(text if by_position else f"{parameter}={text}")
    return f"fd.{name}({', '.join(parts)})"


def literal(argument: Argument) -> str:
    match argument:
        case tuple():
            return f"[{', '.join(map(literal, argument))}]"
        case float() if not math.isfinite(argument):
            return f'float("{argument}")'
        case complex():
            return f"complex({literal(argument.real)}, {literal(argument.imag)})"
        case DType():
            return repr(DataType(argument))
        case Sharding():
            return f"{argument.mesh!r}.sharding({', '.join(map(repr, argument.entries))})"
    return str(argument)
