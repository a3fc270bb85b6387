"""Estimates how far a fusion's outputs may be from a reference, and compares them with one.

A graph with constant sizes goes in, and a tolerance for each output comes out. `fd.validate`,
`fd.getValTolerances` and `fd.check` use it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from distfuse.ir.dtypes import Category, DType
from distfuse.ir.graph import Graph, Node, Value
from distfuse.ir.guards import current
from distfuse.ir.op import View
from distfuse.ir.ops.annotations import Annotation
from distfuse.ir.ops.indexing import Gather
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.pointwise import Cast, Copy
from distfuse.ir.ops.reduce import PROD, SUM
from distfuse.ir.ops.scan_sort import Cumulative
from distfuse.runtime.tensor.device_mesh import coordinates_in
from distfuse.runtime.tensor.distributed_tensor import DistributedTensor, is_dtensor

_ULPS = 128  # for a few dozen roundings, or for one of the fast transcendental functions
_MOVES = View | Copy | Gather | Annotation  # These round nothing.
_FLOAT8 = (DType.f8e4m3, DType.f8e5m2)


class _ErrorSources(NamedTuple):
    """The worst sources of rounding error on any path to a value."""

    rounding: float = 0.0  # the epsilon of the coarsest type that it was held in
    arithmetic: float = 0.0  # and of the coarsest that it was computed in
    terms: int = 1  # in the longest reduction
    early_rounding: float = 0.0  # like `rounding`, but without a cast that made the value


def tolerances(
    graph: Graph, references: Sequence[Any] = (), *, rounds_alike: bool = False
) -> list[tuple[float, float]]:
    """`(atol, rtol)` for each output, where the inputs' magnitudes are about 1.

    `references` tell how large the outputs' sums grow, and so how coarsely they are rounded.
    `rounds_alike` says that they were rounded just where the graph is. A last cast then allows
    small outputs only a small error.
    """
    sources_of: dict[Value, _ErrorSources] = dict.fromkeys(graph.inputs, _ErrorSources())
    for node in graph.nodes:
        own = _ErrorSources(_accumulation(node), terms=_terms(node))
        before = _worst(own, *(sources_of[x] for x in node.args))
        for value in node.results:
            early = before.rounding if isinstance(node.op, Cast) else None
            rounded = _rounded(before, value.dtype, early)
            sources_of[value] = before if isinstance(node.op, _MOVES) else rounded
    peaks = dict(enumerate(map(_peak, references)))
    allowed = []
    for k, value in enumerate(graph.outputs):
        own = sources_of[value]
        own = _rounded(own, value.dtype, own.early_rounding if rounds_alike else None)
        if _epsilon(value.dtype):
            # Below the smallest normal number, the steps of a type no longer shrink.
            peak = max(peaks.get(k, 1.0), torch.finfo(value.dtype.torch).tiny)
            allowed.append(_tolerance(own, peak))
        else:
            allowed.append((0.0, 0.0))
    return allowed


def assert_close(
    outputs: Sequence[Any], references: Sequence[Any], allowed: Sequence[tuple[float, float]]
) -> None:
    if len(outputs) != len(references):
        raise AssertionError(
            f"The fusion has {len(outputs)} outputs, but got {len(references)} references."
        )
    for k, (output, reference, (atol, rtol)) in enumerate(zip(outputs, references, allowed)):
        if isinstance(output, DistributedTensor) and coordinates_in(output.mesh) is None:
            continue  # This rank is not in the output's mesh.
        torch.testing.assert_close(
            _comparable(output),
            _comparable(reference),
            atol=atol,
            rtol=rtol,
            equal_nan=True,
            check_dtype=False,
            check_device=False,
            msg=f"Output {k} differs from its reference. {{}}".format,
        )


def _worst(*sources: _ErrorSources) -> _ErrorSources:
    return _ErrorSources(*map(max, zip(*sources)))


def _rounded(before: _ErrorSources, dtype: DType, early: float | None) -> _ErrorSources:
    rounding = max(before.rounding, _epsilon(dtype))
    arithmetic = max(before.arithmetic, _epsilon(dtype.arithmetic))
    return _ErrorSources(rounding, arithmetic, before.terms, rounding if early is None else early)


def _tolerance(sources: _ErrorSources, peak: float) -> tuple[float, float]:
    """A sum's errors grow like a random walk, and count in `atol` since its terms may cancel."""
    rounding, arithmetic = 2 * sources.rounding, _ULPS * sources.arithmetic
    of_sums = max(rounding * min(peak, sources.terms), 2 * sources.early_rounding)
    return of_sums + arithmetic * math.sqrt(sources.terms), rounding + arithmetic


def _peak(reference: Any) -> float:
    x = _comparable(reference).detach()
    if not x.numel() or not (x.is_floating_point() or x.is_complex()):
        return 1.0
    return float(x.abs().nan_to_num_(0, 0).max())


def _accumulation(node: Node) -> float:
    """Tensor cores keep only about 14 bits of a sum of float8 products."""
    is_float8 = isinstance(node.op, Library) and any(x.dtype in _FLOAT8 for x in node.args)
    return _epsilon(DType.f16) if is_float8 else 0.0


def _terms(node: Node) -> int:
    """How many terms a node reduces: the product of the factors that its results lack."""
    if isinstance(node.op, Cumulative) and node.op.combiner in (SUM, PROD):
        return max(current(node.args[0].shape[node.op.dim]), 1)
    rule = node.op.factors(*(arg.shape for arg in node.args))
    if rule.combiner is None or rule.indexed:
        return 1
    kept = {None, *(label for labels in rule.results for label in labels)}
    return max(
        math.prod(current(n) for n, label in zip(arg.shape, labels) if label not in kept)
        for arg, labels in zip(node.args, rule.operands)
    )


def _epsilon(dtype: DType) -> float:
    return torch.finfo(dtype.torch).eps if dtype.category >= Category.FLOAT else 0.0


def _comparable(x: Any) -> torch.Tensor:
    is_sharded = isinstance(x, DistributedTensor) or is_dtensor(x)
    tensor = x.full_tensor() if is_sharded else torch.as_tensor(x)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
