"""The plans of standard programs, as `fd.explain` prints them, against the text in `golden/`.

A change to a cost, a heuristic or a pass shows here as a diff to review. If the diff is intended:

    REFRESH_GOLDEN=1 python -m pytest tests/planner/test_golden_plans.py

The inputs are meta tensors, so the plans are for H100s and need neither a GPU nor other ranks.
"""

import os
import re
from pathlib import Path

import pytest
import torch

import distfuse as df

GOLDEN = Path(__file__).with_name("golden")
TOKENS, HIDDEN, MLP, VOCABULARY = 2048, 4096, 14336, 128256
TP, DP = df.DeviceMesh(range(8), ["tp"]), df.DeviceMesh(range(8), ["dp"])
TWO_NODES = df.DeviceMesh(torch.arange(16).view(2, 8), ["dp", "tp"])
FIRST, SECOND = df.DeviceMesh([0]), df.DeviceMesh([8])
ROWS, COLUMNS = TP.sharding("tp", None), TP.sharding(None, "tp")
PROGRAMS = {}


def tensor(shape, sharding=None, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta"), sharding


def program(*tensors):
    """Registers a function of `fd.ops` and these inputs, which returns a list of outputs."""
    return lambda function: PROGRAMS.setdefault(function.__name__, (function, tensors))


def bf16(ops, x):
    return ops.cast(x, df.DataType.BFloat16)


def mlp(ops, x, up, down):
    return ops.linear(bf16(ops, ops.silu(ops.linear(x, up))), down)


def rms_norm(ops, x, weight):
    scale = ops.rsqrt(ops.sum(x * x, [1], True) / x.size(1) + 1e-6)
    return bf16(ops, x * scale * ops.broadcast_in_dim(weight, x.shape(), [1]))


TP_WEIGHTS = tensor((MLP, HIDDEN), ROWS), tensor((HIDDEN, MLP), COLUMNS)


@program(tensor((512, HIDDEN)), *TP_WEIGHTS)
def tensor_parallel_mlp(ops, x, up, down):
    """A column-parallel and a row-parallel linear layer take one all-reduce."""
    return [mlp(ops, x, up, down)]


@program(tensor((TOKENS, HIDDEN), ROWS), tensor((HIDDEN,)), *TP_WEIGHTS)
def sequence_parallel_block(ops, x, weight, up, down):
    """The norm and the residual stay sharded by token: one all-gather and one reduce-scatter."""
    return [ops.reshard(bf16(ops, x + mlp(ops, rms_norm(ops, x, weight), up, down)), ROWS)]


@program(*[tensor((8 * TOKENS, 512), DP.sharding("dp", None))] * 2)
def data_parallel_gradients(ops, x, grad):
    """The gradients of a weight and a bias are small, so their all-reduces share a bucket."""
    return [ops.matmul(ops.permute(grad, [1, 0]), x), bf16(ops, ops.sum(grad, [0]))]


@program(
    *[tensor((8 * TOKENS, HIDDEN), DP.sharding("dp", None))] * 2,
    tensor((HIDDEN, HIDDEN), DP.sharding("dp", None)),
)
def fsdp_linear(ops, x, grad, weight):
    """The weight is gathered once for both passes, and its gradient is reduce-scattered."""
    weight_grad = ops.reshard(ops.matmul(ops.permute(grad, [1, 0]), x), DP.sharding("dp", None))
    return [ops.linear(x, weight), ops.matmul(grad, weight), weight_grad]


@program(
    tensor((2 * TOKENS, HIDDEN), TWO_NODES.sharding("dp", None)),
    tensor((MLP, HIDDEN), TWO_NODES.sharding("tp", None)),
    tensor((HIDDEN, MLP), TWO_NODES.sharding(None, "tp")),
)
def mesh_across_nodes(ops, x, up, down):
    """Activations are summed within a node, and only a scalar loss crosses nodes."""
    y = mlp(ops, x, up, down)
    return [y, ops.sum(y * y)]


@program(tensor((TOKENS, VOCABULARY), COLUMNS), tensor((TOKENS, 1), dtype=torch.int64))
def vocabulary_parallel_cross_entropy(ops, logits, labels):
    """The logits are never gathered: the ranks exchange three numbers for each token."""
    shifted = logits - ops.max(logits, [1], True)
    picked = ops.take_along_axis(shifted, labels, 1)
    return [ops.sum(ops.log(ops.sum(ops.exp(shifted), [1], True)) - picked)]


@program(tensor((TOKENS,), dtype=torch.int64), tensor((VOCABULARY, HIDDEN), ROWS))
def vocabulary_parallel_embedding(ops, tokens, table):
    """Each rank looks up the rows that it has, and an all-reduce sums them."""
    return [ops.embedding_fwd(tokens, table)]


@program(
    tensor((1, TOKENS, HIDDEN)),
    *[tensor((HIDDEN, HIDDEN), ROWS)] * 3,
    tensor((HIDDEN, HIDDEN), COLUMNS),
)
def attention_by_heads(ops, x, query, key, value, output):
    """The sharding passes through the reshapes to the heads, so only the output is summed."""
    projected = (ops.reshape(ops.linear(x, w), [1, TOKENS, 32, 128]) for w in (query, key, value))
    attended = ops.sdpfa_fwd(*(ops.permute(y, [0, 2, 1, 3]) for y in projected))[0]
    return [ops.linear(ops.reshape(ops.permute(attended, [0, 2, 1, 3]), x.shape()), output)]


@program(tensor((TOKENS, HIDDEN), ROWS))
def all_to_all(ops, x):
    """Moving the shards to another axis takes one all-to-all, whose packing fuses."""
    return [ops.reshard(bf16(ops, ops.tanh(x)), COLUMNS)]


@program(tensor((1001, 512), ROWS))
def uneven_shards(ops, x):
    """Shards are padded to the largest for the all-gather, and the padding is sliced off."""
    centred = x - ops.sum(x, [0], True) / x.size(0)
    return [ops.reshard(bf16(ops, centred), TP.sharding(None, None))]


@program(
    tensor((TOKENS, HIDDEN), FIRST.sharding(None, None)),
    tensor((HIDDEN, HIDDEN), FIRST.sharding(None, None)),
    tensor((HIDDEN, HIDDEN), SECOND.sharding(None, None)),
)
def pipeline_send_recv(ops, x, first, second):
    """The first pipeline stage sends each of four microbatches while it computes the next."""
    hidden = ops.linear(ops.in_chunks(x, 0, 4), first)
    return [ops.linear(ops.reshard(hidden, SECOND.sharding(None, None)), second)]


@program(tensor((16 * TOKENS, HIDDEN), ROWS), *TP_WEIGHTS)
def chunked_overlap(ops, x, up, down):
    """These collectives are long enough to run in chunks beside the matmuls, unasked."""
    return [ops.reshard(mlp(ops, ops.reshard(x, TP.sharding(None, None)), up, down), ROWS)]


@program(*[tensor((TOKENS, HIDDEN))] * 2, tensor((HIDDEN,)))
def fused_norm(ops, x, residual, weight):
    """A residual addition and an RMS norm are one kernel."""
    total = bf16(ops, x + residual)
    return [total, rms_norm(ops, total, weight)]


@program(tensor((8192, 768)), tensor((3072, 768)), tensor((3072,)))
def matmul_with_epilogue(ops, x, weight, bias):
    """The bias and the activation fuse into the matmul's kernel."""
    return [bf16(ops, ops.silu(ops.linear(x, weight, bias)))]


def plan_of(function, tensors):
    with df.FusionDefinition() as fd:
        handles = [
            fd.define_tensor(
                [1 if n == 1 else -1 for n in x.shape],
                dtype=df.pytorch_utils.torch_dtype_to_nvfuser_dtype(x.dtype),
                sharding=sharding,
            )
            for x, sharding in tensors
        ]
        for output in function(fd.ops, *handles):
            fd.add_output(output)
    plan = re.sub(r" at \w+\.py:\d+", "", fd.explain([x for x, _ in tensors]))
    return f"# {function.__doc__}\n{plan}\n"


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_plan_is_the_golden_one(name, monkeypatch):
    for option in ("DISTFUSE_MATMUL", "DISTFUSE_OVERLAP"):
        monkeypatch.delenv(option, raising=False)
    plan, path = plan_of(*PROGRAMS[name]), GOLDEN / f"{name}.txt"
    if os.environ.get("REFRESH_GOLDEN"):
        path.write_text(plan)
    assert plan == path.read_text(), "If the change is intended, run with REFRESH_GOLDEN=1."


def test_every_golden_file_has_its_program():
    assert {path.stem for path in GOLDEN.iterdir()} == {*PROGRAMS}
