"""Makes a failing case as small as it can be while it fails in the same way."""

import re
import time
from dataclasses import replace

from tests.fuzz.cases import OpCall, Output, Ref, ScalarInput, TensorInput, names_in
from tests.fuzz.checking import check
from tests.fuzz.generator import pruned
from tests.fuzz.reference import Reference


def failure(case, device):
    try:
        check(case, device)
    except Exception as error:
        return error
    return None


def shrink(case, device, error, seconds=60):
    """Returns the smallest failing case that it finds in time, and that case's error."""
    deadline, tried = time.monotonic() + seconds, set()
    while True:
        for candidate in map(pruned, _simpler(case)):
            if time.monotonic() > deadline:
                return case, error
            if (script := candidate.script(device)) in tried or candidate == case:
                continue
            tried.add(script)
            if (found := failure(candidate, device)) and _kind(found) == _kind(error):
                case, error = candidate, found
                break
        else:
            return case, error


def _kind(error):
    """Identifies a failure apart from numbers, shapes and names, which shrinking changes."""
    subject, _, complaint = str(error).partition(": ")
    return type(error), subject.startswith("gradient"), re.findall(r"[a-z]{3,}", complaint)[:2]


def _simpler(case):
    yield replace(case, differentiates=False)
    yield from (replace(case, outputs=[output]) for output in case.outputs)
    yield from (replace(case, calls=[call]) for call in case.calls)
    steps = case.named(OpCall)
    yield from (replace(case, outputs=[Output(Ref(name))]) for name in steps)
    for field in ("outputs", "calls"):
        if len(entries := getattr(case, field)) > 1:
            yield from (
                replace(case, **{field: [y for y in entries if y is not x]}) for x in entries
            )
    for name, step in reversed(steps.items()):
        yield from (_with(case, name, node) for node in _inputs_like(case, name))
        if step.op != "set":
            operands = (
                x for x in names_in(step.args) if not isinstance(case.nodes[x], ScalarInput)
            )
            yield from (_with(case, name, OpCall("set", (Ref(x),))) for x in sorted(operands))
    yield from (replace(case, multiprocessors=None), replace(case, environment={}))
    yield replace(case, outputs=[replace(x, order=None) for x in case.outputs])
    for name, spec in case.named(TensorInput).items():
        plain = {"strided": False, "static": False, "sharding": None, "shares": None}
        plain |= {} if spec.highs else {"kind": "normal"}
        yield from (_with(case, name, replace(spec, **{k: x})) for k, x in plain.items())
    yield from _with_smaller_sizes(case)


def _with(case, name, node):
    return replace(case, nodes=case.nodes | {name: node})


def _inputs_like(case, name):
    """Yields an input that could replace the result of an op call, if there is one."""
    results = []
    for call in range(max(case.calls) + 1):
        values = Reference(call)
        try:
            for other, node in case.nodes.items():
                values.add(other, node)
            results.append(values[Ref(name)])
        except Exception:  # Shrinking has kept valid only the calls that the case still makes.
            results.append(None)
    last = results[-1]
    if last is not None:
        yield TensorInput(last.dtype, [tuple((last if x is None else x).shape) for x in results], 0)


def _with_smaller_sizes(case):
    """Equal sizes change together, since the program may need them equal."""
    specs = case.named(TensorInput)
    sizes = {n for x in specs.values() for call in case.calls for n in x.shapes[call]}
    for size in sorted(sizes, reverse=True):
        for smaller in (n for n in sorted({2, 3, size // 2}) if 1 < n < size):

            def shrunk(numbers):
                return type(numbers)(smaller if n == size else n for n in numbers)  # noqa: B023

            changed = {
                name: replace(x, shapes=[*map(shrunk, x.shapes)], highs=x.highs and shrunk(x.highs))
                for name, x in specs.items()
            }
            yield replace(case, nodes=case.nodes | changed)
