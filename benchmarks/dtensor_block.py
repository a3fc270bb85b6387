"""The block of examples/transformer_block.py, as a module that DTensor parallelises."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from examples.transformer_block import EPSILON, Config

Tensors = dict[str, torch.Tensor]


def linear(weight: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


def norm(weight: torch.Tensor) -> nn.RMSNorm:
    layer = nn.RMSNorm(weight.shape, EPSILON, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


class Attention(nn.Module):
    """Between its projections, attention works on plain tensors that hold this rank's heads."""

    def __init__(self, c: Config, t: Tensors) -> None:
        super().__init__()
        self.head_width, self.cos, self.sin = c.head_width, t["cos"], t["sin"]
        self.wq, self.wk, self.wv, self.wo = (linear(t[n]) for n in ("wq", "wk", "wv", "wo"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            w(x).unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for w in (self.wq, self.wk, self.wv)
        )
        heads = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        return self.wo(heads.transpose(1, 2).flatten(2))

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return x * self.cos + torch.cat([-high, low], -1) * self.sin


class Mlp(nn.Module):
    def __init__(self, t: Tensors) -> None:
        super().__init__()
        self.gate, self.up, self.down = (linear(t[n]) for n in ("w_gate", "w_up", "w_down"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Takes and returns a DTensor that is sharded along the sequence."""

    def __init__(self, c: Config, t: Tensors) -> None:
        super().__init__()
        self.attention_norm, self.attention = norm(t["attention_norm"]), Attention(c, t)
        self.mlp_norm, self.mlp = norm(t["mlp_norm"]), Mlp(t)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def parallel_block(c: Config, inputs: Tensors, mesh: DeviceMesh) -> nn.Module:
    """Shards as Megatron does: attention and MLP each all-gather, and then reduce-scatter."""
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    scatter = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    plan = {
        "*_norm": SequenceParallel(),
        "attention": gather,
        "attention.w[qkv]": ColwiseParallel(),
        "attention.wo": scatter,
        "mlp": gather,
        "mlp.gate": ColwiseParallel(),
        "mlp.up": ColwiseParallel(),
        "mlp.down": scatter,
    }
    return parallelize_module(Block(c, inputs), mesh, plan, src_data_rank=None)
