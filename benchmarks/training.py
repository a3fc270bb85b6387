"""Times a training step of unmodified `transformers` models: eager, torch.compile and distfuse.

python benchmarks/training.py [--models gpt2 llama] [--engines inductor distfuse] [--kernels 20]

Each engine runs in a process of its own, with empty caches.
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

if not __package__:  # Run as a script, transformers would import our kernels.py as its `kernels`.
    sys.path[0] = str(Path(__file__).parents[1])

import transformers

import distfuse as df

ENGINES = ("eager", "inductor", "distfuse", "parallelize")
STEPS, BATCHES = 10, 7
LOSS_ERROR, NORM_ERROR = 0.005, 0.05  # relative to eager's, in bfloat16


def gpt2() -> tuple[Any, tuple[int, int]]:
    config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config), (8, 1024)


def llama(layers: int = 4) -> tuple[Any, tuple[int, int]]:
    """A few layers with the widths of Llama 3.2 1B."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config), (4, 2048)


MODELS = {"gpt2": gpt2, "llama": llama}


def parallelised(model: Any) -> Any:
    """Returns the model on a mesh of one GPU, so that it does the work of the other engines."""
    rows = df.DeviceMesh([0], names=["dp"]).sharding("dp", None)
    return df.parallelize(model, inputs={"input_ids": rows, "labels": rows})


def timed(step: Callable[[], object], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def kernel_seconds(step: Callable[[], object]) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(step, 3)
    seconds: dict[str, float] = collections.defaultdict(float)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            seconds[event.name] += event.device_time / 3e6
    return seconds


def measure(name: str, engine: str) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, shape = MODELS[name]()
        tokens = torch.randint(model.config.vocab_size, shape)
    model.bfloat16()
    model.loss_type = "ForCausalLM"  # Otherwise GPT-2 logs a warning, which is a graph break.
    if engine == "parallelize":
        parallelised(model)
    is_compiled = engine not in ("eager", "parallelize")
    forward = torch.compile(model, backend=engine) if is_compiled else model

    def step() -> torch.Tensor:
        model.zero_grad()
        loss: torch.Tensor = forward(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss

    first = timed(step, 1)
    timed(step, STEPS)
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(timed(step, STEPS) for _ in range(BATCHES))
    return {
        "first": first,
        "step": seconds,
        "peak": torch.cuda.max_memory_allocated(),
        "kernels": kernel_seconds(step),
        "loss": step().item(),
        "norms": [p.grad.float().norm().item() for p in model.parameters()],
    }


def in_new_process(script: str, *arguments: str) -> Any:
    with tempfile.TemporaryDirectory() as empty:
        caches = ("DISTFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        output = subprocess.check_output(
            [sys.executable, script, "--measure", *arguments],
            env=os.environ | dict.fromkeys(caches, empty),
        )
    return json.loads(output.splitlines()[-1])


def row(name: str, engine: str, result: dict[str, Any]) -> str:
    kernels = result["kernels"]
    device = sum(kernels.values())
    native = sum(seconds for kernel, seconds in kernels.items() if "at::native" in kernel)
    return (
        f"| {name} | {engine} | {result['step'] * 1e3:.2f} | {device * 1e3:.2f} "
        f"| {native / device:.1%} | {result['first']:.1f} | {result['peak'] / 2**30:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--kernels", type=int, default=0, help="how many of the slowest to list")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure)))
        return

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(
        "| Model | Engine | Step, ms | Device time, ms | In PyTorch's own kernels | First step, s "
        "| Peak memory, GiB |\n| --- | --- | --: | --: | --: | --: | --: |"
    )
    for name in arguments.models:
        results: list[Any] = []
        for engine in arguments.engines:
            results.append(result := in_new_process(__file__, name, engine))
            print(row(name, engine, result), flush=True)
            slowest = collections.Counter(result["kernels"]).most_common(arguments.kernels)
            for kernel, seconds in slowest:
                print(f"{seconds * 1e3:9.3f} ms  {kernel[:110]}")
            torch.testing.assert_close(result["loss"], results[0]["loss"], rtol=LOSS_ERROR, atol=0)
            torch.testing.assert_close(
                result["norms"], results[0]["norms"], rtol=NORM_ERROR, atol=0
            )


if __name__ == "__main__":
    main()
