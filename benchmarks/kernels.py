"""Times distfuse, torch.compile and a copy of the same bytes, and checks every result.

python benchmarks/kernels.py [--suites main ...] [--workloads softmax ...] [--jobs N] [--json FILE]
"""

import argparse
import functools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.in_turn import measured
from benchmarks.timing import REPEATS, DeviceTimer, copier, host_seconds
from benchmarks.training_kernels import TRAINING, adamw_inputs, define_adamw, eager_adamw
from benchmarks.workloads import WORKLOADS, Workload
from distfuse import FusionCache

Size = tuple[int, int]

SIZES = [(32768, 768), (16384, 4096), (2048, 65536), (4096, 50257)]
OTHER_SIZES = [  # no heuristic was tuned on these
    (12289, 3571),
    (30011, 1536),
    (389, 151936),
    (6151, 11008),
    (786433, 64),
    (393241, 128),
]
# A result may differ from eager PyTorch's by one rounding, plus 1e-4 of its mean magnitude.
RELATIVE_ERRORS = {torch.bfloat16: 2**-7, torch.float32: 1e-4}


@dataclass(frozen=True)
class Suite:
    sizes: Sequence[Size]
    dtype: torch.dtype = torch.bfloat16
    with_peer: bool = False
    symbolic_rows: bool = False
    repeats: int = REPEATS


SUITES = {
    "main": Suite(SIZES, with_peer=True),
    "symbolic": Suite(SIZES, symbolic_rows=True),
    "other_sizes": Suite(OTHER_SIZES),
    "float32": Suite(SIZES, torch.float32),
    "decoding": Suite([(1, 4096), (8, 4096), (64, 4096)], with_peer=True, repeats=101),
    "training": Suite([], with_peer=True),
}


@dataclass(frozen=True)
class Timing:
    """One case's times in seconds. `peer` is torch.compile's, if the suite runs it."""

    workload: str
    size: str
    copy: float
    distfuse: float
    peer: float | None
    first_call: float

    def __str__(self) -> str:
        shares = "".join(f"{self.copy / t:>15.2f}" for t in (self.distfuse, self.peer) if t)
        return f"{self.workload:<24}{self.size:>14}{self.copy * 1e6:>10.1f}{shares}"


Measurement = Callable[[DeviceTimer], Timing]


def check(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    for result, wanted in zip(results, expected, strict=True):
        error, typical = RELATIVE_ERRORS.get(wanted.dtype, 0), wanted.float().abs().mean().item()
        torch.testing.assert_close(result, wanted, rtol=error, atol=1e-4 * typical * bool(error))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 256  # The workloads share one function.
    return torch.compile(function, dynamic=False)


def first_call_seconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def prepare_workload(name: str, workload: Workload, size: Size, suite: Suite) -> Measurement:
    FusionCache.reset()  # Otherwise sizes that differ from the last case's would become symbolic.
    example = workload.make_inputs(*size, suite.dtype, "cuda")
    fd, theirs = workload.define(example), compiled(workload.eager)
    if suite.symbolic_rows:
        fd.execute(workload.make_inputs(size[0] // 2, size[1], suite.dtype, "cuda"))
    first_call = first_call_seconds(functools.partial(fd.execute, example))
    if suite.with_peer:
        theirs(*example)

    def measure(timer: DeviceTimer) -> Timing:
        inputs = workload.make_inputs(*size, suite.dtype, "cuda")  # All cases' would not fit.
        works = [lambda: fd.execute(inputs), *[lambda: theirs(*inputs)] * suite.with_peer]
        for work in works:
            results = work()
            check(results, workload.expected(inputs, results))
        copying = copier(sum(x.nbytes for x in (*inputs, *results)))
        copy, ours, *peer = timer.seconds(copying, *works, repeats=suite.repeats)
        label = "{}x{}".format(*size)
        return Timing(name, label, copy, ours, peer[0] if peer else None, first_call)

    return measure


def prepare_adamw(count: int = 100) -> Measurement:
    inputs = adamw_inputs(count, "cuda")
    peers, expected = ([x.clone() for x in inputs] for _ in range(2))
    fd, theirs = define_adamw(inputs), compiled(eager_adamw)
    first_call = first_call_seconds(lambda: fd.execute(inputs))
    theirs(*peers)
    eager_adamw(*expected)
    check(inputs + peers, expected * 2)

    def measure(timer: DeviceTimer) -> Timing:
        copying = copier(7 * sum(x.nbytes for x in inputs[1::4]))
        copy, ours, peer = timer.seconds(
            copying, lambda: fd.execute(inputs), lambda: theirs(*peers), lead=20
        )
        return Timing("adamw", f"{count} tensors", copy, ours, peer, first_call)

    return measure


def prepare_suite(name: str, suite: Suite) -> Iterator[Measurement]:
    """Compiles the cases of one workload that the suite has."""
    if not suite.sizes and name == "adamw":
        yield prepare_adamw()
    cases = {name: (w, suite.sizes) for name, w in WORKLOADS.items()} if suite.sizes else TRAINING
    if name in cases:
        workload, sizes = cases[name]
        for size in sizes:
            if workload.takes(size[1]):
                yield prepare_workload(name, workload, size, suite)
                torch.cuda.empty_cache()


def prepare(name: str, suites: Sequence[str]) -> Callable[[], list[tuple[str, Timing]]]:
    cases = [(suite, case) for suite in suites for case in prepare_suite(name, SUITES[suite])]

    def measure() -> list[tuple[str, Timing]]:
        timer = DeviceTimer()
        return [(suite, case(timer)) for suite, case in cases]

    return measure


def summary(timings: Sequence[Timing]) -> str:
    mean = statistics.geometric_mean
    text = f"{len(timings)} cases: {mean(t.copy / t.distfuse for t in timings):.3f} of copy speed"
    if speedups := [t.peer / t.distfuse for t in timings if t.peer]:
        text += f", {mean(speedups):.3f} times torch.compile's (at least {min(speedups):.2f})"
    return f"{text}; median first call {statistics.median(t.first_call for t in timings):.2f} s"


def host_times() -> str:
    workload = WORKLOADS["swiglu"]
    inputs = workload.make_inputs(8, 128, torch.bfloat16, "cuda")
    fd, peer = workload.define(inputs), compiled(workload.eager)
    check(fd.execute(inputs), peer(*inputs))
    calls = {
        "distfuse": lambda: fd.execute(inputs),
        "torch.compile": lambda: peer(*inputs),
        "one eager op": lambda: torch.mul(*inputs),
    }
    times = (f"{name} {host_seconds(call) * 1e6:.1f} us" for name, call in calls.items())
    return f"Host time of a warm one-kernel call: {', '.join(times)}"


def main() -> None:
    names = [*WORKLOADS, *TRAINING, "adamw"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads compile at once")
    parser.add_argument("--json", type=Path, help="where to save the times")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(f"{machine}\n{host_times()}")
    cases = [(name, arguments.suites) for name in arguments.workloads]
    results = list(measured(prepare, cases, arguments.jobs))
    report: dict[str, object] = {"machine": machine}
    for name in arguments.suites:
        print(f"\n{name:<24}{'M x N':>14}{'copy, us':>10}{'distfuse':>15}{'torch.compile':>15}")
        timings = [timing for result in results for suite, timing in result or () if suite == name]
        if timings:
            print(*timings, f"{name}, {summary(timings)}", sep="\n")
        report[name] = list(map(asdict, timings))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1))
    if None in results:
        sys.exit("Some workloads failed, and the means leave them out.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["DISTFUSE_CACHE_DIR"] = empty  # so that first calls compile
        main()
