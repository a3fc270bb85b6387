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
GELU_SCALE, GELU_CUBIC = 0.7978845608028654, 0.044715
DATA_TYPES = {torch.bfloat16: DataType.BFloat16, torch.float32: DataType.Float}


@dataclass(frozen=True)
class Workload:
    inputs: str  # a letter each: "x" is a matrix, "w" a row
    outputs: str  # a letter each: "n" is narrowed to the inputs' type, "f" stays float32
    pytorch: Callable[..., Sequence[torch.Tensor]]
    distfuse: Callable[..., Sequence[Tensor]]

    def make_inputs(
        self, rows: int, columns: int, dtype: torch.dtype, device: str
    ) -> list[torch.Tensor]:
        shapes = {"x": (rows, columns), "w": (columns,)}
        return [torch.randn(shapes[kind], device=device).to(dtype) for kind in self.inputs]

    def eager(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        results = self.pytorch(*(x.float() for x in inputs))
        return [
            y.to(inputs[0].dtype) if kind == "n" else y for y, kind in zip(results, self.outputs)
        ]

    def define(self, inputs: Sequence[torch.Tensor]) -> FusionDefinition:
        with FusionDefinition() as fd:
            wide = [fd.ops.cast(fd.from_pytorch(x), DataType.Float) for x in inputs]
            for y, kind in zip(self.distfuse(fd.ops, *wide), self.outputs, strict=True):
                fd.add_output(fd.ops.cast(y, DATA_TYPES[inputs[0].dtype]) if kind == "n" else y)
        return fd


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


WORKLOADS = {
    "bias_gelu": Workload("xw", "n", lambda x, b: [F.gelu(x + b, approximate="tanh")], bias_gelu),
    "swiglu": Workload(
        "xx", "n", lambda g, u: [F.silu(g) * u], lambda ops, g, u: [ops.silu(g) * u]
    ),
    "softmax": Workload("x", "n", lambda x: [x.softmax(1)], softmax),
    "residual_rms_norm": Workload(
        "xxw",
        "nn",
        lambda x, r, w: [h := x + r, F.rms_norm(h, w.shape, w, EPSILON)],
        residual_rms_norm,
    ),
    "layer_norm": Workload(
        "xww", "nff", lambda x, w, b: torch.native_layer_norm(x, w.shape, w, b, EPSILON), layer_norm
    ),
}
