"""Attention by each of PyTorch's fused kernels, and mocks of CUDA's for jobs on CPUs.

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
        with mocks_of_cuda():
            yield _call_mock
        return

    def attention(*args, **options):
        with sdpa_kernel(_BACKENDS[kernel]):
            return F.scaled_dot_product_attention(*args, **options)

    yield attention


def _call_mock(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, enable_gqa=False):
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*q.shape[:3], k.shape[2])
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(q, k, v, attn_mask, True, dropout_p, is_causal)[0]


@contextlib.contextmanager
def mocks_of_cuda():
    """Lets CPU tensors into CUDA's kernels. Each mock refuses what its kernel would get wrong."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, (forward, backward) in _MOCKS.items():
            library.impl(f"_scaled_dot_product_{name}_attention", forward, "CPU")
            library.impl(f"_scaled_dot_product_{name}_attention_backward", backward, "CPU")
        yield


def _scores(q, k, bias, last_key, scale):
    """`last_key` is that of the first query, or None without a causal mask."""
    assert q.numel() and k.numel() and q.stride(3) == k.stride(3) == 1
    k = k.float().repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = q.float() @ k.mT * (scale or q.shape[3] ** -0.5) + (0 if bias is None else bias)
    if last_key is None:
        return scores
    assert bias is None
    return scores.masked_fill(torch.ones_like(scores).triu(last_key + 1).bool(), -torch.inf)


def _kept(shape, dropout, seed):
    """As in CUDA's kernels, the mask depends on the seed and on positions in this very call."""
    if not dropout:
        return 1
    draws = torch.rand(shape, generator=torch.Generator().manual_seed(int(seed)))
    return (draws >= dropout) / (1 - dropout)


def _forward(q, k, v, *options, dropout=0.0, seed=None):
    scores = _scores(q, k, *options)
    rows = scores.logsumexp(-1).nan_to_num(neginf=0)
    weights = (scores - rows[..., None]).exp() * _kept(scores.shape, dropout, seed)
    return (weights @ v.float().repeat_interleave(q.shape[1] // v.shape[1], 1)).to(q.dtype), rows


def _backward(grad, q, k, v, y, rows, *options, dropout=0.0, seed=None):
    assert rows.is_contiguous()
    scores, copies, grad = _scores(q, k, *options), q.shape[1] // k.shape[1], grad.float()
    weights = (scores - rows[..., : q.shape[2], None]).exp()
    kept = _kept(scores.shape, dropout, seed)
    keys, values = (x.float().repeat_interleave(copies, 1) for x in (k, v))
    of_scores = weights * (kept * (grad @ values.mT) - (grad * y).sum(-1, keepdim=True))
    scaled = of_scores * (options[-1] or q.shape[3] ** -0.5)
    by_head = scaled.mT @ q.float(), (weights * kept).mT @ grad
    summed = (x.unflatten(1, (-1, copies)).sum(2) for x in by_head)
    return tuple(x.to(q.dtype) for x in (scaled @ keys, *summed, of_scores))


def _efficient_options(q, k, bias, causal, scale):
    assert q.shape[1] == k.shape[1]
    assert bias is None or (bias.shape == (*q.shape[:3], k.shape[2]) and bias.dtype is q.dtype)
    assert bias is None or not any(x % 8 for x in (*bias.stride()[:3], bias.storage_offset()))
    return bias, 0 if causal else None, scale


def _efficient(q, k, v, bias, with_rows, dropout=0.0, causal=False, *, scale=None):
    seed, options = torch.randint(1 << 31, ()), _efficient_options(q, k, bias, causal, scale)
    y, rows = _forward(q, k, v, *options, dropout=dropout, seed=seed)
    return y, F.pad(rows, (0, -q.shape[2] % 32)) if with_rows else rows[..., :0], seed, seed * 0


def _efficient_backward(
    grad, q, k, v, bias, y, rows, seed, _, dropout, wanted, causal=False, *, scale=None
):
    assert rows.shape[2] % 32 == 0
    options = _efficient_options(q, k, bias, causal, scale)
    *gradients, of_bias = _backward(grad, q, k, v, y, rows, *options, dropout=dropout, seed=seed)
    return *gradients, of_bias if wanted[3] else None


def _flash_options(q, k, causal, scale):
    assert q.itemsize == 2 and q.shape[3] % 8 == 0
    return None, k.shape[2] - q.shape[2] if causal else None, scale


def _flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    y, rows = _forward(q, k, v, *_flash_options(q, k, causal, scale))
    return y, rows, None, None, q.shape[2], k.shape[2], None, None, None


def _flash_backward(grad, q, k, v, y, rows, *rest, scale=None):
    return _backward(grad, q, k, v, y, rows, *_flash_options(q, k, rest[5], scale))[:3]


def _cudnn_options(q, k, bias, causal, scale):
    assert q.itemsize == 2 and k.shape[2] > 1
    assert bias is None or (bias.ndim == 4 and bias.shape[3] == k.shape[2] and bias.stride(3) == 1)
    return bias, 0 if causal else None, scale


def _cudnn(q, k, v, bias, with_rows, dropout=0.0, causal=False, debug=False, *, scale=None):
    y, rows = _forward(q, k, v, *_cudnn_options(q, k, bias, causal, scale))
    rows = rows[..., None] if with_rows else None
    return y, rows, None, None, q.shape[2], k.shape[2], None, None, None


def _cudnn_backward(grad, q, k, v, y, rows, seed, offset, bias, *rest, scale=None):
    options = _cudnn_options(q, k, bias, rest[5], scale)
    return _backward(grad, q, k, v, y, rows.flatten(2), *options)[:3]


_MOCKS = {
    "efficient": (_efficient, _efficient_backward),
    "flash": (_flash, _flash_backward),
    "cudnn": (_cudnn, _cudnn_backward),
}
