"""Times the linear layers of three models: distfuse's own kernels, cuBLAS and torch.compile.

python benchmarks/matmul.py [--models gpt2 llama8b llama70b] [--tokens 2048 16384] [--json FILE]
"""

import argparse
import functools
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.timing import DeviceTimer
from benchmarks.workloads import GELU_CUBIC, GELU_SCALE
from distfuse import DataType, FusionCache, FusionDefinition, Tensor

# Each model's hidden width, packed QKV width and MLP width.
MODELS = {
    "gpt2": (768, 2304, 3072),
    "llama8b": (4096, 6144, 14336),
    "llama70b": (8192, 10240, 28672),
}
TOKENS = (2048, 4096, 8192, 16384)
CHECKED_ROWS = 256
ERROR = 0.006  # relative to the result's norm; each rounding to bfloat16 gives 0.002


def gelu(ops: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    h = ops.cast(ops.linear(x, weight, bias), DataType.Float)
    y = 0.5 * h * (1.0 + ops.tanh(GELU_SCALE * (h + GELU_CUBIC * h * h * h)))
    result: Tensor = ops.cast(y, DataType.BFloat16)
    return result


def swiglu(ops: Any, x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    gated = ops.silu(ops.cast(ops.linear(x, gate), DataType.Float)) * ops.linear(x, up)
    result: Tensor = ops.cast(gated, DataType.BFloat16)
    return result


# Each kind of layer, written for distfuse and for PyTorch.
KINDS: dict[str, tuple[Callable[..., Tensor], Callable[..., torch.Tensor]]] = {
    "plain": (lambda ops, x, weight: ops.linear(x, weight), F.linear),
    "gelu": (gelu, lambda *args: F.gelu(F.linear(*args), approximate="tanh")),
    "swiglu": (swiglu, lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up)),
}


@dataclass(frozen=True)
class Case:
    kind: str
    model: str
    tp: int
    m: int
    k: int
    n: int

    def inputs(self, device: str = "cuda") -> list[torch.Tensor]:
        normal = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
        weights = [
            normal(self.n, self.k) * self.k**-0.5 for _ in range(1 + (self.kind == "swiglu"))
        ]
        return [normal(self.m, self.k), *weights, *[normal(self.n)] * (self.kind == "gelu")]


def cases(models: Sequence[str], tokens: Sequence[int]) -> Iterator[Case]:
    for kind in KINDS:
        for model in models:
            hidden, qkv, mlp = MODELS[model]
            for tp in (1, 8):
                layers = [(hidden, mlp // tp)]
                if kind == "plain":
                    layers += [(hidden, qkv // tp), (hidden // tp, hidden), (mlp // tp, hidden)]
                yield from (Case(kind, model, tp, m, k, n) for k, n in layers for m in tokens)


def define(case: Case, inputs: Sequence[torch.Tensor]) -> FusionDefinition:
    with FusionDefinition() as fd:
        handles = [fd.from_pytorch(x, static_sizes=True) for x in inputs]
        fd.add_output(KINDS[case.kind][0](fd.ops, *handles))
    return fd


def planned(case: Case, inputs: list[torch.Tensor], choice: str) -> Callable[[], torch.Tensor]:
    """Returns a call that is planned under `choice`, which its plan keeps from then on."""
    os.environ["DISTFUSE_MATMUL"] = choice
    FusionCache.reset()
    fd = define(case, inputs)
    fd.execute(inputs)
    return lambda: fd.execute(inputs)[0]


def measure(case: Case, timer: DeviceTimer) -> dict[str, float]:
    inputs, reference = case.inputs(), KINDS[case.kind][1]
    works = {choice: planned(case, inputs, choice) for choice in ("fused", "library", "auto")}
    torch.compiler.reset()
    peer = reference if case.kind == "plain" else torch.compile(reference, dynamic=False)
    works["peer"] = lambda: peer(*inputs)
    rows = torch.randperm(case.m, device="cuda")[:CHECKED_ROWS]
    expected = reference(inputs[0][rows].double(), *(x.double() for x in inputs[1:]))
    for name, work in works.items():
        error = (work()[rows] - expected).norm() / expected.norm()
        assert error < ERROR, f"{name} is off by {error} in {case}"
    return dict(zip(works, timer.seconds(*works.values())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--json", type=Path, help="where to save each case's times")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    timer = DeviceTimer()
    results = {case: measure(case, timer) for case in cases(arguments.models, arguments.tokens)}
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(c) | times for c, times in results.items()]))

    def speed(kind: str, model: str | None = None, tp: int | None = None) -> str:
        chosen = (
            times["peer"] / times["fused"]
            for case, times in results.items()
            if case.kind == kind and model in (None, case.model) and tp in (None, case.tp)
        )
        return f"{statistics.geometric_mean(chosen):.3f}"

    print(
        "| Model | tp | GEMM, over cuBLAS | With bias + GELU, over torch.compile "
        "| SwiGLU, over torch.compile |"
    )
    print("| --- | --: | --: | --: | --: |")
    for model in arguments.models:
        for tp in (1, 8):
            print(f"| {model} | {tp} | {' | '.join(speed(x, model, tp) for x in KINDS)} |")
    print(f"| all | | {' | '.join(map(speed, KINDS))} |")
    worst = max(results, key=lambda case: results[case]["auto"] / results[case]["library"])
    ratio = results[worst]["auto"] / results[worst]["library"]
    print(f"\nThe automatic choice takes at most {ratio:.3f} of the library's time, in {worst}.")


if __name__ == "__main__":
    main()
