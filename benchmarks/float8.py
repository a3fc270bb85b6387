"""Times models that torchao has converted to float8, and checks their losses over 50 steps.

python benchmarks/float8.py [--models llama] [--engines inductor distfuse] [--recipe rowwise]

Every linear layer but the output layer is converted. `bf16` is distfuse on the unconverted model,
and the other engines are those of training.py. The losses are compared with the first engine's.
"""

import argparse
import collections
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

if not __package__:  # Run as a script, transformers would import our kernels.py as its `kernels`.
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import training
from benchmarks.in_turn import measured
from benchmarks.models import MODELS, Workload
from benchmarks.training import Result, timed

ENGINES = ("eager", "inductor", "bf16", "distfuse")
RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
TRAINING_STEPS, LEARNING_RATE = 50, 1e-4
LOSS_ERROR = 0.01  # of the first loss, at any step


def draw_tokens(work: Workload, seed: int) -> None:
    """Refills the batch by Zipf's law, so that there is something to learn but not to memorise."""
    tokens, labels = work.batch["input_ids"], work.batch["labels"]
    uniform = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(seed))
    tokens.copy_(work.model.config.vocab_size**uniform - 1)
    labels.copy_(torch.where(labels < 0, labels, tokens))


def prepare(name: str, engine: str, recipe: str, caches: str) -> Callable[[], Result]:
    # Importing torchao starts CUDA, which must wait until this process has been forked.
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    training.empty_caches(caches)
    work = training.workload(name)
    model, output_layer = work.model, work.model.get_output_embeddings()
    if engine != "bf16":
        convert_to_float8_training(
            model,
            config=Float8LinearConfig.from_recipe_name(recipe),
            module_filter_fn=lambda layer, _: layer is not output_layer,
        )
    step = training.both_passes(work, "distfuse" if engine == "bf16" else engine)

    def measure() -> Result:
        result = training.time_and_memory(step, engine) | {"first": first, "losses": []}
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
        for seed in range(TRAINING_STEPS):
            draw_tokens(work, seed)
            result["losses"].append(step().item())
            optimizer.step()
        model.zero_grad()
        return result

    first = timed(step, 1)
    model.zero_grad()
    return measure


def compare(name: str, results: dict[str, Result]) -> list[str]:
    """Prints how distfuse compares with each other engine, and returns the faults."""
    ours, reference = results["distfuse"], next(iter(results))
    for engine, result in results.items():
        expected, losses = results[reference]["losses"], result["losses"]
        gap = max(abs(x - y) for x, y in zip(losses, expected, strict=True))
        print(
            f"{name}, {engine}: distfuse is {result['step'] / ours['step']:.3f} times as fast; the "
            f"loss goes from {losses[0]:.3f} to {losses[-1]:.3f}, within {gap:.3f} of {reference}'s"
        )
    follows = all(abs(x - y) <= LOSS_ERROR * expected[0] for x, y in zip(ours["losses"], expected))
    return [] if follows else [f"{name}'s losses do not follow those of {reference}."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama", "qwen3"])
    parser.add_argument(
        "--engines", nargs="+", choices=[*training.ENGINES, "bf16"], default=ENGINES
    )
    parser.add_argument("--recipe", choices=RECIPES, default=RECIPES[0])
    parser.add_argument("--kernels", type=int, default=0, help="how many of the slowest to list")
    parser.add_argument("--jobs", type=int, default=1, help="how many to compile at once")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {arguments.recipe}\n")
    print("| Model | Engine | Step, ms | Device time, ms | First step, s | Peak memory, GiB |")
    print("| --- | --- | --: | --: | --: | --: |")
    cases = [(name, engine) for name in arguments.models for engine in arguments.engines]
    results, faults = collections.defaultdict[str, dict[str, Result]](dict), []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        figures = measured(prepare, [(*x, arguments.recipe, caches) for x in cases], arguments.jobs)
        for (name, engine), result in zip(cases, figures, strict=True):
            if result is None:
                faults.append(f"{name} fails with {engine}.")
                continue
            results[name][engine] = result
            print(training.row(name, engine, result), flush=True)
            slowest = collections.Counter(result["kernels"]).most_common(arguments.kernels)
            for kernel, seconds in slowest:
                print(f"{seconds * 1e3:9.3f} ms  {kernel[:110]}")
    print()
    for name, own in results.items():
        faults += compare(name, own) if "distfuse" in own else []
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
