"""Checks the estimates of `df.plan` against steps that really run, and fails if any is too far off.

python benchmarks/estimates.py [--models gpt2 llama] [--jobs 8]
python benchmarks/estimates.py --json FILE --hardware H200
launch/mpirun.sh -np 4 python benchmarks/estimates.py

The first times the models of training.py on one GPU. The second takes the figures that
`training.py --json` has saved, and needs no GPU. The third compares memory and bytes for several
layouts of a Llama, on ranks that may share a GPU. No step time is compared there, since ranks that
share a GPU have no fabric to measure.
"""

import argparse
import functools
import gc
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers as hf

if not __package__:  # Run as a script, transformers would import our kernels.py as its `kernels`.
    sys.path[0] = str(Path(__file__).parents[1])

import distfuse as df
import distfuse.huggingface as dh
from benchmarks import training
from benchmarks.in_turn import measured
from benchmarks.models import MODELS, WIDE, Workload
from benchmarks.traffic import counting_bytes
from distfuse.hardware import PRESETS
from distfuse.runtime.comm.torch_group import TorchGroup

TIME_ERROR, MEMORY_ERROR = 0.15, 0.10
ENGINES = ("distfuse", "distfuse-graphs", "parallelize")
# Ranks that share a GPU send through sockets, so their Llama is small.
SMALL = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 3,
    "vocab_size": 16384,
}


def estimate(name: str, engine: str, hardware: str) -> tuple[float, int]:
    with torch.device("meta"):
        work = MODELS[name]()
    rows = df.DeviceMesh([0], names=["dp"]).sharding("dp")
    report = df.plan(
        work.model,
        work.batch,
        inputs=dict.fromkeys(work.batch, rows) if engine == "parallelize" else None,
        cuda_graphs=engine == "distfuse-graphs",
        autocast=torch.bfloat16 if work.model.dtype == torch.float32 else None,
        optimizer=None,
        hardware=hardware,
    )
    return report.step_seconds, report.peak_bytes


def compared(estimated: float, found: float | None, unit: float, limit: float) -> tuple[str, bool]:
    """Returns three cells of a table, and whether the estimate is near enough."""
    if found is None:
        return f"{estimated / unit:.2f} | | ", True
    error = estimated / found - 1
    return f"{estimated / unit:.2f} | {found / unit:.2f} | {error:+.1%}", abs(error) <= limit


def on_one_gpu(arguments: argparse.Namespace) -> Iterator[str]:
    """Yields the faults."""
    if arguments.json:
        saved = json.loads(arguments.json.read_text())
        cases = [(m, x) for m in arguments.models for x in ENGINES if x in saved.get(m, ())]
        results = [saved[name][engine] for name, engine in cases]
    else:
        cases = [(name, "distfuse") for name in arguments.models]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            results = [*measured(training.prepare, [(*x, caches) for x in cases], arguments.jobs)]
    if not cases:
        yield f"{arguments.json} has no results of distfuse."
    print(
        "| Model | Engine | Estimated, ms | Measured | Error | Estimated, GiB | Measured | Error |"
    )
    print("| --- | --- | --: | --: | --: | --: | --: | --: |")
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("forkserver")) as pool:
        plans = [pool.submit(estimate, *case, arguments.hardware) for case in cases]
        for (name, engine), result, plan in zip(cases, results, plans):
            if result is None:
                yield f"{name} fails."
                continue
            seconds, nbytes = plan.result()
            time, is_on_time = compared(seconds, result["step"], 1e-3, TIME_ERROR)
            memory, is_in_room = compared(nbytes, result["peak"], 2**30, MEMORY_ERROR)
            print(f"| {name} | {engine} | {time} | {memory} |", flush=True)
            if not (is_on_time and is_in_room):
                yield f"The estimate for {name} with {engine} is too far off."


def layouts(ranks: int) -> dict[str, tuple[tuple[int, int], dict[str, Any]]]:
    """By name, the shape of a dp x tp mesh, and the options beside `dh.shardings`."""
    mixed: dict[str, Any] = {"param_dtype": torch.bfloat16}
    fsdp = mixed | {"fully_shard": "dp"}
    found = {
        "data parallel": ((ranks, 1), mixed),
        "FSDP": ((ranks, 1), fsdp),
        "FSDP, recomputed": ((ranks, 1), fsdp | {"recompute": ["model.layers.*"]}),
        "tensor parallel": ((1, ranks), mixed),
    }
    return found | ({"FSDP x TP": ((ranks // 2, 2), fsdp)} if ranks in (4, 8, 16) else {})


def train(work: Workload, optimizer: torch.optim.Optimizer) -> None:
    work.model(**work.batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def on_ranks(arguments: argparse.Namespace) -> Iterator[str]:
    """Yields the faults. The first rank's figures are compared, since all shards are even."""
    os.environ.setdefault("DISTFUSE_PEER", "0")  # Kernels' own sends cannot be counted here.
    communicator, adamw = (
        df.Communicator.instance(),
        functools.partial(torch.optim.AdamW, fused=True),
    )
    is_first, rank = communicator.rank() == 0, communicator.rank()
    if is_first:
        print("| Layout | Estimated, GiB | Measured | Error | Estimated bytes | Sent |")
        print("| --- | --: | --: | --: | --- | --- |")
    for name, (shape, options) in layouts(communicator.size()).items():
        mesh = df.DeviceMesh(torch.arange(communicator.size()).view(shape), names=("dp", "tp"))
        torch.manual_seed(0)
        with communicator.device:
            model = hf.LlamaForCausalLM(hf.LlamaConfig(**WIDE | SMALL))
            tokens = torch.randint(model.config.vocab_size, (2 * mesh.size, 2048))
        work = Workload(model, {"input_ids": tokens, "labels": tokens})
        layout = dh.shardings(model, mesh) | options
        report = df.plan(work.model, work.batch, **layout, hardware=arguments.hardware)
        optimizer = adamw(df.parallelize(work.model, **layout).parameters())
        train(work, optimizer)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        with counting_bytes(TorchGroup) as totals:
            train(work, optimizer)
        peak = torch.cuda.max_memory_allocated()
        sent = {x: round(totals[rank, mesh.group_ranks(rank, a)]) for a, x in enumerate(mesh.names)}
        memory, is_in_room = compared(report.peak_bytes, peak, 2**30, MEMORY_ERROR)
        if is_first:
            print(f"| {name} | {memory} | {report.bytes_sent} | {sent} |", flush=True)
            if not is_in_room or sent != report.bytes_sent:
                yield f"The estimate for {name} is too far off."
        del model, work, optimizer, report
        gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--jobs", type=int, default=min(8, len(os.sched_getaffinity(0))))
    parser.add_argument("--json", type=Path, help="figures that training.py has saved")
    parser.add_argument("--hardware", choices=PRESETS, help="by default, this machine's GPU")
    arguments = parser.parse_args()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    if not (gpu or arguments.json):
        parser.error("this benchmark needs a GPU, or --json")
    arguments.hardware = arguments.hardware or next((x for x in PRESETS if x in gpu), None)
    if not arguments.hardware:
        parser.error("--hardware must say which GPU the steps run on")
    is_job = not arguments.json and df.Communicator.instance().size() > 1
    if faults := [*(on_ranks if is_job else on_one_gpu)(arguments)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
