"""Attention by each of PyTorch's fused kernels, and a mock of one of CUDA's for jobs on CPUs.

The CPU's own kernel has neither dropout nor a gradient for its mask.
"""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

_BACKENDS = {
    "flash_attention_for_cpu": SDPBackend.FLASH_ATTENTION,
    "flash_attention": SDPBackend.FLASH_ATTENTION,
    "efficient_attention": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn_attention": SDPBackend.CUDNN_ATTENTION,
}
_ON_CPUS = ("flash_attention_for_cpu", "efficient_attention")
KERNELS = [*_BACKENDS]


def marked(kernel, *values):
    """Returns a test's parameter, marked `gpu` if the kernel needs one."""
    return pytest.param(kernel, *values, marks=[] if kernel in _ON_CPUS else [pytest.mark.gpu])


def dtype_for(kernel):
    return torch.float32 if kernel in _ON_CPUS else torch.float16


@contextlib.contextmanager
def attention_by(kernel, device):
    """Gives a function like `F.scaled_dot_product_attention`."""
    if kernel not in _ON_CPUS if device.type == "cpu" else kernel.endswith("for_cpu"):
        pytest.skip(f"{kernel} does not run on {device}")
    if kernel == "efficient_attention" and device.type == "cpu":
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl(f"_scaled_dot_product_{kernel}", _mock_forward, "CPU")
            library.impl(f"_scaled_dot_product_{kernel}_backward", _mock_backward, "CPU")
            yield _call_mock
        return

    def attention(*args, **options):
        with sdpa_kernel(_BACKENDS[kernel]):
            return F.scaled_dot_product_attention(*args, **options)

    yield attention


def _call_mock(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, enable_gqa=False):
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(q, k, v, attn_mask, True, dropout_p, is_causal)[0]


def _weights(q, k, bias, dropout, causal, seed):
    """As in CUDA's kernels, the mask depends on the seed and on positions in this very call."""
    scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if bias is None else bias)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return scores.softmax(-1), (draws >= dropout) / (1 - dropout), scores.logsumexp(-1)


def _mock_forward(q, k, v, bias, with_log_sum_exp, dropout=0.0, causal=False):
    seed = torch.randint(1 << 31, ())
    weights, kept, log_sum_exp = _weights(q, k, bias, dropout, causal, seed)
    return weights * kept @ v, F.pad(log_sum_exp, (0, -q.shape[2] % 32)), seed, seed * 0


def _mock_backward(grad, q, k, v, bias, y, log_sum_exp, seed, _, dropout, wanted, causal=False):
    weights, kept, _ = _weights(q, k, bias, dropout, causal, seed)
    shares = weights * kept * (grad @ v.mT)
    scores = shares - weights * shares.sum(-1, keepdim=True)
    scaled = scores / q.shape[-1] ** 0.5
    of_bias = scores.sum_to_size(bias.shape) if wanted[3] else None
    return scaled @ k, scaled.mT @ q, (weights * kept).mT @ grad, of_bias
