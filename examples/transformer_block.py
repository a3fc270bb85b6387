"""A Llama block, tensor- and sequence-parallel, checked against unsharded PyTorch.

launch/mpirun.sh -np 2 python examples/transformer_block.py [--dtype bfloat16] [--dp 2]
"""

import argparse
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import distfuse as df
from distfuse import DataType, FusionDefinition, Tensor

EPSILON = 1e-5
# The largest error relative to the output's norm: a few times the rounding of each type.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
DATA_TYPES = {torch.float32: DataType.Float, torch.bfloat16: DataType.BFloat16}

# For each axis of each input, the mesh axis that shards it.
LAYOUT = {
    "x": ("dp", "tp", None),  # sequence parallelism: outside the matmuls, tp shards the sequence
    "cos": (None, None),
    "sin": (None, None),
    "attention_norm": (None,),
    "wq": ("tp", None),
    "wk": ("tp", None),
    "wv": ("tp", None),
    "wo": (None, "tp"),
    "mlp_norm": (None,),
    "w_gate": ("tp", None),
    "w_up": ("tp", None),
    "w_down": (None, "tp"),
}


@dataclass(frozen=True)
class Config:
    batch: int = 2
    length: int = 64
    heads: int = 8
    head_width: int = 32
    mlp_width: int = 704
    dtype: torch.dtype = torch.float32
    chunks: int = 1  # of the batch, so that one chunk communicates while another computes

    @property
    def width(self) -> int:
        return self.heads * self.head_width


def make_inputs(c: Config) -> dict[str, torch.Tensor]:
    """Returns the global tensors, which are the same on every rank."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    def weight(rows: int, columns: int) -> torch.Tensor:
        return normal(rows, columns) / columns**0.5

    frequencies = 10000 ** (-torch.arange(0, c.head_width, 2) / c.head_width)
    angles = torch.outer(torch.arange(c.length), frequencies).repeat(1, 2)
    inputs = {"x": normal(c.batch, c.length, c.width), "cos": angles.cos(), "sin": angles.sin()}
    inputs |= {name: 1 + normal(c.width) / 10 for name in ("attention_norm", "mlp_norm")}
    inputs |= {name: weight(c.width, c.width) for name in ("wq", "wk", "wv", "wo")}
    inputs |= {name: weight(c.mlp_width, c.width) for name in ("w_gate", "w_up")}
    inputs["w_down"] = weight(c.width, c.mlp_width)
    return {name: inputs[name].to(c.dtype) for name in LAYOUT}


def distributed(
    inputs: dict[str, torch.Tensor], mesh: df.DeviceMesh, device: torch.device
) -> list[df.DistributedTensor]:
    return [df.distribute(inputs[n].to(device), mesh.sharding(*a)) for n, a in LAYOUT.items()]


def define_block(c: Config, mesh: df.DeviceMesh) -> FusionDefinition:
    """All shapes are global. Only the shardings say that there is more than one rank."""
    dtype = DATA_TYPES[c.dtype]
    by_token, by_batch = mesh.sharding(*LAYOUT["x"]), mesh.sharding("dp", None, None)

    def norm_and_gather(x: Tensor, scale: Tensor) -> Tensor:
        mean_square = ops.sum(x * x, [2], keepdim=True) / c.width
        normed = ops.cast(x * ops.rsqrt(mean_square + EPSILON) * scale, dtype)
        return ops.reshard(normed, by_batch)

    def add_and_scatter(residual: Tensor, update: Tensor) -> Tensor:
        return ops.cast(residual + ops.reshard(update, by_token), dtype)

    def split_heads(x: Tensor) -> Tensor:
        heads = ops.reshape(x, [x.size(0), x.size(1), c.heads, c.head_width])
        return ops.permute(heads, [0, 2, 1, 3])

    def rotate(x: Tensor) -> Tensor:
        *rows, end = x.shape()
        low = ops.slice(x, [0, 0, 0, 0], [*rows, c.head_width // 2])
        high = ops.slice(x, [0, 0, 0, c.head_width // 2], [*rows, end])
        rotated = ops.cat([-high, ops.cast(low, DataType.Float)], 3)
        return ops.cast(x * t["cos"] + rotated * t["sin"], dtype)

    with FusionDefinition() as fd:
        ops = fd.ops
        t = {
            name: fd.define_tensor([-1] * len(axes), dtype=dtype, sharding=mesh.sharding(*axes))
            for name, axes in LAYOUT.items()
        }
        x = ops.in_chunks(t["x"], 0, c.chunks) if c.chunks > 1 else t["x"]
        h = norm_and_gather(x, t["attention_norm"])
        q, k, v = (split_heads(ops.linear(h, t[name])) for name in ("wq", "wk", "wv"))
        heads, *_ = ops.sdpfa_fwd(rotate(q), rotate(k), v, is_causal=True)
        attended = ops.reshape(ops.permute(heads, [0, 2, 1, 3]), x.shape())
        x = add_and_scatter(x, ops.linear(attended, t["wo"]))

        h = norm_and_gather(x, t["mlp_norm"])
        gate = ops.cast(ops.linear(h, t["w_gate"]), DataType.Float)
        hidden = ops.cast(ops.silu(gate) * ops.linear(h, t["w_up"]), dtype)
        fd.add_output(add_and_scatter(x, ops.linear(hidden, t["w_down"])))
    return fd


def reference_block(c: Config, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """Computes the block in eager PyTorch, unsharded and in float64."""
    t = {name: tensor.double() for name, tensor in inputs.items()}

    def split_heads(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(2, (c.heads, c.head_width)).transpose(1, 2)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return x * t["cos"] + torch.cat([-high, low], -1) * t["sin"]

    x = t["x"]
    h = F.rms_norm(x, [c.width], t["attention_norm"], EPSILON)
    q, k, v = (split_heads(F.linear(h, t[name])) for name in ("wq", "wk", "wv"))
    heads = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x = x + F.linear(heads.transpose(1, 2).flatten(2), t["wo"])
    h = F.rms_norm(x, [c.width], t["mlp_norm"], EPSILON)
    return x + F.linear(F.silu(F.linear(h, t["w_gate"])) * F.linear(h, t["w_up"]), t["w_down"])


def run(c: Config, mesh: df.DeviceMesh, device: torch.device) -> tuple[str, float]:
    """Returns this rank's plan, and the relative error of the whole output."""
    inputs = make_inputs(c)
    fd, shards = define_block(c, mesh), distributed(inputs, mesh, device)
    (output,) = fd.execute(shards)
    expected = reference_block(c, inputs)
    error = (output.full_tensor().cpu().double() - expected).norm() / expected.norm()
    return fd.explain(shards), error.item()


def run_and_report(c: Config, mesh: df.DeviceMesh) -> None:
    communicator = df.Communicator.instance()
    plan, error = run(c, mesh, communicator.device)
    tolerance = TOLERANCES[c.dtype]
    if communicator.rank() == 0:
        print(f"The plan of rank 0 in the {mesh}, on {communicator.device}:\n{plan}\n")
        print(f"Relative error against unsharded PyTorch: {error:.1e} (allowed: {tolerance:.0e})")
    if not error <= tolerance:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--dp", type=int, default=1, help="the data-parallel size")
    arguments = parser.parse_args()

    communicator = df.Communicator.instance()
    if arguments.dp < 1 or communicator.size() % arguments.dp:
        parser.error(f"--dp must divide the number of ranks, {communicator.size()}")
    mesh = df.DeviceMesh(torch.arange(communicator.size()).reshape(arguments.dp, -1), ("dp", "tp"))
    run_and_report(Config(dtype=getattr(torch, arguments.dtype)), mesh)


if __name__ == "__main__":
    main()
