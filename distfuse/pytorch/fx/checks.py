"""The checks that eager PyTorch's kernels make, and that tracing on fake tensors would skip.

A kernel refuses some types and numbers, such as a bound of 500 for int8. Rather than restate each
rule, tracing makes a dry run of the real kernel on a single element. Checks on the values in a
tensor become assertions in the graph. decompositions.py wraps its table with these checks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch import Tensor

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx.fx_meta import aten
from distfuse.pytorch.fx.sizes import SYMBOLIC

Decompositions: TypeAlias = Mapping[Any, Callable[..., Any]]

# These operators get a dry run. A call stays valid when every size becomes 1 and every element 0.
_DRY_RUN = """
    _log_softmax _prelu_kernel _softmax add addcdiv addcmul baddbmm binary_cross_entropy celu clamp
    clamp_max clamp_min constant_pad_nd dot elu embedding fill frac full full_like gather gelu
    hardsigmoid hardswish hardtanh huber_loss index_add index_fill index_select leaky_relu lerp
    log_sigmoid_forward masked_fill mish mse_loss mv new_full nll_loss2d_forward nll_loss_forward
    pow relu rsub scalar_tensor scatter silu smooth_l1_loss soft_margin_loss softplus sub threshold
"""
_ARITHMETIC = (aten.add, aten.sub, aten.rsub)  # whose second operand may be any number
_NARROW = (torch.int8, torch.uint8, torch.int16, torch.float16)  # a likely number overflows these
_IN_DECOMPOSITION = ContextVar("in_decomposition", default=False)


class RefusedByEagerError(RuntimeError):
    """Eager PyTorch raises an error for this call, whatever its tensors hold."""


def require(condition: Tensor, message: str) -> None:
    """Traces an assertion, which fails when the graph runs unless all elements are true."""
    # A backward pass only meets values that its forward pass has accepted.
    if _torch.current_autograd_node() is None:
        aten._assert_async.msg(condition.all(), message)


def with_argument_checks(table: Decompositions) -> Decompositions:
    """Returns the table with a dry run before each operator that needs one.

    If such an operator has no decomposition, it is checked and then traced as it is.
    """
    packets = [getattr(aten, name) for name in _DRY_RUN.split()]
    overloads = (getattr(packet, name) for packet in packets for name in packet.overloads())
    dry_run_ops = {op for op in overloads if not _torch.schema_of(op).is_mutable}
    return {op: _checked(op, table.get(op), op in dry_run_ops) for op in {*table, *dry_run_ops}}


def _checked(
    op: Any, decompose: Callable[..., Any] | None, has_dry_run: bool
) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        # Eager never makes the calls inside a decomposition.
        if has_dry_run and not _IN_DECOMPOSITION.get():
            _dry_run(op, args, kwargs)
        token = _IN_DECOMPOSITION.set(True)
        try:
            return decompose(*args, **kwargs) if decompose else NotImplemented
        finally:
            _IN_DECOMPOSITION.reset(token)

    return checked


def _dry_run(op: Any, args: Any, kwargs: Any) -> None:
    """Calls the real kernel on tensors of one element, and reports its error as eager's."""
    leaves = pytree.tree_leaves((args, kwargs))
    dtypes = [kwargs.get("dtype"), *(x.dtype for x in leaves if isinstance(x, Tensor))]
    is_narrow = any(x in _NARROW for x in dtypes)

    def miniature(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.zeros((1,) * x.ndim, dtype=x.dtype, device=x.device)
        if isinstance(x, list | tuple):
            return [1] * len(x)
        if isinstance(x, torch.SymInt) and is_narrow and op.overloadpacket not in _ARITHMETIC:
            return int(x)  # This leaves a guard, so that the next value is checked too.
        return x.node.pytype(1) if isinstance(x, SYMBOLIC) else x

    if any(isinstance(x, Tensor) and x.layout is not torch.strided for x in leaves):
        return
    with _torch.disable_current_modes(), _torch.no_python_dispatcher(), _torch.DisableAutocast():
        small = [*map(miniature, args)], pytree.tree_map(miniature, kwargs)
        try:
            op(*small[0], **small[1])
        except (RuntimeError, TypeError, ValueError) as error:
            raise RefusedByEagerError(f"{op.overloadpacket.__name__}: {error}") from error
