"""Times the host's work before a kernel runs: long definitions, large meshes, and new sizes.

python -m benchmarks.planning
"""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import WORKLOADS
from distfuse import DeviceMesh, FusionCache, FusionDefinition, Tensor
from examples import transformer_block as block

Step = Callable[[Any, Tensor, Tensor], tuple[Tensor, int]]  # a new x, and how many ops that took


def chain(ops: Any, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    return ops.tanh(x * y + 0.5), 3


def norms(ops: Any, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    return x * ops.rsqrt(ops.sum(x * x, [1], keepdim=True)) + y, 5


def distinct_norms(ops: Any, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    """Each norm has its own epsilon, so that no two kernels are the same."""
    return x * ops.rsqrt(ops.sum(x * x, [1], keepdim=True) + 1e-9 * x.index) + y, 6


def layers(ops: Any, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    h = ops.permute(ops.linear(x, y), [1, 0])
    return ops.tanh(h - ops.max(h, [1], keepdim=True)) + x, 6


def new_random_dag() -> Step:
    """Makes a step of random pointwise ops, whose second operand is any earlier value."""
    choose, values = random.Random(0).choice, list[Tensor]()

    def random_dag(ops: Any, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
        values.append(x)
        joined = choose([ops.add, ops.mul, ops.sub, ops.maximum])(x, choose(values))
        return choose([ops.tanh, ops.exp, ops.abs, ops.sin])(joined), 2

    return random_dag


def plan_seconds(step: Step, length: int) -> tuple[float, float]:
    """Returns the times to record about `length` ops, and to plan them down to CUDA source."""
    start = time.process_time()
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        while length > 0:
            x, count = step(fd.ops, x, y)
            length -= count
        fd.add_output(x)
    recorded = time.process_time()
    fd.explain([torch.empty(256, 256, device="meta")] * 2)
    return recorded - start, time.process_time() - recorded


def layer_seconds(dp: int, tp: int = 8) -> float:
    """Returns the time to make the mesh, and to record and plan a Llama-70B layer on it."""
    c = block.Config(dp, 8192, heads=64, head_width=128, mlp_width=28672, dtype=torch.bfloat16)
    with torch.device("meta"):
        inputs = [*block.make_inputs(c).values()]
    times = []
    for _ in range(5):
        FusionCache.reset()
        start = time.process_time()
        mesh = DeviceMesh(torch.arange(dp * tp).view(dp, tp), ("dp", "tp"))
        block.define_block(c, mesh).explain(inputs)
        times.append(time.process_time() - start)
    return statistics.median(times)


def new_length_seconds(device: str) -> float:
    """The median host time of a LayerNorm call whose length is new, but fits a plan."""
    workload = WORKLOADS["layer_norm"]
    calls = [workload.make_inputs(4, length, torch.float32, device) for length in range(2, 513)]
    fd, times = workload.define(calls[0]), []
    for inputs in calls:
        start = time.perf_counter()
        fd.execute(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    for length in (1000, 10_000):
        for step in (chain, norms, distinct_norms, layers, new_random_dag()):
            recording, planning = plan_seconds(step, length)
            times = f"recorded in {recording:.2f} s, planned in {planning:.2f} s"
            print(f"{step.__name__:<15}{length:>6} ops: {times}")
    for dp in (1, 512):
        print(f"A Llama-70B layer on {8 * dp} ranks: planned in {layer_seconds(dp):.2f} s")
    if torch.cuda.is_available():
        print(f"A new length that fits a plan: {new_length_seconds('cuda') * 1e6:.0f} us")


if __name__ == "__main__":
    main()
