"""A host program as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from distfuse.ir.expr import Int
from distfuse.ir.graph import Value, show_node
from distfuse.ir.guards import current
from distfuse.ir.ops.leaves import OFFSET, SEED, Input
from distfuse.plan import host_ir as h


def show(program: h.Program, *, bookkeeping: bool = True) -> str:
    """One line per step. Without `bookkeeping`, allocations, frees and waits are left out."""
    numbers = program.numbering()

    def name(value: Value) -> str:
        return f"%{numbers[value]}"

    shown = [
        s for s in program.steps if bookkeeping or not isinstance(s, h.Allocate | h.Free | h.Wait)
    ]
    lines = [f"{_declared([v], name)} = {_argument(v)}" for v in program.inputs]
    lines += (_show_step(step, name) for step in shown)
    lines += (
        f"return {name(o.value)}{f' in {o.sharding}' if o.sharding else ''}"
        for o in program.outputs
    )
    return "\n".join(lines)


def explain(program: h.Program) -> str:
    """The work that the program does, then its totals."""
    kinds = Counter(map(type, program.steps))
    collectives = [step for step in program.steps if isinstance(step, h.Communicate)]
    totals = (
        f"kernels: {kinds[h.Launch]}, library calls: {kinds[h.Call]}, "
        f"collectives: {len(collectives)} on {_bytes(sum(map(_payload, collectives)))}"
    )
    return f"{show(program, bookkeeping=False)}\n{totals}"


def _show_step(step: h.Step, name: Callable[[Value], str]) -> str:
    match step:
        case h.Allocate(value, layout):
            return f"{_declared([value], name)} = Allocate[strides={list(layout.strides)}]"
        case h.Alias(value, base, layout):
            offset = "" if layout.offset == 0 else f", offset={layout.offset}"
            alias = f"Alias[strides={list(layout.strides)}{offset}]"
            return f"{_declared([value], name)} = {alias}({name(base)})"
        case h.Free(value):
            return f"Free({name(value)})"
        case h.Launch(segment, kernel):
            arguments = ", ".join(map(name, segment.inputs))
            return f"{_declared(segment.outputs, name)} = Launch[{kernel.source.name}]({arguments})"
        case h.Call(node):
            return show_node(node, name)
        case h.Communicate(node):
            return f"{show_node(node, name)}  # {_bytes(_payload(step))}, for {node.origin}"
        case h.Wait(node):
            return f"Wait({name(node.results[0])})"


def _declared(values: Iterable[Value], name: Callable[[Value], str]) -> str:
    return ", ".join(f"{name(value)}: {value.type}" for value in values)


def _argument(value: Value) -> str:
    assert isinstance(value.node.op, Input)
    position = value.node.op.position
    return {SEED: "random seed", OFFSET: "random offset"}.get(position, f"argument {position}")


def _payload(step: h.Communicate) -> Int:
    """The larger of the local tensors that go in and come out."""
    return max((value.type.nbytes for value in h.touched(step)), key=current)


def _bytes(count: Int) -> str:
    return f"{count:,} bytes" if isinstance(count, int) else f"{count} bytes"
