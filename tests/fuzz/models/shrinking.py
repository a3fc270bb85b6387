"""Drops habits, blocks, steps and shardings from a failing case while its outcome stays the same.

Every rank must call it, since every attempt is a run of the whole job.
"""

from dataclasses import replace


def shrink(case, verdict, judge, attempts=40):
    """`judge` gives the ranks' agreed verdict on a case. Returns the smallest case, and its own."""
    tried = set()
    while True:
        for candidate in _simpler(case):
            if candidate == case or repr(candidate) in tried or len(tried) >= attempts:
                continue
            tried.add(repr(candidate))
            if (found := judge(candidate)).outcome == verdict.outcome:
                case, verdict = candidate, found
                break
        else:
            return case, verdict


def _with(entries, index, *new):
    return (*entries[:index], *new, *entries[index + 1 :])


def _simpler(case):
    steps = case.steps
    if len(steps) > 1:
        yield from (replace(case, steps=_with(steps, k)) for k in reversed(range(len(steps))))
    if len({*case.blocks} - {"Identity"}) > 1:
        for k in range(len(case.blocks)):
            yield replace(case, blocks=_with(case.blocks, k, "Identity"))
    for k, step in enumerate(steps):
        plainer = [replace(step, edits=_with(step.edits, j)) for j in range(len(step.edits))]
        plainer += [replace(step, mode="train"), replace(step, changes=False)]
        yield from (replace(case, steps=_with(steps, k, x)) for x in plainer)
    plain = {"parameters": {}, "inputs": {}, "activations": {}, "fully_shard": None}
    plain |= {"distributes_inputs": False, "on_meta": False, "optimizer": "sgd"}
    yield from (replace(case, **{name: x}) for name, x in plain.items())
    if case.blocks:
        yield replace(
            case, model="Features", inputs={k: x for k, x in case.inputs.items() if k == "x"}
        )
    for name in case.parameters:
        yield replace(case, parameters={k: x for k, x in case.parameters.items() if k != name})
