"""Long runs, which fail if host or device memory keeps growing.

launch/mpirun.sh -np 2 python -m benchmarks.soak training
python -m benchmarks.soak definitions
"""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import distfuse as df

Step = Callable[[int], None]

READINGS = 10
MAX_GROWTH_MIB = 4  # over the second half of a run; in the first, bounded caches are still filling


def training(options: argparse.Namespace, device: torch.device) -> Step:
    """A tensor-parallel MLP with dropout and AdamW, on batches of two sizes."""
    mesh = df.DeviceMesh(range(df.Communicator.instance().size()), names=["tp"])
    torch.manual_seed(0)
    layers = nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 64)
    model = nn.Sequential(*layers).to(device)
    rows, columns = mesh.sharding("tp", None), mesh.sharding(None, "tp")
    df.parallelize(model, {"1.weight": rows, "1.bias": mesh.sharding("tp"), "4.weight": columns})
    optimizer = torch.optim.AdamW(model.parameters(), fused=options.fused)

    def step(k: int) -> None:
        x = torch.randn(16 + k % 2, 64, device=device)
        loss = (model(x) - x.sin()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if k == options.steps - 1 and not loss.item() < 0.25:  # an output of zeros would give 0.43
            sys.exit(f"The model has not learnt: its loss is {loss.item():.3f}.")

    return step


def definitions(options: argparse.Namespace, device: torch.device) -> Step:
    """Records and runs a new definition at each step, so that the fusion cache keeps evicting.

    Each has an unused input of another size. They share `--kernels` kernels, which differ in a
    constant.
    """
    df.FusionCache.get(max_fusions=100, load_from_default_workspace=False)
    x = torch.ones(4, 64, device=device)

    def step(k: int) -> None:
        factor = float(k % options.kernels)
        with df.FusionDefinition() as fd:
            fd.add_output(fd.ops.sum(fd.from_pytorch(x) * factor, [1]))
            fd.define_tensor([k])
        (y,) = fd.execute([x, x[0, 0].expand(k)])
        if y.tolist() != [64 * factor] * 4:
            sys.exit(f"Definition {k} gave {y.tolist()}.")

    return step


def memory(device: torch.device) -> dict[str, float]:
    """Returns MiB in use. "whole GPU" also counts loaded kernels, NCCL and other processes."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    used = {"host": pages * os.sysconf("SC_PAGE_SIZE")}
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        used |= {"allocator": torch.cuda.memory_reserved(device), "whole GPU": total - free}
    return {kind: round(count / 2**20, 1) for kind, count in used.items()}


def main() -> None:
    runs = {"training": training, "definitions": definitions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--kernels", type=int, default=50)
    parser.add_argument("--fused", action="store_true", help="use PyTorch's fused AdamW")
    options = parser.parse_args()
    communicator = df.Communicator.instance()
    step, readings = runs[options.run](options, communicator.device), []
    for k in range(options.steps):
        step(k)
        if (k + 1) % max(options.steps // READINGS, 1) == 0:
            readings.append(memory(communicator.device))
            print(f"rank {communicator.rank()}, after {k + 1}: {readings[-1]}", flush=True)
    early, last = readings[(len(readings) - 1) // 2], readings[-1]
    if grown := [x for x in last if x != "whole GPU" and last[x] - early[x] > MAX_GROWTH_MIB]:
        sys.exit(f"Memory has grown: {', '.join(grown)}.")


if __name__ == "__main__":
    main()
