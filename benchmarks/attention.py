"""Times both passes of attention: distfuse's kernels and library path, FlexAttention and cuDNN.

python benchmarks/attention.py [--quick] [--variants window causal] [--lengths 4096] [--json FILE]
python benchmarks/attention.py --sweep --variants causal --lengths 8192 --widths 128

distfuse compiles attention as a model writes it, with a dense mask; the causal one is transformers'
own. FlexAttention gets its block mask for free, while ours is made in every call. `--sweep` times
each generated kernel in each configuration that its scheduler could choose.
"""

import argparse
import functools
import itertools
import json
import math
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import LlamaConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import create_causal_mask

if not __package__:  # run as a script
    sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.timing import DeviceTimer
from distfuse import FusionCache
from distfuse.codegen.schedulers import attention as scheduler

VARIANTS = ("causal", "window", "padded", "documents", "soft_cap")
LENGTHS, WIDTHS = (1024, 4096, 16384), (64, 128)
TOKENS, HIDDEN, GROUP = 16384, 2048, 4
WINDOW, CAP, DOCUMENTS = 512, 50.0, 4  # the last is how many a sample has, on average
ENGINES = ("fused", "library", "flex", "cudnn")

Step = Callable[[], Sequence[Tensor]]  # returns the output, and the gradients of q, k and v


@dataclass(frozen=True)
class Case:
    variant: str
    length: int
    width: int


class Problem:
    """A case's tensors, and each engine's way of computing it."""

    def __init__(
        self, case: Case, device: str = "cuda", tokens: int = TOKENS, hidden: int = HIDDEN
    ) -> None:
        torch.manual_seed(0)
        self.case, batch, heads = case, max(tokens // case.length, 1), hidden // case.width
        *self.inputs, self.gradient = (
            torch.randn(batch, case.length, n, case.width, device=device).bfloat16().transpose(1, 2)
            for n in (heads, heads // GROUP, heads // GROUP, heads)
        )
        self.positions = torch.arange(case.length, device=device)
        self.kept = self.positions < (1 + torch.rand(batch, 1, device=device)) * case.length / 2
        starts = torch.rand(batch, case.length, device=device) < (DOCUMENTS - 1) / case.length
        self.documents = starts.cumsum(1)
        self._config = LlamaConfig(attn_implementation="sdpa")
        self._layer = torch.nn.Module()
        self._layer.__dict__.update(is_causal=True, num_key_value_groups=GROUP)

    def allows(self, sample: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """The mask, of one element for FlexAttention, and of all at once for `dense_mask`."""
        causal = key <= query
        match self.case.variant:
            case "window":
                return causal & (query - key < WINDOW)
            case "padded":
                return causal & self.kept[sample, key]
            case "documents":
                return causal & (self.documents[sample, query] == self.documents[sample, key])
        return causal

    def dense_mask(self) -> Tensor:
        device, samples = self.positions.device, len(self.kept)
        positions = torch.arange(self.case.length, device=device)
        sample = torch.arange(samples, device=device).view(-1, 1, 1, 1)
        return self.allows(sample, positions.view(1, 1, -1, 1), positions.view(1, 1, 1, -1))

    def _capped(self, scores: Tensor) -> Tensor:
        return torch.tanh(scores / CAP) * CAP if self.case.variant == "soft_cap" else scores

    def _written_out(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        scores = self._capped(q @ k.mT * self.case.width**-0.5)
        return scores.masked_fill(~mask, -math.inf).softmax(-1) @ v

    def as_in_a_model(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.case.variant == "causal":
            mask: Any = create_causal_mask(self._config, q[:, 0], None, None)
            return sdpa_attention_forward(self._layer, q, k, v, mask)[0].transpose(1, 2)
        k, v = (x[:, :, None].expand(-1, -1, GROUP, -1, -1).flatten(1, 2) for x in (k, v))
        if self.case.variant == "soft_cap":
            return self._written_out(q, k, v, self.dense_mask())
        return F.scaled_dot_product_attention(q, k, v, self.dense_mask())

    def _step(self, attend: Callable[..., Any]) -> Step:
        leaves = [x.detach().requires_grad_() for x in self.inputs]

        def step() -> Sequence[Tensor]:
            output = attend(*leaves)
            return output.detach(), *torch.autograd.grad(output, leaves, self.gradient)

        step()  # compiles both passes
        return step

    def ours(self, mode: str) -> Step:
        """Returns a step that is planned under `mode`, which its plans keep from then on."""

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            assert mode  # Dynamo then captures a graph for each mode.
            return self.as_in_a_model(q, k, v)

        plans: list[str] = []
        options: dict[str, Any] = {"explain": plans.append}
        with mock.patch.dict(os.environ, DISTFUSE_ATTENTION=mode):
            FusionCache.reset()
            step = self._step(
                torch.compile(attend, backend="distfuse", dynamic=False, options=options)
            )
        assert all(("Launch[attention_" in x) == (mode == "fused") for x in plans), plans
        return step

    def flex(self) -> Step:
        # FlexAttention tells the two apart by their number of parameters, so methods will not do.
        def mask(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self.allows(sample, query, key)

        def score(x: Tensor, sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return self._capped(x)

        length, device = self.case.length, self.positions.device
        blocks = create_block_mask(mask, len(self.kept), None, length, length, device)
        attend = torch.compile(flex_attention, dynamic=False)
        return self._step(lambda *x: attend(*x, score, blocks, enable_gqa=True))

    def cudnn(self) -> Step:
        mask = None if self.case.variant == "causal" else self.dense_mask()

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return F.scaled_dot_product_attention(
                    q, k, v, mask, is_causal=mask is None, enable_gqa=True
                )

        return self._step(attend)

    @functools.cached_property
    def _expected(self) -> list[Tensor]:
        """The results for the first sample's first group of heads in float64, a head at a time."""
        q, k, v = (x[0, :n].double().requires_grad_() for x, n in zip(self.inputs, (GROUP, 1, 1)))
        mask, outputs = self.dense_mask()[0, 0], []
        for head in range(GROUP):
            output = self._written_out(q[head], k[0], v[0], mask)
            torch.autograd.backward(output, self.gradient[0, head].double())
            outputs.append(output.detach())
        return [torch.stack(outputs), *(x.grad for x in (q, k, v) if x.grad is not None)]

    def error(self, step: Step) -> float:
        """Returns the largest error of the four results, each relative to its norm."""
        pairs = zip(step(), self._expected, strict=True)
        return torch.stack([(x[0, : len(y)] - y).norm() / y.norm() for x, y in pairs]).max().item()

    def flops(self) -> float:
        """Counts seven matmuls on the scores that the mask allows, as is usual."""
        allowed = self.dense_mask().flatten(1).sum(1).double().mean().item()
        return 14 * allowed * self.gradient.numel() / self.case.length


def measure(case: Case, timer: DeviceTimer) -> dict[str, float]:
    torch.compiler.reset()
    p = Problem(case)
    steps = {"fused": p.ours("fused"), "flex": p.flex()}
    if case.variant != "soft_cap":  # which no library kernel has, so all scores would be stored
        steps["library"] = p.ours("library")
        try:
            steps["cudnn"] = p.cudnn()
        except RuntimeError as error:
            print(f"cuDNN refuses {case}: {error}", file=sys.stderr)
    errors = {f"{name} error": p.error(step) for name, step in steps.items()}
    return dict(zip(steps, timer.seconds(*steps.values(), lead=2))) | errors | {"flops": p.flops()}


def compare(cases: Sequence[Case], path: Path | None) -> None:
    print("Each cell has the time in ms, and the error against float64 in thousandths.\n")
    print(f"| Variant | Length | Width | {' | '.join(ENGINES)} | TFLOP/s, fused |")
    print("| --- |" + " --: |" * (len(ENGINES) + 3))
    timer, results = DeviceTimer(), dict[Case, dict[str, float]]()
    for case in cases:
        x = results[case] = measure(case, timer)
        cells = (
            f"{x[e] * 1e3:.3f}, {x[e + ' error'] * 1e3:.1f}" if e in x else "" for e in ENGINES
        )
        row = *asdict(case).values(), *cells, f"{x['flops'] / x['fused'] / 1e12:.0f}"
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if path:
            path.write_text(json.dumps([asdict(c) | figures for c, figures in results.items()]))
    print()
    for ours, (peer, is_causal) in itertools.product(
        ENGINES[:2], [("flex", False), ("cudnn", True)]
    ):
        kind = (x for case, x in results.items() if (case.variant == "causal") == is_causal)
        if chosen := [x for x in kind if ours in x and peer in x]:
            speed = statistics.geometric_mean(x[peer] / x[ours] for x in chosen)
            print(f"{ours}, {'causal' if is_causal else 'the others'}: {speed:.3f} times {peer}")
    if ratios := [x["fused error"] / x["cudnn error"] for x in results.values() if "cudnn" in x]:
        print(f"fused: at most {torch.tensor(ratios).max():.2f} times cuDNN's error")


def sweep(case: Case) -> None:
    """Prints each kernel's times. A step tries the n-th configuration of all of them at once."""
    p, default = Problem(case), scheduler.choose
    times: dict[str, dict[Any, str]] = defaultdict(dict)
    for n in itertools.count():
        tried = {}

        def choose(*args: Any, n: int = n, tried: dict[str, Any] = tried) -> Any:
            fitting = [x for x in scheduler.candidates(*args) if x.rows > 64 and x.columns > 32]
            configs = [*dict.fromkeys([default(*args), *fitting])]
            if n < len(configs):
                tried[f"attention_{args[1].value}"] = configs[n]
            return configs[n % len(configs)]

        torch.compiler.reset()
        with mock.patch.object(scheduler, "choose", choose):
            step = p.ours("fused")
        if not tried:
            break
        error = p.error(step)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(10):
                step()
            torch.cuda.synchronize()
        for event in (x for x in profile.key_averages() if x.key in tried):
            remark = f"error {error * 1e3:.1f}" + ", the default" * (n == 0)
            times[event.key][tried[event.key]] = f"{event.device_time:9.1f} us, {remark}"
    for kernel, by_config in times.items():
        print(f"\n{kernel}, {case}")
        print(*sorted(f"{text}: {config}" for config, text in by_config.items()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS)
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument(
        "--quick", action="store_true", help="only length 4096, and widths by turns"
    )
    parser.add_argument("--sweep", action="store_true", help="time the kernels' configurations")
    parser.add_argument("--json", type=Path, help="where to save each case's figures")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    cases = [
        Case(*x) for x in itertools.product(arguments.variants, arguments.lengths, arguments.widths)
    ]
    if arguments.quick:
        widths = itertools.cycle(arguments.widths[::-1])
        cases = [Case(variant, 4096, next(widths)) for variant in arguments.variants]
    if not arguments.sweep:
        compare(cases, arguments.json)
    for case in cases if arguments.sweep else ():
        sweep(case)


if __name__ == "__main__":
    main()
