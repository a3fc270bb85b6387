"""Runs a case under test and in eager PyTorch, and gives the outcome that all ranks agree on."""

import enum
import traceback
import warnings
from dataclasses import dataclass

import torch

import distfuse as df
from tests.fuzz.models.comparing import first_difference, first_implausible_draw
from tests.fuzz.models.script import Script


class Outcome(enum.IntEnum):
    """The job's outcome is the greatest of its ranks'."""

    PASS = 0
    REFUSAL = 1  # a DistfuseError
    CRASH = 2  # any other exception
    DIFFERENCE = 3  # a silent one, even if an exception followed
    INVALID = 4  # Eager raises too, which is a fault of the fuzzer.


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    summary: str = ""
    details: str = ""


def parallelized(script):
    case, model = script.case, script.build(script.case.on_meta)
    mesh = df.DeviceMesh(case.mesh, names=("a", "b")[: torch.tensor(case.mesh).ndim])

    def shardings(specs, names):
        """Shrinking may have removed what a name refers to."""
        return {name: mesh.sharding(*spec) for name, spec in specs.items() if name in names}

    named = dict(model.named_parameters())
    parameters, inputs = shardings(case.parameters, named), shardings(case.inputs, case.inputs)
    activations = shardings(case.activations, dict(model.named_modules()))
    if not (parameters or inputs or activations):  # Some sharding has to name the mesh.
        parameters = {name: mesh.sharding(*[None] * p.ndim) for name, p in named.items()}
    df.parallelize(
        model, parameters, inputs=inputs, activations=activations, fully_shard=case.fully_shard
    )
    if case.distributes_inputs:
        script.distribute = lambda arguments: {
            name: df.distribute(x, inputs[name]) if name in inputs and x is not None else x
            for name, x in arguments.items()
        }


def compiled(script):
    script.build().compile(backend="distfuse")


def reseeded(script):
    """Eager PyTorch with other random numbers, as ours are."""
    script.build()
    torch.manual_seed(script.case.seed + 1)


# The last two tell a fault of `parallelize` from one of Dynamo or of the fuzzer.
SUBJECTS = {"parallelize": parallelized, "compile": compiled, "eager": reseeded}


def check(case, device, prepare=parallelized):
    """Returns this rank's verdict."""
    torch.compiler.reset()  # A case must not depend on those before it.
    without_tf32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with warnings.catch_warnings(action="ignore"), without_tf32:
        eager = Script(case, device).run()
        if eager.error:
            return _failed(Outcome.INVALID, eager)
        ours = Script(case, device).run(prepare)
        rounded = Script(case, device, replays=ours).run() if eager.draws else eager
        exact = Script(case, device, torch.float64, replays=ours).run()
    if difference := first_implausible_draw(ours, eager) or first_difference(ours, rounded, exact):
        return Verdict(Outcome.DIFFERENCE, difference)
    if ours.error:
        is_refusal = isinstance(ours.error, df.DistfuseError)
        return _failed(Outcome.REFUSAL if is_refusal else Outcome.CRASH, ours)
    for reference in (rounded, exact):
        if reference.error:
            return _failed(Outcome.INVALID, reference)
    return Verdict(Outcome.PASS)


def _failed(outcome, script):
    error = script.error
    summary = f"{script.place}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return Verdict(outcome, summary, "".join(traceback.format_exception(error)))


def from_all_ranks(text, length=400):
    """Returns every rank's text. If the ranks have fallen out of step, this ends the job."""
    communicator = df.Communicator.instance()
    own = torch.tensor([[*text.encode()[:length].ljust(length)]], device=communicator.device)
    rows = df.DeviceMesh(range(communicator.size()), names=["all"]).sharding("all", None)
    texts = df.from_local(own, rows).full_tensor().tolist()
    return [bytes(x).decode(errors="ignore").rstrip() for x in texts]


def agreed(verdict):
    """Returns the worst of the ranks' verdicts. Only a rank that had it keeps the details."""
    texts = from_all_ranks(f"{verdict.outcome:d}{verdict.summary}")
    rank = max(range(len(texts)), key=lambda rank: texts[rank][0])
    outcome = Outcome(int(texts[rank][0]))
    if outcome == verdict.outcome:
        return verdict
    return Verdict(outcome, f"on rank {rank}, {texts[rank][1:]}")
