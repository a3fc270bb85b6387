"""Residual MLPs as pipeline stages, each tensor-parallel, checked against unsharded PyTorch.

launch/mpirun.sh -np 4 python examples/pipeline.py [--tp 2] [--microbatches 8]
"""

import argparse
import sys

import torch
import torch.nn.functional as F

import distfuse as df

ROWS, WIDTH, HIDDEN = 64, 128, 512
TOLERANCE = 1e-5  # relative to the output's norm

Stages = list[df.DeviceMesh]


def make_stages(ranks: int, tp: int) -> Stages:
    return [df.DeviceMesh(range(first, first + tp), ["tp"]) for first in range(0, ranks, tp)]


def define_pipeline(stages: Stages, microbatches: int) -> df.FusionDefinition:
    """All ranks record the same definition, and each runs only the ops on its own mesh."""
    with df.FusionDefinition() as fd:
        x = fd.define_tensor([-1, WIDTH], sharding=stages[0].sharding(None, None))
        x = fd.ops.in_chunks(x, 0, microbatches)
        for mesh in stages:
            up = fd.define_tensor([HIDDEN, WIDTH], sharding=mesh.sharding("tp", None))
            down = fd.define_tensor([WIDTH, HIDDEN], sharding=mesh.sharding(None, "tp"))
            x = fd.ops.reshard(x, mesh.sharding(None, None))  # a send/recv from the previous stage
            x = x + fd.ops.linear(fd.ops.silu(fd.ops.linear(x, up)), down)
        fd.add_output(x)
    return fd


def run(stages: Stages, microbatches: int, device: torch.device) -> tuple[str, float]:
    """Returns this rank's plan, and its output's relative error (0 outside the last stage)."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(ROWS, WIDTH, generator=generator)
    inputs, expected = [df.distribute(x.to(device), stages[0].sharding(None, None))], x.double()
    for mesh in stages:
        up = torch.randn(HIDDEN, WIDTH, generator=generator) / WIDTH**0.5
        down = torch.randn(WIDTH, HIDDEN, generator=generator) / HIDDEN**0.5
        inputs.append(df.distribute(up.to(device), mesh.sharding("tp", None)))
        inputs.append(df.distribute(down.to(device), mesh.sharding(None, "tp")))
        expected = expected + F.linear(F.silu(F.linear(expected, up.double())), down.double())

    fd = define_pipeline(stages, microbatches)
    (output,) = fd.execute(inputs)
    is_last = df.Communicator.instance().rank() in stages[-1].ranks
    error = (output.local.cpu() - expected).norm().item() if is_last else 0
    return fd.explain(inputs), error / expected.norm().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1, help="the ranks in each pipeline stage")
    parser.add_argument("--microbatches", type=int, default=4)
    arguments = parser.parse_args()

    communicator = df.Communicator.instance()
    rank, ranks = communicator.rank(), communicator.size()
    if arguments.tp < 1 or ranks % arguments.tp:
        parser.error(f"--tp must divide the number of ranks, {ranks}")
    plan, error = run(make_stages(ranks, arguments.tp), arguments.microbatches, communicator.device)
    if rank == ranks - 1:
        print(f"The plan of rank {rank}, in the last stage, on {communicator.device}:\n{plan}\n")
        print(f"Relative error against unsharded PyTorch: {error:.1e} (allowed: {TOLERANCE:.0e})")
    if not error <= TOLERANCE:
        sys.exit(1)


if __name__ == "__main__":
    main()
