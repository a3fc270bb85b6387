"""Times distfuse, torch.compile and a copy of the same bytes, and checks every result.

python -m benchmarks.kernels [--workloads softmax ...] [--sizes 32768x768 ...]
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.timing import DeviceTimer, host_seconds
from benchmarks.workloads import WORKLOADS, Workload

SIZES = ["32768x768", "16384x4096"]
# A result may differ from eager PyTorch's by one rounding, and by a little of the typical value.
RELATIVE_ERRORS = {torch.bfloat16: 2**-7, torch.float32: 1e-4}


def check(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    for result, wanted in zip(results, expected, strict=True):
        typical = wanted.float().abs().mean().item()
        torch.testing.assert_close(
            result, wanted, rtol=RELATIVE_ERRORS[wanted.dtype], atol=1e-4 * typical
        )


def compiled(workload: Workload) -> Callable[..., list[torch.Tensor]]:
    torch.compiler.reset()  # every workload goes through the same function
    return torch.compile(workload.eager, dynamic=False)


def shares_of_copy(
    timer: DeviceTimer, workload: Workload, inputs: list[torch.Tensor]
) -> tuple[float, float, float]:
    """The copy's time, then distfuse's and torch.compile's speed as shares of its speed."""
    fd, peer, expected = workload.define(inputs), compiled(workload), workload.eager(*inputs)
    check(fd.execute(inputs), expected)
    check(peer(*inputs), expected)
    copy = timer.copy_seconds(sum(x.nbytes for x in (*inputs, *expected)))
    return (
        copy,
        copy / timer.seconds(lambda: fd.execute(inputs)),
        copy / timer.seconds(lambda: peer(*inputs)),
    )


def report_host_times() -> None:
    workload = WORKLOADS["swiglu"]
    inputs = workload.make_inputs(8, 128, torch.bfloat16, "cuda")
    fd, peer = workload.define(inputs), compiled(workload)
    check(fd.execute(inputs), peer(*inputs))
    calls = {
        "distfuse": lambda: fd.execute(inputs),
        "torch.compile": lambda: peer(*inputs),
        "one eager op": lambda: torch.mul(*inputs),
    }
    times = (f"{name} {host_seconds(call) * 1e6:.1f} us" for name, call in calls.items())
    print(f"Host time of a warm one-kernel call: {', '.join(times)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sizes", nargs="+", default=SIZES, metavar="MxN")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.dtype}")
    print(f"{'workload':<22}{'M x N':>14}{'copy, us':>10}{'distfuse':>10}{'torch.compile':>15}")
    timer, shares = DeviceTimer(), []
    for name in arguments.workloads:
        for size in arguments.sizes:
            rows, columns = map(int, size.split("x"))
            inputs = WORKLOADS[name].make_inputs(
                rows, columns, getattr(torch, arguments.dtype), "cuda"
            )
            copy, ours, theirs = shares_of_copy(timer, WORKLOADS[name], inputs)
            shares.append((ours, theirs))
            print(
                f"{name:<22}{size:>14}{copy * 1e6:>10.1f}{ours:>10.2f}{theirs:>15.2f}", flush=True
            )
    ours, theirs = map(statistics.geometric_mean, zip(*shares))
    print(f"{'geometric mean':<46}{ours:>10.2f}{theirs:>15.2f}")
    report_host_times()


if __name__ == "__main__":
    main()
