"""Times both passes of unmodified `transformers` models: distfuse, and torch.compile at its best.

python benchmarks/training.py [--models gpt2 llama] [--engines inductor distfuse] [--kernels 20]

Each engine runs in a process of its own, with empty caches. `inductor` is torch.compile's default,
`flex` makes the model call FlexAttention, and `graphs` adds CUDA graphs, to either or to ours.
`--jobs` compiles several at once, which needs the GPU memory for all of them, and slows their first
steps.
"""

import argparse
import collections
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

if not __package__:  # Run as a script, transformers would import our kernels.py as its `kernels`.
    sys.path[0] = str(Path(__file__).parents[1])

import distfuse as df
from benchmarks.in_turn import measured
from benchmarks.models import ALL_MODELS, MODELS, WITH_FLEX_ATTENTION, Workload

PEERS = ("inductor", "graphs", "flex", "flex-graphs")
ENGINES = ("eager", *PEERS, "distfuse", "distfuse-graphs", "parallelize")
STEPS, BATCHES = 5, 5
LOSS_ERROR, NORM_ERROR = 0.005, 0.05  # relative to the first engine's, in bfloat16
NEGLIGIBLE = 1e-3  # of the largest norm. A key's bias has no gradient but for rounding.

Result = dict[str, Any]


def compiled(model: Any, engine: str) -> Any:
    match engine:
        case "eager":
            return model
        case "parallelize":  # on a mesh of one GPU, so that it does the work of the others
            rows = df.DeviceMesh([0], names=["dp"]).sharding("dp", None)
            images = rows.mesh.sharding("dp", None, None, None)
            is_text = model.main_input_name == "input_ids"
            inputs = {"input_ids": rows, "labels": rows} if is_text else {"pixel_values": images}
            return df.parallelize(model, inputs=inputs)
        case "distfuse":
            return torch.compile(model, backend="distfuse")
        case "distfuse-graphs":
            return torch.compile(model, backend="distfuse", mode="reduce-overhead")
        case "flex" | "flex-graphs":
            model.set_attn_implementation("flex_attention")
    return torch.compile(model, mode="reduce-overhead" if "graphs" in engine else None)


def empty_caches(parent: str) -> None:
    names = ("DISTFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    os.environ.update(dict.fromkeys(names, tempfile.mkdtemp(dir=parent)))


def timed(step: Callable[[], object], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def kernel_seconds(step: Callable[[], object]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(step, 2)
    seconds: dict[str, float] = collections.defaultdict(float)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            seconds[event.name] += event.device_time / 2e6
    return seconds


def workload(name: str) -> Workload:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return ALL_MODELS[name]()


def both_passes(work: Workload, engine: str) -> Callable[[], torch.Tensor]:
    model, forward = work.model, compiled(work.model, engine)
    mixed = torch.autocast("cuda", torch.bfloat16, enabled=model.dtype == torch.float32)

    def step() -> torch.Tensor:
        model.zero_grad()
        with mixed:
            loss: torch.Tensor = forward(**work.batch).loss
        loss.backward()
        return loss.detach()

    return step


def time_and_memory(step: Callable[[], object], engine: str) -> Result:
    timed(step, STEPS)
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(timed(step, STEPS) for _ in range(BATCHES))
    # CUDA graphs keep their memory to themselves, and the allocator does not see its use.
    peak = None if "graphs" in engine else torch.cuda.max_memory_allocated()
    return {"step": seconds, "peak": peak, "kernels": kernel_seconds(step)}


def prepare(name: str, engine: str, caches: str) -> Callable[[], Result]:
    empty_caches(caches)
    work = workload(name)
    model, step = work.model, both_passes(work, engine)

    def measure() -> Result:
        result = time_and_memory(step, engine) | {"first": first, "loss": step().item()}
        trained = (p for p in model.parameters() if p.requires_grad)
        result["norms"] = [p.grad.float().norm().item() for p in trained]
        model.zero_grad()
        return result

    first = timed(step, 1)
    timed(step, 3)  # which records the CUDA graphs
    model.zero_grad()
    return measure


def agree(result: Result, expected: Result) -> bool:
    norms, wanted = (torch.tensor(x["norms"]) for x in (result, expected))
    are_close = norms.allclose(wanted, NORM_ERROR, NEGLIGIBLE * wanted.max().item())
    return are_close and abs(result["loss"] / expected["loss"] - 1) <= LOSS_ERROR


def row(name: str, engine: str, result: Result) -> str:
    device = f"{sum(result['kernels'].values()) * 1e3:.2f}"
    peak = f"{result['peak'] / 2**30:.2f}" if result["peak"] else ""
    cells = name, engine, f"{result['step'] * 1e3:.2f}", device, f"{result['first']:.1f}", peak
    return f"| {' | '.join(cells)} |"


def print_speedups(results: dict[str, dict[str, Result]]) -> None:
    """Compares our default, and then our best setting, with the best peer."""
    for engines in (["distfuse"], ["distfuse", "distfuse-graphs"]):
        speedups = []
        for name, own in results.items():
            steps = {engine: result["step"] for engine, result in own.items()}
            if steps.keys() & PEERS and steps.keys() >= {*engines}:
                best = min(steps.keys() & PEERS, key=steps.__getitem__)
                ours = min(engines, key=steps.__getitem__)
                speedups.append(steps[best] / steps[ours])
                print(f"{name}: {ours} is {speedups[-1]:.3f} times the best peer, {best}")
        if speedups:
            print(f"geometric mean: {statistics.geometric_mean(speedups):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ALL_MODELS, default=list(MODELS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES[:-2])
    parser.add_argument("--kernels", type=int, default=0, help="how many of the slowest to list")
    parser.add_argument("--jobs", type=int, default=1, help="how many to compile at once")
    parser.add_argument("--json", type=Path, help="where to save the figures")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Model | Engine | Step, ms | Device time, ms | First step, s | Peak memory, GiB |")
    print("| --- | --- | --: | --: | --: | --: |")
    pairs = ((name, engine) for name in arguments.models for engine in arguments.engines)
    cases = [(name, x) for name, x in pairs if "flex" not in x or name in WITH_FLEX_ATTENTION]
    results, faults = collections.defaultdict[str, dict[str, Result]](dict), []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        figures = measured(prepare, [(*x, caches) for x in cases], arguments.jobs)
        for (name, engine), result in zip(cases, figures, strict=True):
            if result is None:
                faults.append(f"{name} fails with {engine}.")
                continue
            results[name][engine] = result
            print(row(name, engine, result), flush=True)
            slowest = collections.Counter(result["kernels"]).most_common(arguments.kernels)
            for kernel, seconds in slowest:
                print(f"{seconds * 1e3:9.3f} ms  {kernel[:110]}")
            if not agree(result, next(iter(results[name].values()))):
                faults.append(f"{name} has another loss or other gradients with {engine}.")
            if arguments.json:
                arguments.json.write_text(json.dumps(results))
    print()
    print_speedups(results)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
