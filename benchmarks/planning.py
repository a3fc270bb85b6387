"""Compares chosen layouts with hand-written ones, and times the planning of long definitions.

python -m benchmarks.planning [definitions] [llama-8b-8] [llama-8b-64] [llama-70b-256] ...

Without arguments it does all. It needs no GPU: a layout's figures are `df.plan`'s, for H100s.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

import distfuse as df
import distfuse.huggingface as dh
from benchmarks.workloads import WORKLOADS
from distfuse import DeviceMesh, FusionDefinition, Tensor
from distfuse.hardware import H100_CLUSTER
from distfuse.huggingface.command import meshes_of
from distfuse.pytorch.choosing import judge, search

_LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "use_cache": False}
_70B = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64}
_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
LLAMA_8B = hf.LlamaConfig(intermediate_size=14336, **_LLAMA)
LLAMA_70B = hf.LlamaConfig(intermediate_size=28672, **_70B, **_LLAMA)
VIT_L = hf.ViTConfig(intermediate_size=4096, num_labels=1000, **_LARGE)
# The model, the GPUs, and the shape of the batch of all of them.
MODELS = {
    "llama-8b-8": (hf.LlamaForCausalLM, LLAMA_8B, 8, (8, 8192)),
    "llama-8b-64": (hf.LlamaForCausalLM, LLAMA_8B, 64, (64, 8192)),
    "llama-70b-256": (hf.LlamaForCausalLM, LLAMA_70B, 256, (256, 8192)),
    "mixtral-64": (hf.MixtralForCausalLM, hf.MixtralConfig(use_cache=False), 64, (64, 4096)),
    "vit-16": (hf.ViTForImageClassification, VIT_L, 16, (1024, 3, 224, 224)),
}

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


def hand_written(model: Any, gpus: int) -> dict[str, dict[str, Any]]:
    """The usual layouts. Tensor parallelism takes a node, or two GPUs if there is only one."""
    ranks = torch.arange(gpus)
    meshes = {
        "FSDP": DeviceMesh(ranks, ["dp"]),
        "FSDP x TP, SP": DeviceMesh(ranks.view(-1, 8 if gpus > 8 else 2), ["dp", "tp"]),
    }
    options = {"fully_shard": "dp", "param_dtype": torch.bfloat16}
    return {name: dh.shardings(model, mesh) | options for name, mesh in meshes.items()}


def compare_layouts(name: str) -> bool:
    """Returns whether the chosen one fits, and is no slower than any hand-written one that does."""
    kind, config, gpus, shape = MODELS[name]
    with torch.device("meta"):
        model, is_text = kind(config), len(shape) == 2
        x = torch.empty(shape, dtype=torch.long if is_text else torch.float32)
        labels = x if is_text else torch.empty(len(x), dtype=torch.long)
    example = {model.main_input_name: x, "labels": labels}

    def planned(what: str, layout: dict[str, Any]) -> Any:
        report = df.plan(model, example, **layout)
        figures = f"{report.step_seconds:8.3f} s {report.peak_bytes / 1e9:6.1f} GB"
        print(f"{name:<15}{what:<30}{figures}{'' if report.fits else '  does not fit'}", flush=True)
        return report

    step = judge.Step(H100_CLUSTER, torch.bfloat16, None, None, torch.optim.AdamW)
    start, memory = time.process_time(), H100_CLUSTER.gpu.memory_bytes
    chosen = search.choose(model, example, [*meshes_of(gpus, 8)], memory, step, print)
    print(f"{name}: chosen in {time.process_time() - start:.0f} s of CPU time, on {chosen.mesh}")
    print(chosen.keywords)
    ours, theirs = planned("chosen", chosen.keywords), []
    for what, layout in hand_written(model, gpus).items():
        if not (report := planned(what, layout)).fits:
            report = planned(f"{what}, recomputed", layout | {"recompute": ["*.layers.*"]})
        theirs += [report.step_seconds] * report.fits
    return ours.fits and all(ours.step_seconds <= x for x in theirs)


def time_definitions() -> None:
    for length in (1000, 10_000):
        for step in (chain, norms, distinct_norms, layers, new_random_dag()):
            recording, planning = plan_seconds(step, length)
            times = f"recorded in {recording:.2f} s, planned in {planning:.2f} s"
            print(f"{step.__name__:<15}{length:>6} ops: {times}")
    if torch.cuda.is_available():
        print(f"A new length that fits a plan: {new_length_seconds('cuda') * 1e6:.0f} us")


def main() -> None:
    parser, known = argparse.ArgumentParser(description=__doc__), ["definitions", *MODELS]
    parser.add_argument("parts", nargs="*", help=", ".join(known))
    parts = parser.parse_args().parts or known
    if unknown := {*parts} - {*known}:
        parser.error(f"there is no {' and no '.join(sorted(unknown))}")
    if "definitions" in parts:
        time_definitions()
    if lost := [name for name in MODELS if name in parts and not compare_layouts(name)]:
        raise SystemExit(f"The chosen layout is not the best for {', '.join(lost)}.")


if __name__ == "__main__":
    main()
