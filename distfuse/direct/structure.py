"""Reduces records to a key that is equal for equal graphs, for `Fusion.__eq__` and the caches.

A value is named by a hash of its op and of its operands' names. So the order of independent ops
does not count, nor a scalar that nothing reads, nor whether a constant was defined before its use.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence, Set
from typing import cast

from distfuse.frontend.inspect.inspection import declares_input
from distfuse.frontend.ops import random
from distfuse.frontend.trace.records import Argument, Record, Ref, canonical
from distfuse.frontend.trace.registry import overload_of
from distfuse.ir.dtypes import Number, category_of, widest


def structure_of(records: Sequence[Record], unsigned: Set[Ref]) -> Hashable:
    names: dict[Ref, str] = {}
    # The calls whose order counts: those that declare inputs or outputs, or draw random numbers.
    in_order, writes = list[str](), 0

    def name(argument: Argument) -> str:
        if isinstance(argument, tuple):
            return f"[{','.join(map(name, argument))}]"
        return names[argument] if isinstance(argument, Ref) else canonical(argument)

    for record in records:
        if (number := _plain_number(record)) is not None:
            names[record.results[0].ref] = canonical(number)
            continue
        arguments = _in_full(record) if record.name == "define_tensor" else record.arguments
        # An op that follows a write may see it, if two arguments share their memory.
        call = f"{writes} {record.name} {[*arguments]} {name((*arguments.values(),))}"
        if declares_input(record) or record.name == "add_output" or _may_draw(record):
            call += f" {len(in_order)} {[ref in unsigned for ref, _ in record.results]}"
            in_order.append(call)
        writes += record.arguments.get("alias_input") is not None
        digest = hashlib.sha256(call.encode()).hexdigest()
        names |= {ref: f"{digest}.{k}" for k, (ref, _) in enumerate(record.results)}
    # A tensor that nothing reads still counts, because its op may refuse a call's sizes.
    return tuple(in_order), frozenset(x for ref, x in names.items() if ref.kind == "T")


def _plain_number(record: Record) -> Number | None:
    """The value of a constant that means the same as a Python number in its place."""
    if record.name != "define_scalar" or record.arguments.get("value") is None:
        return None
    value = cast(Number, record.arguments["value"])
    return value if record.arguments["dtype"] in (None, widest(category_of(value))) else None


def _in_full(record: Record) -> dict[str, Argument]:
    """Spells out the defaults in a tensor's layout."""
    shape = cast(tuple[int, ...], record.arguments["shape"])
    order = cast(tuple[int, ...], record.arguments["stride_order"])
    order = tuple(x % len(shape) for x in order) or tuple(reversed(range(len(shape))))
    if not isinstance(flags := record.arguments["contiguity"], tuple):
        slowest_first = sorted(zip(order, shape), reverse=True)
        flags = tuple(None if size == 1 else bool(flags) for _, size in slowest_first)
    return record.arguments | {"contiguity": flags, "stride_order": order}


def _may_draw(record: Record) -> bool:
    module = overload_of(record.name, record.arguments).function.__module__
    return module == random.__name__ or record.name == "direct.sdpfa_fwd"
