"""The Llama block, data- and tensor-parallel, with its collectives hidden behind its matmuls.

launch/mpirun.sh -np 4 python examples/overlapped_block.py [--dp 2] [--trace trace.json]
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

import torch

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

import distfuse as df
from examples import transformer_block as block


def trace(c: block.Config, mesh: df.DeviceMesh, path: Path) -> None:
    """Profiles a step on every rank. Rank 0 saves its trace, and prints what overlapped."""
    communicator, fd = df.Communicator.instance(), block.define_block(c, mesh)
    shards = block.distributed(block.make_inputs(c), mesh, communicator.device)
    with torch.profiler.profile() as profile:
        fd.execute(shards)
        communicator.barrier()
    if communicator.rank() != 0:
        return
    profile.export_chrome_trace(str(path))
    kernels = [e for e in json.loads(path.read_text())["traceEvents"] if e.get("cat") == "kernel"]
    collectives = [k for k in kernels if k["name"].startswith("nccl")]
    matmuls = [k for k in kernels if "gemm" in k["name"] or "nvjet" in k["name"]]
    print(f"{path} has {len(collectives)} collectives and {len(matmuls)} matmuls.")
    for collective, matmul in itertools.product(collectives, matmuls):
        both = (collective, matmul)
        if (shared := min(k["ts"] + k["dur"] for k in both) - max(k["ts"] for k in both)) > 0:
            print(
                f"  {collective['name'].split('(')[0]} on stream {collective['args']['stream']} is "
                f"in flight for {shared:.0f} us of a matmul on stream {matmul['args']['stream']}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dp", type=int, help="the data-parallel size")
    parser.add_argument("--chunks", type=int, default=2, help="chunks per rank's batch")
    parser.add_argument("--trace", type=Path, help="where to save a profile; needs GPUs")
    arguments = parser.parse_args()

    communicator = df.Communicator.instance()
    ranks, on_gpu = communicator.size(), communicator.device.type == "cuda"
    dp = (2 if ranks % 4 == 0 else 1) if arguments.dp is None else arguments.dp
    if dp < 1 or ranks % dp:
        parser.error(f"--dp must divide the number of ranks, {ranks}")
    if arguments.chunks < 1:
        parser.error("--chunks must be positive")
    if arguments.trace and not on_gpu:
        parser.error("--trace needs GPUs")
    mesh = df.DeviceMesh(torch.arange(ranks).reshape(dp, -1), ("dp", "tp"))
    sizes = {"length": 512, "head_width": 128, "mlp_width": 2816} if on_gpu else {}
    config = block.Config(dp * arguments.chunks, chunks=arguments.chunks, **sizes)
    block.run_and_report(config, mesh)
    if arguments.trace:
        trace(config, mesh, arguments.trace)


if __name__ == "__main__":
    main()
