"""Measures how far loading a checkpoint raises each rank's peak resident memory (Linux's VmHWM).

    launch/mpirun.sh -np 4 python benchmarks/loading.py --dp 2 --dtype float32

A job loads once, so that no memory freed by an earlier load is reused. The rise counts from after
the script's imports and joining the job. It includes mapped files, and whatever loading imports.
"""

import argparse
import re
import sys
from pathlib import Path

if not __package__:  # Otherwise kernels.py would hide a package that transformers imports.
    sys.path[0] = str(Path(__file__).parents[1])

import torch
import transformers

import distfuse as df
import distfuse.huggingface as dh


def megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dp", type=int, default=1, help="ranks for FSDP; the rest are for tp")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--whole", action="store_true", help="load whole, and then parallelize")
    options, communicator = parser.parse_args(), df.Communicator.instance()
    mesh = df.DeviceMesh(torch.arange(communicator.size()).view(options.dp, -1), ("dp", "tp"))

    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = megabytes("VmRSS")
    if options.whole:
        auto = transformers.AutoModelForCausalLM
        model = auto.from_pretrained(options.model, dtype=options.dtype).to(communicator.device)
        df.parallelize(model, **dh.shardings(model, mesh), fully_shard="dp")
    else:
        model = dh.from_pretrained(options.model, mesh, fully_shard="dp", dtype=options.dtype)
    rise = megabytes("VmHWM") - before

    shard = sum(x.to_local().nbytes for x in model.parameters()) / 1e6
    largest = max(x.numel() * x.element_size() for x in model.parameters()) / 1e6
    print(
        f"rank {communicator.rank()}: the peak rose by {rise:.0f} MB, for a shard of "
        f"{shard:.0f} MB and a largest tensor of {largest:.0f} MB\n",
        end="",
    )


if __name__ == "__main__":
    main()
