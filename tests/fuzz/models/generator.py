"""Makes the case of a seed, for a job of a given size. Only its shardings depend on that size.

Every capture costs about a second, so a case has few blocks and few kinds of step.
"""

import inspect
import random
import warnings
from dataclasses import replace

import torch

from tests.fuzz.models.blocks import BLOCKS, HABITS, LAYERS
from tests.fuzz.models.blocks.block import Block, RandomBlock
from tests.fuzz.models.cases import Case, Edit, Step
from tests.fuzz.models.composed import MODELS
from tests.fuzz.models.edits import EDITS
from tests.fuzz.models.script import OPTIMIZERS, Script, tensors_in

TRANSFORMERS_SHARE = 0.05
MODES = (
    *("eval", "no_grad", "validation", "inference_mode", "autocast", "autocast"),
    *("accumulation", "no_sync", "no_sync", "two_calls", "two_backward_passes"),
    *("no_backward_pass", "functional_gradients", "weight_penalty", "submodule", "submodule"),
)
# Every later step would inherit bfloat16's errors, or tensors that autograd refuses.
LAST_MODES = ("autocast", "inference_mode")


def generate(seed, ranks, transformers_share=TRANSFORMERS_SHARE):
    rng = random.Random(seed)
    choose = _transformer if rng.random() < transformers_share else _composed
    model, options, blocks, steps = choose(rng)
    case = Case(seed, model, options, blocks, rng.choice([*OPTIMIZERS]), steps, [], {}, {}, {})
    script = Script(case, "cpu")
    with warnings.catch_warnings(action="ignore"):
        parameters = {name: p.ndim for name, p in script.build().named_parameters()}
        can_be_on_meta = not _has_plain_tensors(script.model)
        inputs, activations = _probe(script)
    case = replace(case, steps=_with_edits(rng, steps, [*parameters]))
    case = replace(case, on_meta=rng.random() < 0.03 and can_be_on_meta)
    return _with_shardings(rng, case, ranks, parameters, inputs, activations)


def _composed(rng):
    blocks = rng.sample([*HABITS], rng.choice([1, 1, 1, 2]))
    if all(issubclass(HABITS[name], RandomBlock) for name in blocks):
        del blocks[1:]  # One's seed would decide whether the other's draws repeat.
    if rng.random() < 0.4:
        blocks.append(rng.choice([name for name in LAYERS if name != "Identity"]))
    rng.shuffle(blocks)
    model = rng.choice([*MODELS, *["Features", "InputGradient"] * 2])
    options = {"width": rng.choice([4, 6, 8]), "loops": rng.random() < 0.5}
    modes = [x for x in MODES if not any(x in BLOCKS[name].excludes for name in blocks)]
    changes = model in ("OptionalArguments", "SameArgumentTwice", "OverlappingArguments") or any(
        BLOCKS[name].change is not Block.change for name in blocks
    )
    return (
        model,
        options,
        tuple(blocks),
        _steps(rng, modes, changes, rng.choice([0, 1, 1, 1, 1, 2])),
    )


def _transformer(rng):
    from tests.fuzz.models import families  # transformers takes seconds to import

    while not families.is_installed(model := rng.choice([*families.FAMILIES])):
        pass
    family = families.FAMILIES[model]
    options = {name: rng.choice(values) for name, values in family.choices.items()}
    options |= {"padded": rng.random() < 0.5, "checkpoints": rng.random() < 0.15}
    modes = [x for x in MODES if x not in family.excludes]
    if families.generates(model) and rng.random() < 0.25:
        step = Step(rng.randint(1, 4), rng.randint(3, 7))
        return model, options, (), (step, replace(step, mode="generate"))
    changes = rng.random() < 0.3
    return model, options, (), _steps(rng, modes, changes, int(not changes))


def _steps(rng, modes, changes, surprises):
    """One thing happens at a time, or a capture made for a new shape would hide a stale one."""
    events = [rng.choice(["shape", "mode"]) for _ in range(surprises)]
    events += ["change"] * changes * rng.choice([1, 1, 1, 2])
    events += ["nothing"] * max(2 - len(events), rng.random() < 0.3)
    rng.shuffle(events)
    usual = Step(rng.choice([1, 2, 3, 4, 4, 5, 6]), rng.randint(3, 7))
    steps, last = [usual], []
    for event in events:
        if event == "shape":
            for _ in range(rng.choice([1, 2])):  # The second should find symbolic sizes.
                rows = rng.randint(1, 6) if rng.random() < 0.4 else usual.rows
                steps.append(usual := Step(rows, rng.randint(2, 9)))
        elif event == "mode":
            step = replace(usual, mode=rng.choice(modes))
            if step.mode in LAST_MODES:
                last = [step]
            else:
                steps.append(step)
        else:
            steps.append(replace(usual, changes=event == "change"))
    return tuple(replace(step, inspects=rng.random() < 0.5) for step in steps + last)


def _with_edits(rng, steps, parameters):
    """A later step follows each edit, and so shows whether the model has noticed it."""
    steps = [*steps]
    for name in rng.sample([*EDITS], rng.choice([0, 1, 1, 2])):
        k = rng.randrange(len(steps) - 1)
        steps[k] = replace(steps[k], edits=(*steps[k].edits, Edit(name, rng.choice(parameters))))
    return tuple(steps)


def _has_plain_tensors(model):
    return any(isinstance(x, torch.Tensor) for m in model.modules() for x in vars(m).values())


def _probe(script):
    """Calls the model. Returns the number of axes of each argument and each submodule's result."""
    results = {}
    for name, module in script.model.named_modules():

        def note(module, args, result, name=name):
            results.setdefault(name, set()).add(next((x.ndim for x in tensors_in(result)), 0))

        if name:
            module.register_forward_hook(note)
    arguments = script.driver.arguments(script, script.case.steps[0])
    inputs = {name: x.ndim for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    with torch.no_grad():
        script.model.eval()(**arguments)
    declared = inspect.signature(script.model.forward).parameters
    return (
        {name: ndim for name, ndim in inputs.items() if name in declared},
        {name: ndim for name, (ndim, *others) in results.items() if ndim and not others},
    )


def _with_shardings(rng, case, ranks, parameters, inputs, activations):
    shapes = [(ranks,)] * 3 + [(1, ranks), (ranks, 1)] + [(2, ranks // 2)] * 6 * (ranks == 4)
    mesh = torch.arange(ranks).view(rng.choice(shapes))
    mesh = mesh.t() if rng.random() < 0.3 else mesh  # DTensor needs ranks that rise along an axis.
    axes = ("a", "b")[: mesh.ndim]

    def sharding(ndim):
        entries = [()] * ndim
        for axis in rng.sample(axes, rng.randint(1, len(axes))):
            entries[rng.randrange(ndim)] += (axis,)
        return tuple(x[0] if len(x) == 1 else x or None for x in entries)

    def some(ndims, share):
        return {name: sharding(n) for name, n in ndims.items() if n and rng.random() < share}

    by_rows = {name: ("a", *[None] * (n - 1)) for name, n in inputs.items()}
    model = MODELS.get(case.model)
    is_read_only = not (model and model.writes_arguments)
    can_distribute = is_read_only and case.model not in ("InputGradient", "Recurrent")
    return replace(
        case,
        mesh=mesh.tolist(),
        parameters=some(parameters, rng.choice([0, 0.5, 0.5, 1])),
        inputs=by_rows if rng.random() < 0.5 else some(inputs, 0.6),
        activations=some(activations, rng.choice([0, 1, 2]) / max(len(activations), 2)),
        fully_shard=rng.choice(axes) if rng.random() < 0.35 else None,
        distributes_inputs=can_distribute and rng.random() < 0.15,
    )
