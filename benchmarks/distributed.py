"""A tensor- and sequence-parallel Llama block: distfuse against DTensor, eager and compiled.

launch/mpirun.sh -np 8 python benchmarks/distributed.py [--heads 64 --mlp-width 28672]
torchrun --standalone --nproc-per-node 8 benchmarks/distributed.py
"""

import argparse
import dataclasses
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

import distfuse as df
from benchmarks.dtensor_block import parallel_block
from benchmarks.traffic import watch
from examples.transformer_block import TOLERANCES, Config, define_block, distributed, make_inputs

Step = Callable[[], Any]  # returns a DistributedTensor or a DTensor

DEFAULTS = {
    "cuda": Config(2, 512, 16, 128, 5632, torch.bfloat16),
    "cpu": Config(2, 64, 8, 32, 704, torch.float32),
}
SIZES = ("batch", "length", "heads", "head_width", "mlp_width")
WARM_UP, IN_A_ROW = 3, 5
OURS, EAGER, COMPILED = "distfuse", "DTensor", "DTensor, compiled"


def engines(c: Config, communicator: df.Communicator) -> dict[str, Step]:
    ranks = range(communicator.size())
    inputs = {name: x.to(communicator.device) for name, x in make_inputs(c).items()}
    mesh = df.DeviceMesh([list(ranks)], ("dp", "tp"))
    fd, shards = define_block(c, mesh), distributed(inputs, mesh, communicator.device)

    torch_mesh = df.DeviceMesh(ranks).to_torch()
    x = distribute_tensor(inputs["x"], torch_mesh, [Shard(1)], src_data_rank=None)
    block = parallel_block(c, inputs, torch_mesh)
    compiled = torch.compile(block, fullgraph=True, dynamic=False)
    return {
        OURS: lambda: fd.execute(shards)[0],
        EAGER: lambda: block(x),
        COMPILED: lambda: compiled(x),
    }


def from_all(x: Any) -> list[Any]:
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, x)
    return gathered


def host_seconds(step: Step, steps: int, communicator: df.Communicator) -> float:
    """Returns the host's time per step. A batch is too short to fill the GPU's queue."""
    times = []
    for _ in range(steps):
        communicator.barrier()
        start = time.perf_counter()
        for _ in range(IN_A_ROW):
            step()
        times.append((time.perf_counter() - start) / IN_A_ROW)
    return statistics.median(times)


def step_seconds(step: Step, steps: int, communicator: df.Communicator) -> float:
    communicator.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if communicator.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def largest_difference(steps: dict[str, Step]) -> float:
    """Returns the largest relative difference between two engines, or NaN if an output has one."""
    outputs = [step().full_tensor().cpu().double() for step in steps.values()]
    pairs = itertools.combinations(outputs, 2)
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def describe_machine(device: torch.device) -> str:
    if device.type != "cuda":
        return (
            "CPUs, over Gloo. The host also does the arithmetic and waits for collectives, so "
            "these times say nothing of GPUs."
        )
    properties = torch.cuda.get_device_properties(device)
    gpus = from_all(str(properties.uuid))
    text = f"{len(set(gpus))} x {properties.name}, over NCCL."
    if len(set(gpus)) < len(gpus):
        text += " Ranks share a GPU, so the step times mean nothing."
    return text


def parse(communicator: df.Communicator) -> tuple[Config, argparse.Namespace]:
    default = DEFAULTS[communicator.device.type]
    parser = argparse.ArgumentParser(description=__doc__)
    for name in SIZES:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=getattr(default, name))
    parser.add_argument("--steps", type=int, default=15, help="how many samples to time")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    c = dataclasses.replace(default, **{name: getattr(arguments, name) for name in SIZES})
    if min(getattr(arguments, name) for name in (*SIZES, "steps")) < 1:
        parser.error("sizes and steps must be positive")
    if any(size % communicator.size() for size in (c.length, c.heads, c.mlp_width)):
        parser.error(f"{communicator.size()} ranks must divide the length, heads and MLP width")
    return c, arguments


@torch.no_grad()
def main() -> None:
    communicator = df.Communicator.instance()
    device, ranks = communicator.device, communicator.size()
    c, arguments = parse(communicator)
    steps = engines(c, communicator)
    if arguments.no_compile:
        del steps[COMPILED]
    for step in steps.values():
        for _ in range(WARM_UP):
            step()
        communicator.barrier()  # the engines' collectives go through different communicators
    difference = largest_difference(steps)

    # Once a profiler has been attached, launches cost more, so the timing comes first.
    host, wall = (
        {
            name: max(from_all(timer(step, arguments.steps, communicator)))
            for name, step in steps.items()
        }
        for timer in (host_seconds, step_seconds)
    )
    lines = [
        f"{ranks} ranks on {describe_machine(device)}",
        f"The forward pass of {c}, with torch {torch.__version__}.",
        "Counts are of one step on rank 0, and times those of the slowest rank.\n",
        "| Engine | Collectives | Bytes sent | Launches | Host time, µs | Step time, µs |",
        "| --- | --: | --: | --: | --: | --: |",
    ]
    for name, step in steps.items():
        traffic = watch(step, device, ranks)
        launches = traffic.launches if device.type == "cuda" else "no GPU"
        lines.append(
            f"| {name} | {traffic.collectives} | {traffic.bytes_sent:,} | {launches} "
            f"| {host[name] * 1e6:,.0f} | {wall[name] * 1e6:,.0f} |"
        )
    allowed = 2 * TOLERANCES[c.dtype]  # each of two engines may be off by the tolerance
    lines.append(f"\nOur host time is {host[OURS] / host[EAGER]:.2f} of eager DTensor's.")
    lines.append(f"The outputs differ by at most {difference:.1e} (allowed: {allowed:.0e}).")
    if communicator.rank() == 0:
        print("\n".join(lines), flush=True)
    communicator.barrier()
    if not difference <= allowed:
        sys.exit(1)


if __name__ == "__main__":
    main()
