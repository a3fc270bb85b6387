"""Times decoding with Llama 3.2 1B and a static cache: one step, and `generate` per token.

python benchmarks/decoding.py [--step inductor tuned distfuse] [--generate inductor distfuse]

A step is replayed from a CUDA graph, so the host takes no part in it. Its figure is the speed at
which it reads the weights, as a share of a copy's. `tuned` adds coordinate descent tuning to
torch.compile. In `generate`, `inductor` is transformers' own compiled path, and all engines use
CUDA graphs. A token's time leaves out what each call costs once: the prompt, and a new cache's
graph. All engines' logits are checked against eager's.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

if not __package__:  # Run as a script, transformers would import our kernels.py as its `kernels`.
    sys.path[0] = str(Path(__file__).parents[1])

import transformers as hf

import distfuse as df
from benchmarks.in_turn import measured
from benchmarks.models import llama
from benchmarks.timing import DeviceTimer, copier
from benchmarks.training import empty_caches, timed

STEP_ENGINES, GENERATE_ENGINES = (
    ("inductor", "tuned", "distfuse"),
    ("inductor", "distfuse", "parallelize"),
)
CACHE, PROMPT, FEW, MANY = 1024, 512, 16, 144
MAX_ERROR = 0.05  # of the logits' norm, against eager's, in bfloat16


def model_and_prompt(layers: int, batch: int) -> tuple[Any, torch.Tensor]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = llama(layers).model.eval().requires_grad_(False)
        return model, torch.randint(model.config.vocab_size, (batch, PROMPT))


def check(logits: torch.Tensor, expected: torch.Tensor) -> None:
    if not (error := (logits.float() - expected).norm() / expected.float().norm()) < MAX_ERROR:
        raise AssertionError(f"the logits differ from eager's by {error:.3f}")


def prepare_step(engine: str, layers: int, batch: int) -> Callable[[], str]:
    model, prompt = model_and_prompt(layers, batch)
    cache, token = hf.StaticCache(model.config, max_cache_len=CACHE), prompt[:, :1].clone()
    model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)

    def step() -> Any:
        return model(token, past_key_values=cache, use_cache=True).logits

    def after_prompt(run: Callable[[], Any]) -> Any:
        for layer in cache.layers:
            layer.cumulative_length.fill_(PROMPT)
        return run()

    options = {"coordinate_descent_tuning": True} if engine == "tuned" else None
    backend = "distfuse" if engine == "distfuse" else "inductor"
    compiled = torch.compile(step, backend=backend, fullgraph=True, options=options)
    after_prompt(compiled)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = compiled()

    def measure() -> str:
        # Checking here also keeps alive the tensors that the graph reads.
        after_prompt(graph.replay)
        for result in (logits, after_prompt(compiled)):
            check(result, after_prompt(step))
        nbytes = sum(x.nbytes for x in model.parameters())
        seconds, copy = DeviceTimer().seconds(graph.replay, copier(nbytes))
        return f"{seconds * 1e3:.3f} | {copy / seconds:.2f} |"

    return measure


def prepare_generate(engine: str, layers: int, batch: int) -> Callable[[], str]:
    model, prompt = model_and_prompt(layers, batch)
    settings: dict[str, Any] = {"cache_implementation": "static", "max_cache_len": CACHE}
    if engine == "parallelize":  # on a mesh of one GPU, so that it does the work of the others
        rows = df.DeviceMesh([0], names=["dp"]).sharding("dp", None)
        model = df.parallelize(model, inputs={"input_ids": rows}, cuda_graphs=True)
        settings["disable_compile"] = True
    else:
        settings["compile_config"] = hf.CompileConfig(backend=engine, mode="reduce-overhead")

    def generate(count: int, **options: Any) -> Any:
        own = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return model.generate(prompt, use_cache=True, **settings, **own, **options)

    def measure() -> str:
        pairs = [[timed(functools.partial(generate, n), 1) for n in (FEW, MANY)] for _ in range(5)]
        few, many = map(statistics.median, zip(*pairs))
        return f"{(many - few) / (MANY - FEW) * 1e3:.3f} | | {many * 1e3:.0f}"

    generate(FEW)
    made = generate(FEW, output_logits=True, return_dict_in_generate=True)
    eager = model_and_prompt(layers, batch)[0]
    check(torch.stack(made.logits, 1), eager(made.sequences[:, :-1], logits_to_keep=FEW).logits)
    return measure


def prepare(what: str, engine: str, layers: int, batch: int, caches: str) -> Callable[[], str]:
    empty_caches(caches)
    torch.set_grad_enabled(False)
    return (prepare_step if what == "step" else prepare_generate)(engine, layers, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", nargs="*", choices=STEP_ENGINES, default=STEP_ENGINES)
    parser.add_argument("--generate", nargs="*", choices=GENERATE_ENGINES, default=GENERATE_ENGINES)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="how many to compile at once")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| What | Engine | A token, ms | Share of copy speed | A call for {MANY} tokens, ms |")
    print("| --- | --- | --: | --: | --: |")
    names = [(what, x) for what in ("step", "generate") for x in getattr(arguments, what)]
    faults = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        cases = [(*x, arguments.layers, arguments.batch, caches) for x in names]
        for (what, engine), row in zip(
            names, measured(prepare, cases, arguments.jobs), strict=True
        ):
            print(f"| {what} | {engine} | {row or 'failed | |'} |", flush=True)
            faults += [] if row else [f"{what} fails with {engine}."]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
