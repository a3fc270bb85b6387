"""Times the grouped matmuls of four models' experts, forward and backward, against PyTorch's.

python benchmarks/experts.py [--models mixtral qwen3_moe deepseek_v3 gpt_oss] [--tokens 8192]

Each matmul is timed alone. Three of them are also timed with what fuses into them in a model: the
gather of the tokens, and the gated activation or its gradient. DeepSeek-V3's layer needs about 50
GB.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.timing import DeviceTimer
from distfuse import DataType, FusionDefinition, Tensor

ERROR = 0.01  # relative to the result's norm; each rounding to bfloat16 gives 0.002
SAMPLE = 1 << 20  # elements of a result that are compared

Work = Callable[[], Any]


class Model(NamedTuple):
    hidden: int
    width: int  # of an expert
    experts: int
    top_k: int
    is_interleaved: bool = False  # Its weights are [K, N], and gates and values alternate.


MODELS = {
    "mixtral": Model(4096, 14336, 8, 2),
    "qwen3_moe": Model(2048, 768, 128, 8),
    "deepseek_v3": Model(7168, 2048, 256, 8),
    "gpt_oss": Model(2880, 2880, 32, 4, is_interleaved=True),
}


class Case(NamedTuple):
    name: str
    operands: Sequence[torch.Tensor]  # of the matmul alone
    # The same with its neighbours: our definition, its inputs, and what it makes of the product.
    fused: tuple[Callable[..., Any], Sequence[torch.Tensor], Callable[..., Any]] | None = None


def cases(model: Model, tokens: int, device: str = "cuda") -> Iterator[Case]:
    """The layouts are those that transformers and autograd give. The routing is random."""
    hidden, width, experts, top_k, is_interleaved = model
    rows, step = tokens * top_k, 1 + is_interleaved
    starts = (0, 1 if is_interleaved else width)

    def normal(*shape: int, scale: float = 1) -> torch.Tensor:
        return torch.empty(shape, device=device, dtype=torch.bfloat16).normal_(std=scale)

    def weight(k: int, n: int) -> torch.Tensor:
        shape = (experts, k, n) if is_interleaved else (experts, n, k)
        values = normal(*shape, scale=k**-0.5)
        return values if is_interleaved else values.mT

    keys, order = torch.rand(tokens, experts, device=device).topk(top_k).indices.flatten().sort()
    ends = (keys[:, None] <= torch.arange(experts, device=device)).sum(0).int()
    x, index = normal(tokens, hidden), (order // top_k).int()
    sorted_x, h, dy, both = (
        x[index],
        normal(rows, width),
        normal(rows, hidden),
        normal(rows, 2 * width),
    )
    up, down = weight(hidden, 2 * width), weight(width, hidden)

    def split(ops: Any, z: Tensor) -> list[Tensor]:
        parts = (
            ops.slice(z, [0, n], [rows, n + (width - 1) * step + 1], [1, step]) for n in starts
        )
        return [ops.cast(part, DataType.Float) for part in parts]

    def activation(z: torch.Tensor) -> torch.Tensor:
        gate, value = (z.float()[:, n::step][:, :width] for n in starts)
        return F.silu(gate) * value

    def forward(ops: Any, x: Tensor, index: Tensor, up: Tensor, ends: Tensor) -> list[Tensor]:
        gate, value = split(ops, z := ops.grouped_mm(ops.index_select(x, index, 0), up, ends))
        return [ops.cast(ops.silu(gate) * value, DataType.BFloat16), z]

    def backward(ops: Any, dy: Tensor, down: Tensor, ends: Tensor, z: Tensor) -> list[Tensor]:
        dh, (gate, value) = ops.grouped_mm(dy, down, ends), split(ops, z)
        s = ops.sigmoid(gate)
        parts = (dh * value * s * (1.0 + gate * (1.0 - s)), dh * gate * s)
        shape = [rows, width, 1] if is_interleaved else [rows, 1, width]
        narrow = [ops.reshape(ops.cast(part, DataType.BFloat16), shape) for part in parts]
        return [ops.reshape(ops.cat(narrow, shape.index(1)), [rows, 2 * width])]

    def of_up(ops: Any, x: Tensor, index: Tensor, dz: Tensor, ends: Tensor) -> list[Tensor]:
        left, right = in_order(ops.index_select(x, index, 0), dz)
        return [ops.grouped_mm(ops.permute(left, [1, 0]), right, ends)]

    def in_order(operand: Any, gradient: Any) -> Any:
        """A weight's gradient is laid out like the weight."""
        return (operand, gradient) if is_interleaved else (gradient, operand)

    def pulled_back(dh: torch.Tensor) -> Any:
        return torch.autograd.functional.vjp(activation, both, dh.float())[1]

    yield Case("up", (sorted_x, up, ends), (forward, (x, index, up, ends), activation))
    yield Case("down", (h, down, ends))
    yield Case("down, dx", (dy, down.mT, ends), (backward, (dy, down.mT, ends, both), pulled_back))
    left, right = in_order(h, dy)
    yield Case("down, dw", (left.T, right, ends))
    yield Case("up, dx", (both, up.mT, ends))
    left, right = in_order(sorted_x, both)
    yield Case("up, dw", (left.T, right, ends), (of_up, (x, index, both, ends), lambda z: z))


def alone(ops: Any, *operands: Tensor) -> list[Tensor]:
    return [ops.grouped_mm(*operands)]


def defined(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Work:
    with FusionDefinition() as fd:
        for output in function(fd.ops, *(fd.from_pytorch(x, static_sizes=True) for x in inputs)):
            fd.add_output(output)
    return lambda: fd.execute(inputs)[0]


def error(ours: Work, peer: Work, then: Callable[..., Any] = lambda z: z) -> float:
    """Compares samples, so that only one whole result is in memory at a time."""

    def sample(z: torch.Tensor) -> torch.Tensor:
        return z.flatten()[:: z.numel() // SAMPLE | 1].float()

    x, y = sample(ours()), sample(then(peer()))
    return float((x - y).norm() / y.norm())


def measure(name: str, tokens: int, timer: DeviceTimer) -> Iterator[float]:
    """Prints a row for each matmul, and yields its speed over PyTorch's."""
    all_cases = [*cases(MODELS[name], tokens)]
    works = [
        [defined(alone, case.operands), *([defined(*case.fused[:2])] if case.fused else [])]
        for case in all_cases
    ]
    # The kernels compile side by side, but the weights' large gradients are made one at a time.
    tasks: list[list[Work]] = [[]]
    for case, ours in zip(all_cases, works):
        if case.operands[1].ndim == 2:
            tasks[0] += ours
        else:
            tasks.append(ours)
    with ThreadPoolExecutor() as pool:
        [*pool.map(lambda task: [work().shape for work in task], tasks)]
    for case, ours in zip(all_cases, works):
        left, right, ends = case.operands
        peer = functools.partial(F.grouped_mm, left, right, offs=ends)
        assert error(ours[0], peer) < ERROR, case.name
        assert not case.fused or error(ours[1], peer, case.fused[2]) < ERROR, case.name
        theirs, time, *fused = timer.seconds(peer, *ours, repeats=7)
        flops = 2 * left.numel() * right.shape[-1]
        rates = [f"{flops / x / 1e12:.0f}" for x in (theirs, time, *fused)]
        cells = [name, case.name, *rates[:2], f"{theirs / time:.2f}", "".join(rates[2:])]
        print(f"| {' | '.join(cells)} |")
        yield theirs / time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Model | Matmul | PyTorch, TFLOP/s | distfuse | Ratio | With its neighbours fused |")
    print("| --- | --- | --: | --: | --: | --: |")
    timer = DeviceTimer()
    ratios = {name: [*measure(name, arguments.tokens, timer)] for name in arguments.models}
    means = {name: statistics.geometric_mean(x) for name, x in ratios.items()}
    print("\n" + ", ".join(f"{name}: {mean:.3f}" for name, mean in means.items()))
    print(f"geometric mean: {statistics.geometric_mean(means.values()):.3f}")


if __name__ == "__main__":
    main()
