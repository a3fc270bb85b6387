"""A layer of experts on global tensors, in a form that leaves the order of its rows open.

Each of T tokens has k *rows*, and each row has a key, which is its expert:

    order, inverse, bounds = Route(keys)          keys: [T, k]
    rows = Dispatch(x, order, bounds)             x: [T, ...] or [T, k, ...]; rows: [T * k, ...]
    rows = ExpertMatmul(rows, weights, order, bounds)
    y = Combine(rows, inverse, bounds)            y: [T, k, ...]

Between `Dispatch` and `Combine` come only ops that treat each row alone. So nothing can tell how
the rows are arranged, and each rank may sort its own and send them to the ranks of their experts.
`pytorch/fx/experts/` finds such layers, and `mesh/experts/` turns these ops into ordinary ones.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from distfuse.ir.dtypes import DType
from distfuse.ir.expr import Int, product
from distfuse.ir.op import Combiner, Evaluate, Factors, Op
from distfuse.ir.ops.library import Library
from distfuse.ir.ops.reduce import SUM
from distfuse.ir.placement import Mesh
from distfuse.ir.shapes import Dims, Shape
from distfuse.ir.tensor_type import TensorType

TOKEN, ROW, EXPERT, FEATURE = range(4)  # the factors. Further features count on from the last.
_ROUTE = ((ROW,), (None, None))  # the labels of an order and of the bounds


@dataclass(frozen=True)
class Routing:
    """What the ops of one layer share. The axes are the mesh's, and follow from the weights."""

    mesh: Mesh
    experts: int
    per_token: int
    expert_axes: Dims  # They shard the experts, outermost first, and so also the tokens.
    feature_axes: Dims  # They shard each expert's matrices, so their ranks need the same tokens.
    row_bytes: int  # of the widest rows that are dispatched or combined
    is_padded: bool = False  # whether buffers must suit any routing, so that the host never waits
    in_range: bool = False  # whether every key is known to be an expert's

    def __str__(self) -> str:
        names = " and ".join(self.mesh.names[axis] for axis in self.expert_axes)
        return f"{self.experts} experts" + f" over {names}" * bool(names)


@dataclass(frozen=True)
class RoutingOp(Op):
    """All but `Route` have two last operands: an order or its inverse, and the bounds."""

    routing: Routing

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        raise AssertionError("the partitioner replaces it")


@dataclass(frozen=True)
class Route(RoutingOp):
    """Sorts each rank's rows by key. A key beyond the experts is allowed, and is no expert's.

    The bounds have an entry for each rank of the mesh. It says where each expert's rows start, for
    each of the ranks that share the experts.
    """

    def factors(self, *shapes: Shape) -> Factors:
        return Factors(((TOKEN, None),), (_ROUTE[0], *_ROUTE))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        mesh, order = self.routing.mesh, TensorType(DType.i64, (product(operands[0].shape),))
        width = product(mesh.shape[a] for a in self.routing.expert_axes) * (
            self.routing.experts + 2
        )
        return order, order, TensorType(DType.i32, (len(mesh.ranks), width))


def _features(count: int) -> Dims:
    return tuple(range(FEATURE, FEATURE + count))


@dataclass(frozen=True)
class Dispatch(RoutingOp):
    """Gives each row its token's entry of [T, ...], or with `by_row` its own of [T, k, ...]."""

    by_row: bool

    def factors(self, *shapes: Shape) -> Factors:
        rest = _features(len(shapes[0]) - 1 - self.by_row)
        return Factors(((TOKEN, *[None] * self.by_row, *rest), *_ROUTE), ((ROW, *rest),))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        x, order, _ = operands
        return (TensorType(x.dtype, (*order.shape, *x.shape[1 + self.by_row :])),)


@dataclass(frozen=True)
class Combine(RoutingOp):
    """Brings the rows back to their tokens, as [T, k, ...]."""

    def factors(self, *shapes: Shape) -> Factors:
        rest = _features(len(shapes[0]) - 1)
        return Factors(((ROW, *rest), *_ROUTE), ((TOKEN, None, *rest),), scales=(1, 2))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (rows, *rest), k = operands[0].shape, self.routing.per_token
        return (TensorType(operands[0].dtype, (rows // k, k, *rest)),)

    def commutes_with(self, combiner: Combiner) -> bool:
        return combiner == SUM


@dataclass(frozen=True)
class ExpertEntries(RoutingOp):
    """Gives each row its expert's entry of [E, ...], such as a bias.

    The rows of no expert get the last one's.
    """

    def factors(self, *shapes: Shape) -> Factors:
        rest = _features(len(shapes[0]) - 1)
        return Factors(((EXPERT, *rest), *_ROUTE), ((ROW, *rest),))


@dataclass(frozen=True)
class ExpertSums(RoutingOp):
    """Adds up each expert's rows, to [E, ...]. It is the gradient of `ExpertEntries`."""

    def factors(self, *shapes: Shape) -> Factors:
        rest = _features(len(shapes[0]) - 1)
        return Factors(((ROW, *rest), *_ROUTE), ((EXPERT, *rest),), SUM)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(operands[0].dtype, (self.routing.experts, *operands[0].shape[1:])),)


@dataclass(frozen=True)
class TakeRows(RoutingOp):
    """Gives each row the entry of a table at its index. An expert is a rank's block of it."""

    def factors(self, *shapes: Shape) -> Factors:
        rest = _features(len(shapes[0]) - 1)
        return Factors(((EXPERT, *rest), (ROW,), *_ROUTE), ((ROW, *rest),))


@dataclass(frozen=True)
class AddRows(RoutingOp):
    """Adds each row at its index to a table of `length` zeros. It is the gradient of `TakeRows`."""

    length: Int

    def factors(self, *shapes: Shape) -> Factors:
        rest = _features(len(shapes[0]) - 1)
        return Factors(((ROW, *rest), (ROW,), *_ROUTE), ((EXPERT, *rest),), SUM)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(operands[0].dtype, (self.length, *operands[0].shape[1:])),)


@dataclass(frozen=True)
class ExpertMatmul(RoutingOp, Library):
    """Multiplies each row of [S, K] by its expert's matrix of [E, K, N].

    Given rows [S, M] and [S, N] instead, it adds up each expert's outer products, to [E, M, N].
    """

    def factors(self, *shapes: Shape) -> Factors:
        i, j = _features(2)
        if len(shapes[1]) == 3:
            return Factors(((ROW, i), (EXPERT, i, j), *_ROUTE), ((ROW, j),), SUM)
        return Factors(((ROW, i), (ROW, j), *_ROUTE), ((EXPERT, i, j),), SUM)

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (rows, width), right = operands[0].shape, operands[1].shape
        outer = (rows,) if len(right) == 3 else (self.routing.experts, width)
        return (TensorType(operands[0].dtype, (*outer, right[-1])),)

    def flops(self, *shapes: Shape) -> Int:
        return 2 * product(shapes[0]) * shapes[1][-1]
