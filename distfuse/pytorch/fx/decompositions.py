"""The table of operators that are traced as simpler ones, so that lower/ needs fewer rules.

backend.py hands `DECOMPOSITIONS` to the tracer. Most entries are PyTorch's. Ours
replace those that differ from eager, or that would compile to slower code. Attention and
convolution keep their kernels, since they have rules or run as fallback ops.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distfuse import _torch
from distfuse.pytorch.fx.checks import RefusedByEagerError, require, with_argument_checks
from distfuse.pytorch.fx.experts import grouped_matmul
from distfuse.pytorch.fx.fx_meta import aten

_DECOMPOSED_BY_TORCH = """
    _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm
    _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _prelu_kernel
    _prelu_kernel_backward _safe_softmax _softmax _softmax_backward_data addcdiv addcmul aminmax
    baddbmm batch_norm_backward binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu clamp clamp_max clamp_min count_nonzero cudnn_batch_norm
    cudnn_batch_norm_backward dot elu elu_backward fill frac gelu gelu_backward glu glu_backward
    hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    huber_loss huber_loss_backward index_add isneginf isposinf leaky_relu leaky_relu_backward lerp
    linalg_vector_norm log_sigmoid_backward log_sigmoid_forward logaddexp logit logsumexp
    masked_fill mish mish_backward mse_loss mse_loss_backward mv nan_to_num nansum native_batch_norm
    native_batch_norm_backward native_dropout_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward nll_loss2d_forward nll_loss_forward pixel_shuffle
    pixel_unshuffle relu roll rsub sgn sigmoid_backward silu smooth_l1_loss smooth_l1_loss_backward
    soft_margin_loss soft_margin_loss_backward softplus softplus_backward stack std std_mean
    tanh_backward tril triu unbind xlogy
"""
_TORCH_DECOMPOSITIONS = _torch.get_decompositions(
    [getattr(aten, name) for name in _DECOMPOSED_BY_TORCH.split()]
)
_MEAN = 1  # ATen's code for reduction="mean"


class BeforeDispatch(TorchFunctionMode):
    """Corrects the calls that PyTorch decomposes before it consults any table of decompositions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.softshrink and args and args[0].dtype.itemsize == 2:
            bound = args[1] if args[1:] else kwargs.get("lambd", 0.5)
            return _Softshrink.apply(args[0], bound)  # type: ignore[no-untyped-call]
        # oneDNN's kernel returns its workspace only in grad mode, which is off in a forward pass.
        if func is torch.lstm and torch.is_grad_enabled():
            with _torch.without_mkldnn():
                return func(*args, **kwargs)
        # PyTorch 2.11 has no decomposition in Python, and checks nothing while it traces.
        if func is F.one_hot and args and not aten.one_hot.default.py_kernels:
            count = args[1] if args[1:] else kwargs.get("num_classes", -1)
            if count > 0:
                require((args[0] >= 0) & (args[0] < count), "one_hot: a class is out of range")
        if func is torch.einsum and (product := _as_batched_matmul(*args)) is not None:
            return product
        if grouped_matmul.replaces(func):
            return grouped_matmul.call(*args, **kwargs)
        return func(*args, **kwargs)


def _as_batched_matmul(equation: Any, *operands: Any) -> Tensor | None:
    """Writes an einsum such as "bhid,bhjd->bhij" as `@`, in which attention/ can recognise it."""
    text = equation.replace(" ", "") if isinstance(equation, str) else ""
    labels = re.fullmatch(r"([a-zA-Z]{4}),([a-zA-Z]{4})->([a-zA-Z]{4})", text)
    if not labels or len(operands) != 2 or any(len({*x}) < 4 for x in labels.groups()):
        return None
    (left, right, result), (a, b) = labels.groups(), operands
    batch = [x for x in result if x in left and x in right]
    rows, columns, inner = {*left} - {*right}, {*right} - {*left}, {*left} - {*result}
    if len(batch) != 2 or len(inner) != 1 or {*result} != {*batch, *rows, *columns}:
        return None
    a = a.permute([*map(left.index, [*batch, *rows, *inner])])
    b = b.permute([*map(right.index, [*batch, *inner, *columns])])
    if a.shape[3] != b.shape[2]:  # An einsum broadcasts even this axis.
        return None
    return (a @ b).permute([*map([*batch, *rows, *columns].index, result)])  # type: ignore[no-any-return]


class _Softshrink(torch.autograd.Function):
    """Traces eager's kernel, since PyTorch's decomposition rounds the bound to 16 bits.

    The gradient is written out, because its kernel does not trace with symbolic sizes. That kernel
    does round the bound.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, bound: float) -> Any:
        ctx.save_for_backward(x)
        ctx.bound = bound
        with _torch.no_python_dispatcher():
            return aten.softshrink.default(x, bound)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0].abs() <= ctx.bound, 0, grad), None


def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return x.permute(dims)


def _conjugate(x: Tensor | complex) -> Any:
    """Conjugates the data, since generated kernels know nothing of PyTorch's lazy conjugate bit.

    `x` is a Python number in the gradient of an expression such as `x * 2j`.
    """
    if isinstance(x, Tensor):
        return x.conj_physical()
    return torch.scalar_tensor(x.conjugate(), dtype=torch.complex128, device="cpu")


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    """Stays whole where a minimum and a maximum do, which they may not for the sign of a zero."""
    bounds = [bound for bound in (min, max) if bound is not None]
    are_plain = all(isinstance(bound, int | float) and bound != 0 for bound in bounds)
    if bounds and are_plain and x.dtype in (torch.float32, torch.float64):
        return NotImplemented
    return _TORCH_DECOMPOSITIONS[aten.clamp.default](x, min, max)


def _is_at_most(x: Tensor, bound: float) -> Tensor:
    """Compares as `threshold` does: on a GPU in the type of `x`, on a CPU in float32 or wider."""
    if not x.is_floating_point():
        return x <= (int(bound) if isinstance(bound, float) else bound)
    is_zero = isinstance(bound, int | float) and bound == 0  # as for relu; all types hold it
    dtype = x.dtype if x.is_cuda or is_zero else torch.promote_types(x.dtype, torch.float32)
    return x.to(dtype) <= bound


def _threshold(x: Tensor, bound: Any, value: Any) -> Tensor:
    return torch.where(_is_at_most(x, bound), x.new_full((), value), x)


def _threshold_backward(grad: Tensor, x: Tensor, bound: Any) -> Tensor:
    return torch.where(_is_at_most(x, bound), 0, grad)


def _hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """Eager compares in float32 or wider, which the decomposition in PyTorch 2.11 does not."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.where((wide <= low) | (wide >= high), 0, grad)


def _check_probability(p: float, call: str) -> None:
    if not 0 <= p <= 1:
        raise RefusedByEagerError(f"{call} expects p to be in [0, 1], but got p={p}")


def _require_probabilities(x: Tensor, what: str) -> None:
    require((x >= 0) & (x <= 1), f"all elements of {what} should be between 0 and 1")


def _binary_cross_entropy(x: Tensor, target: Tensor, *args: Any, **options: Any) -> Any:
    _require_probabilities(x, "input")
    _require_probabilities(target, "target")
    return _TORCH_DECOMPOSITIONS[aten.binary_cross_entropy.default](x, target, *args, **options)


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, **options: Any) -> Any:
    """Adds the checks that PyTorch's decomposition loses.

    It goes through `index_put`, which would broadcast the source and wrap a negative index.
    """
    if x.ndim and any(
        m != n for d, (m, n) in enumerate(zip(x.shape, source.shape)) if d != dim % x.ndim
    ):
        raise RefusedByEagerError(f"index_add: a source {source.shape} does not fit {x.shape}")
    require(index >= 0, "an index is out of range")
    return _TORCH_DECOMPOSITIONS[aten.index_add.default](x, dim, index, source, **options)


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    """Uses `sigmoid` itself. PyTorch's decomposition spells it out, which is slower."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    gate = wide.sigmoid()
    return (grad * gate * (1 + wide * (1 - gate))).to(x.dtype)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    _check_probability(p, "dropout")
    kept = torch.rand(x.shape, dtype=torch.float32, device=x.device) >= p
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept


def _bernoulli(x: Tensor, p: Any = None, *, generator: Any = None) -> Any:
    """Without `p`, `x` holds the probabilities."""
    if generator is not None:
        return NotImplemented
    p = x if p is None else p
    if isinstance(p, Tensor):
        _require_probabilities(p, "p")
    else:
        _check_probability(p, "bernoulli")
    wide = torch.promote_types(x.dtype, torch.float32)
    return (torch.rand(x.shape, dtype=wide, device=x.device) < p).to(x.dtype)


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """Compares each class with the target, which fuses with the gradient's consumers.

    PyTorch's decomposition scatters, which would write a tensor the size of `x` to memory.
    """
    axis, counts = min(x.ndim - 1, 1), target != ignore_index
    grad = grad / total_weight if reduction == _MEAN else grad
    if weight is not None:
        # Brackets would read the value of a target that has no axes.
        grad = grad * aten.index(weight, [torch.where(counts, target, 0)])
    classes = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.ndim - axis - 1))
    shares = torch.where(counts, -grad, 0.0).unsqueeze(axis)
    return torch.where(classes == target.unsqueeze(axis), shares, 0.0)


def _has_separate_bias(x: Tensor, weight: Tensor, stride: Sequence[int]) -> bool:
    """Whether to add and sum a convolution's bias in our kernels, where eager launches its own.

    Windows that do not overlap become a matmul, which takes the bias itself.
    """
    return x.dtype.itemsize == 2 and any(n > max(stride) for n in weight.shape[2:])


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, *rest: Any) -> Any:
    if bias is None or bias.dtype is not x.dtype or not _has_separate_bias(x, weight, stride):
        return NotImplemented
    y = aten.convolution(x, weight, None, stride, *rest)
    if bias.shape != y.shape[1:2]:
        raise RefusedByEagerError(f"convolution: a bias {bias.shape} does not fit {y.shape}")
    return y + bias.view(-1, *[1] * (y.ndim - 2))


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    *rest, (of_x, of_weight, of_bias) = options
    if not of_bias or not _has_separate_bias(x, weight, stride=rest[1]):
        return NotImplemented
    gradients = aten.convolution_backward(grad, x, weight, *rest, [of_x, of_weight, False])
    return *gradients[:2], grad.sum([0, *range(2, grad.ndim)])


_OWN_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    # The partitioner would not recompute anything that passes through these.
    aten.detach.default: aten.alias.default,
    aten.transpose.int: _transpose,
    aten.silu_backward.default: _silu_backward,
    aten.native_dropout.default: _dropout,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.Tensor: _bernoulli,
    aten.bernoulli.p: _bernoulli,
    aten._conj.default: _conjugate,
    aten._neg_view.default: aten.neg.default,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten.clamp.default: _clamp,
    aten.threshold.default: _threshold,
    aten.threshold_backward.default: _threshold_backward,
    aten.hardtanh_backward.default: _hardtanh_backward,
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.index_add.default: _index_add,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
DECOMPOSITIONS = with_argument_checks({**_TORCH_DECOMPOSITIONS, **_OWN_DECOMPOSITIONS})
