"""Memory-bound workloads on an M x N matrix, each written for PyTorch and for distfuse.

Both forms get their inputs as float32. Outputs are stored in the inputs' type, except for
statistics and sums.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from distfuse import DataType, FusionDefinition, Tensor

EPSILON = 1e-5
HEAD = 128
CHANNELS, GROUPS = 320, 32
DROPOUT = 0.1
GELU_SCALE, GELU_CUBIC = 0.7978845608028654, 0.044715
DATA_TYPES = {torch.bfloat16: DataType.BFloat16, torch.float32: DataType.Float}


@dataclass(frozen=True)
class Workload:
    inputs: str  # a letter each; see `make_inputs`
    outputs: str  # a letter each: "n" is narrowed to the inputs' type, "f" stays as it is
    pytorch: Callable[..., Sequence[torch.Tensor]]
    distfuse: Callable[..., Sequence[Tensor]]
    # For a workload with dropout: the reference, which takes the inputs and the mask it drew.
    given_mask: Callable[..., Sequence[torch.Tensor]] | None = None

    def make_inputs(
        self, rows: int, columns: int, dtype: torch.dtype, device: str
    ) -> list[torch.Tensor]:
        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, device=device).to(dtype)

        makers = {
            "x": lambda: normal(rows, columns),
            "w": lambda: normal(columns),  # a weight or a bias
            "s": lambda: 0.5 + torch.rand(rows, 1, device=device),  # a saved statistic
            "h": lambda: normal(columns // HEAD, rows, HEAD),  # heads
            "l": lambda: torch.randint(columns, (rows, 1), device=device),  # labels
            "i": lambda: normal(rows, CHANNELS, columns),  # images
            "c": lambda: normal(CHANNELS, 1),  # a weight or a bias for each channel
            "a": lambda: normal(rows, HEAD),  # RoPE's cosines or sines
        }
        return [makers[kind]() for kind in self.inputs]

    def takes(self, columns: int) -> bool:
        return "h" not in self.inputs or columns % HEAD == 0

    def eager(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self._narrowed(self.pytorch(*map(_widened, inputs)), inputs[0].dtype)

    def expected(
        self, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        if self.given_mask is None:
            return self.eager(*inputs)
        return self._narrowed(self.given_mask(*map(_widened, inputs), results[-1]), inputs[0].dtype)

    def _narrowed(self, results: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
        return [y.to(dtype) if kind == "n" else y for y, kind in zip(results, self.outputs)]

    def define(self, inputs: Sequence[torch.Tensor]) -> FusionDefinition:
        with FusionDefinition() as fd:
            handles = [(fd.from_pytorch(x), x.is_floating_point()) for x in inputs]
            wide = [fd.ops.cast(x, DataType.Float) if is_float else x for x, is_float in handles]
            for y, kind in zip(self.distfuse(fd.ops, *wide), self.outputs, strict=True):
                fd.add_output(fd.ops.cast(y, DATA_TYPES[inputs[0].dtype]) if kind == "n" else y)
        return fd


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() else x


def row_mean(ops: Any, x: Tensor) -> Tensor:
    return ops.sum(x, [1], keepdim=True) / x.size(1)


def bias_gelu(ops: Any, x: Tensor, bias: Tensor) -> list[Tensor]:
    h = x + bias
    return [0.5 * h * (1.0 + ops.tanh(GELU_SCALE * (h + GELU_CUBIC * h * h * h)))]


def softmax(ops: Any, x: Tensor) -> list[Tensor]:
    e = ops.exp(x - ops.max(x, [1], keepdim=True))
    return [e * ops.reciprocal(ops.sum(e, [1], keepdim=True))]


def residual_rms_norm(ops: Any, x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
    h = x + residual
    return [h, h * ops.rsqrt(row_mean(ops, h * h) + EPSILON) * weight]


def layer_norm(ops: Any, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    variance, mean = ops.var_mean(x, [1], correction=0, keepdim=True)
    rstd = ops.rsqrt(variance + EPSILON)
    return [(x - mean) * rstd * weight + bias, mean, rstd]


def gelu_backward(ops: Any, x: Tensor, grad: Tensor, bias: Tensor) -> list[Tensor]:
    h = x + bias
    square = h * h
    t = ops.tanh(GELU_SCALE * (h + GELU_CUBIC * square * h))
    slope = GELU_SCALE + 3 * GELU_CUBIC * GELU_SCALE * square
    result = grad * (0.5 * (1.0 + t) + 0.5 * h * (1.0 - t * t) * slope)
    return [result, ops.sum(result, [0])]


def eager_gelu_backward(
    x: torch.Tensor, grad: torch.Tensor, bias: torch.Tensor
) -> list[torch.Tensor]:
    result = torch.ops.aten.gelu_backward(grad, x + bias, approximate="tanh")
    return [result, result.sum(0)]


def rope(ops: Any, x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    *rows, _ = x.shape()
    low, high = (
        ops.slice(x, [0, 0, start], [*rows, start + HEAD // 2]) for start in (0, HEAD // 2)
    )
    return [x * cos + ops.cat([-high, low], 2) * sin]


def eager_rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> list[torch.Tensor]:
    low, high = x.chunk(2, -1)
    return [x * cos + torch.cat([-high, low], -1) * sin]


def add_transposed(ops: Any, x: Tensor, y: Tensor) -> list[Tensor]:
    return [ops.stride_order(ops.permute(x + y, [1, 0]), [1, 0])]


def rms_norm_backward(
    ops: Any, x: Tensor, grad: Tensor, weight: Tensor, rstd: Tensor
) -> list[Tensor]:
    normed, scaled = x * rstd, grad * weight
    return [(scaled - normed * row_mean(ops, scaled * normed)) * rstd, ops.sum(grad * normed, [0])]


def eager_rms_norm_backward(
    x: torch.Tensor, grad: torch.Tensor, weight: torch.Tensor, rstd: torch.Tensor
) -> list[torch.Tensor]:
    normed, scaled = x * rstd, grad * weight
    return [(scaled - normed * (scaled * normed).mean(1, True)) * rstd, (grad * normed).sum(0)]


def layer_norm_backward(
    ops: Any, x: Tensor, grad: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor
) -> list[Tensor]:
    normed, scaled = (x - mean) * rstd, grad * weight
    result = (scaled - row_mean(ops, scaled) - normed * row_mean(ops, scaled * normed)) * rstd
    return [result, ops.sum(grad * normed, [0]), ops.sum(grad, [0])]


def eager_layer_norm_backward(
    x: torch.Tensor,
    grad: torch.Tensor,
    weight: torch.Tensor,
    mean: torch.Tensor,
    rstd: torch.Tensor,
) -> Sequence[torch.Tensor]:
    return torch.ops.aten.native_layer_norm_backward(
        grad, x, weight.shape, mean, rstd, weight, weight, [True] * 3
    )


def batch_norm_relu(ops: Any, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    variance, mean = ops.var_mean(x, [0], correction=0)
    return [ops.relu((x - mean) * ops.rsqrt(variance + EPSILON) * weight + bias)]


def eager_batch_norm_relu(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> list[torch.Tensor]:
    variance, mean = torch.var_mean(x, 0, correction=0)
    return [((x - mean) * (variance + EPSILON).rsqrt() * weight + bias).relu()]


WORKLOADS = {
    "bias_gelu": Workload("xw", "n", lambda x, b: [F.gelu(x + b, approximate="tanh")], bias_gelu),
    "gelu_backward": Workload("xxw", "nn", eager_gelu_backward, gelu_backward),
    "swiglu": Workload(
        "xx", "n", lambda g, u: [F.silu(g) * u], lambda ops, g, u: [ops.silu(g) * u]
    ),
    "rope": Workload("haa", "n", eager_rope, rope),
    "add_transposed": Workload("xx", "n", lambda x, y: [(x + y).T.contiguous()], add_transposed),
    "row_sums": Workload("x", "f", lambda x: [x.sum(1)], lambda ops, x: [ops.sum(x, [1])]),
    "column_sums": Workload("x", "f", lambda x: [x.sum(0)], lambda ops, x: [ops.sum(x, [0])]),
    "sum_of_squares": Workload(
        "x", "f", lambda x: [(x * x).sum()], lambda ops, x: [ops.sum(x * x)]
    ),
    "softmax": Workload("x", "n", lambda x: [x.softmax(1)], softmax),
    "softmax_backward": Workload(
        "xx",
        "n",
        lambda y, g: [y * (g - (y * g).sum(1, True))],
        lambda ops, y, g: [y * (g - ops.sum(y * g, [1], True))],
    ),
    "residual_rms_norm": Workload(
        "xxw",
        "nn",
        lambda x, r, w: [h := x + r, F.rms_norm(h, w.shape, w, EPSILON)],
        residual_rms_norm,
    ),
    "rms_norm_backward": Workload("xxws", "nn", eager_rms_norm_backward, rms_norm_backward),
    "layer_norm": Workload(
        "xww", "nff", lambda x, w, b: torch.native_layer_norm(x, w.shape, w, b, EPSILON), layer_norm
    ),
    "layer_norm_backward": Workload("xxwss", "nnn", eager_layer_norm_backward, layer_norm_backward),
    "batch_norm_relu": Workload("xww", "n", eager_batch_norm_relu, batch_norm_relu),
}
