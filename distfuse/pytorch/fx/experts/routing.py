"""Finds the layers of experts in a joint graph, and lets each rank route its own tokens.

The law is about operators, and knows no model. Sort some rows by their keys, multiply each key's
group by its own matrix, do whatever else treats each row alone, and undo the sort. The result is
the same for any other order that groups the keys, and for any division of the rows among ranks.

So this pass follows everything that derives from a sort's permutation, through both passes. If
nothing can tell the order, it puts in the ops of ir/ops/experts.py, which leave the order open:

    x[order // k], x[order]                        Dispatch
    grouped_mm(rows, w, cumsum(histogram(keys)))   ExpertMatmul
    bias[sorted keys], and its gradient            ExpertEntries, ExpertSums
    rows[inverse of the order]                     Combine

Otherwise the graph stays as it is, and its sort gathers the tokens. permutations.py has already
turned the scatters along a permutation into these gathers.
"""

from __future__ import annotations

import functools
import heapq
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from distfuse.ir.ops.experts import (
    Combine,
    Dispatch,
    ExpertEntries,
    ExpertMatmul,
    ExpertSums,
    Route,
    Routing,
    RoutingOp,
)
from distfuse.ir.placement import Mesh, Sharding
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.experts.gathered_weights import as_grouped_matmuls
from distfuse.pytorch.fx.experts.grouped_matmul import GROUPED_MATMULS
from distfuse.pytorch.fx.experts.index_ranges import divisor_of
from distfuse.pytorch.fx.experts.keys import (
    clamped,
    ends_groups,
    is_choice,
    is_same_vector,
    sorts_keys,
    source_of,
)
from distfuse.pytorch.fx.experts.rows import FILLS, SLICES, axes_of, is_uniform, row_axis
from distfuse.pytorch.fx.fx_meta import argument, aten, example, hint, operator_of, same, viewed
from distfuse.pytorch.fx.nodes import erase_unused, recompute

_SPREADS = (aten.view, aten.unsqueeze, aten.expand)
_READS_SHAPE = {*FILLS, aten.sym_size, aten.sym_numel, aten._assert_tensor_metadata}


def routing_op(op: RoutingOp, *operands: Tensor) -> None:
    """The target of the nodes that this pass adds. lower/aten/marked.py lowers it to the `op`.

    Only PyTorch's partitioner calls it, to count its FLOPs, and ignores the result.
    """


def route_locally(graph: fx.Graph, shardings: Mapping[int, Sharding | None]) -> None:
    """`shardings` are those in which the graph uses its parameters, by position."""
    meshes = {x.mesh for x in shardings.values() if x and len(x.mesh.ranks) > 1}
    if len(meshes) != 1:
        return
    (mesh,), inputs = meshes, enumerate(graph.find_nodes(op="placeholder"))
    weights = {x: shardings.get(k) for k, x in inputs}
    as_grouped_matmuls(graph, lambda x: bool(_axes_of(mesh, 0, [_sharding_of(x, weights)])[0]))
    if not (sorts := [x for x in graph.nodes if operator_of(x) is aten.sort and sorts_keys(x)]):
        return
    erase_unused(graph)
    places = {x: k for k, x in enumerate(graph.nodes)}
    layers = [_Layer(sort, places) for sort in sorts if sort in places]
    for layer in [x for x in layers if x.is_independent_of_order()]:
        layer.rewrite(mesh, weights)
    erase_unused(graph)
    if any(graph.find_nodes(op="call_function", target=x) for x in GROUPED_MATMULS):
        obstacles = {str(x.obstacle.target) for x in layers if x.obstacle}
        warnings.warn(
            "distfuse gathers all ranks' tokens for a grouped matmul, since their sorted order may "
            f"matter to {', '.join(sorted(obstacles)) or 'its offsets'}. See docs/experts.md.",
            stacklevel=1,
        )


class _Layer:
    """What derives from one sort. Each node that needs a new op has one of the `_edits`."""

    def __init__(self, sort: fx.Node, places: Mapping[fx.Node, int]) -> None:
        self._sort, self._places = sort, places
        self.obstacle: fx.Node | None = None
        self._count = example(sort.all_input_nodes[0]).shape[0]
        self._rows: dict[fx.Node, int] = {}  # the tensors in sorted order, with that axis
        self._keys: dict[fx.Node, float] = {}  # those of them that are keys, cut off at a limit
        self._orders: dict[fx.Node, int] = {}  # the permutation, divided by a number
        self._inverses: set[fx.Node] = set()
        self._matrices: list[fx.Node] = []
        self._experts: set[int] = set()  # their number, according to each reader
        self._limits: list[float] = []  # of the keys that are indices
        self._divisors: set[int] = set()
        self._moved: list[Tensor] = []  # the rows that are dispatched or combined
        self._edits: dict[fx.Node, Callable[[fx.Node], fx.Node]] = {}

    def is_independent_of_order(self) -> bool:
        pending, seen = [(self._places[x], x) for x in self._sort.users], {*self._sort.users}
        heapq.heapify(pending)
        while pending:
            if not self._visit(node := heapq.heappop(pending)[1]):
                self.obstacle = node
                return False
            if node in self._rows or node in self._orders or node in self._inverses:
                for user in node.users.keys() - seen:
                    heapq.heappush(pending, (self._places[user], user))
                seen.update(node.users)
        if not self._matrices or len(self._experts) != 1 or len(self._divisors) > 1:
            return False
        is_whole = same(self._count % max(self._divisors, default=1), 0)
        return is_whole and all(limit >= max(self._experts) - 1 for limit in self._limits)

    def _visit(self, node: fx.Node) -> bool:
        """Notes what the node is, and returns whether it is blind to the order."""
        if node.op != "call_function":
            return False
        if operator_of(node) in _READS_SHAPE:
            return True
        x: Any = node.args[0]
        if x is self._sort:
            if node.args[1]:
                self._orders[node] = 1
            else:
                self._dispatches(node, self._sort.all_input_nodes[0], 1)
            return True
        if isinstance(x, fx.Node) and (x in self._orders or x in self._inverses):
            return self._visit_positions(node, x)
        if index := _row_index(node):
            return self._visit_gather(node, x, index)
        if any(y in self._orders or y in self._inverses for y in node.all_input_nodes):
            return False
        if node.target in GROUPED_MATMULS:
            return self._visit_matmul(node)
        if node.target is aten.index_put.default:
            return self._visit_scatter(node)
        if operator_of(node) is aten.sum and self._rows[x] == 0 and 0 in axes_of(node):
            self._moved.append(example(x))
            self._edits[node] = self._summed
            return True
        if (axis := row_axis(node, self._rows, self._count)) is None:
            return False
        self._rows[node] = axis
        if operator_of(node) in SLICES and argument(node, "dim") % example(node).ndim == 0:
            self._edits[node] = lambda node: _arguments(node)[
                operator_of(node) is aten.slice_scatter
            ]
        keys, limit = clamped(node)
        if keys in self._keys:
            self._keys[node] = min(limit, self._keys[keys])
        return True

    def _visit_positions(self, node: fx.Node, x: fx.Node) -> bool:
        is_spread = operator_of(node) in _SPREADS and row_axis(node, {x: 0}, self._count) == 0
        if is_same_vector(node) or is_spread:
            if x in self._inverses:
                self._inverses.add(node)
            else:
                self._orders[node] = self._orders[x]
        elif node.target is markers.INVERT_PERMUTATION and self._orders.get(x) == 1:
            self._inverses.add(node)
        elif x in self._orders and (divisor := divisor_of(node)):
            self._orders[node] = self._orders[x] * divisor
        return node in self._orders or node in self._inverses

    def _visit_gather(self, node: fx.Node, x: fx.Node, index: fx.Node) -> bool:
        if not all(isinstance(n, int) for n in example(node).shape[1:]):
            return False
        if index in self._inverses and self._rows.get(x) == 0:
            self._moved.append(example(x))
            self._edits[node] = lambda node: self._combined(node.all_input_nodes[0])
            return True
        if x in self._rows:
            return False
        if divisor := self._orders.get(index):
            self._dispatches(node, x, divisor)
            return same(example(x).shape[0] * divisor, self._count)
        self._rows[node] = 0
        self._edits[node] = lambda node: self._add(ExpertEntries, node, node.all_input_nodes[0])
        return self._indexes_experts(index, x)

    def _dispatches(self, node: fx.Node, x: fx.Node, divisor: int) -> None:
        self._rows[node] = 0
        self._divisors.update({divisor} - {1})
        self._moved.append(example(node))
        if (
            source_of(x) is source_of(self._sort.all_input_nodes[0])
            and example(x).ndim == divisor == 1
        ):
            self._keys[node] = math.inf

        def edit(node: fx.Node) -> fx.Node:
            reader = self._sort if node.target is operator.getitem else node
            op = functools.partial(Dispatch, by_row=divisor == 1)
            rows = self._add(op, node, reader.all_input_nodes[0])
            return recompute(rows) if self._is_local and divisor > 1 else rows

        self._edits[node] = edit

    def _indexes_experts(self, index: fx.Node, table: fx.Node) -> bool:
        self._experts.add(hint(example(table).shape[0]))
        self._limits.append(self._keys.get(index, -math.inf))
        return index in self._keys

    def _visit_scatter(self, node: fx.Node) -> bool:
        """Takes the gradient of an entry for each expert."""
        base, indices, values, *adds = _arguments(node)

        def edit(node: fx.Node) -> fx.Node:
            base, _, values, _ = _arguments(node)
            return self._call(aten.add.Tensor, node, base, self._add(ExpertSums, node, values))

        self._edits[node] = edit
        is_by_row = (
            self._rows.get(values) == 0 and example(values).shape[1:] == example(node).shape[1:]
        )
        is_plain = adds == [True] and len(indices) == 1 and base not in self._rows
        return is_by_row and is_plain and self._indexes_experts(indices[0], base)

    def _visit_matmul(self, node: fx.Node) -> bool:
        left, right, offsets, *options = [*node.args, *node.kwargs.values(), None]
        if not isinstance(offsets, fx.Node) or any(x is not None for x in options):
            return False
        if not ends_groups(offsets, self._sort.all_input_nodes[0]):
            return False
        self._experts.add(hint(example(offsets).shape[0]))
        self._edits[node] = self._matmul
        assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
        for matrices, rows, axis in (right, left, 0), (left, right, 1):
            if example(matrices).ndim == 3:
                self._matrices.append(matrices)
                self._rows[node] = axis
                return matrices not in self._rows and self._rows.get(rows) == axis
        pairs = (left, 1), (right, 0)
        return all(self._rows[x] == d if x in self._rows else is_uniform(x, d) for x, d in pairs)

    def rewrite(self, mesh: Mesh, weights: Mapping[fx.Node, Sharding | None]) -> None:
        (experts,), graph, keys = self._experts, self._sort.graph, self._sort.all_input_nodes[0]
        widths = (hint(x.numel()) // hint(self._count) * x.itemsize for x in self._moved)
        axes = _axes_of(mesh, experts, (_sharding_of(x, weights) for x in self._matrices))
        k = max(self._divisors, default=1)
        widest, in_range = max(widths, default=0), is_choice(keys, experts)
        self._routing = Routing(mesh, experts, k, *axes, widest, in_range=in_range)
        self._is_local = not any(axes)  # Gathering the rows again then sends nothing, and fuses.
        self._meta = self._sort.meta
        with graph.inserting_before(self._sort):
            senders = math.prod(mesh.shape[axis] for axis in self._routing.expert_axes)
            shapes = (self._count,), (self._count,), (len(mesh.ranks), senders * (experts + 2))
            types = zip(shapes, (torch.int64, torch.int64, torch.int32))
            values = [_empty(example(keys), *x) for x in types]
            route = self._call(routing_op, tuple(values), Route(self._routing), keys)
            parts = (self._call(operator.getitem, x, route, k) for k, x in enumerate(values))
            self._order, self._inverse, self._bounds = parts
        if self._meta.get("partitioner_tag") != "must_be_in_backward":
            for node in (route, *route.users):  # Sorting again might give saved rows another order.
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        for node, axis in self._rows.items():
            if axis or viewed(node):  # A saved tensor has its rows first, and no gaps.
                recompute(node)
        for node, edit in self._edits.items():
            self._meta = node.meta
            with graph.inserting_before(node):
                node.replace_all_uses_with(edit(node))

    def _matmul(self, node: fx.Node) -> fx.Node:
        left, right, *_ = _arguments(node)
        if example(right).ndim == 3:
            return self._add(ExpertMatmul, node, left, right)
        if example(left).ndim == 2:
            return self._add(ExpertMatmul, node, self._transposed(left), right)
        rows = _empty(example(node), example(node).shape[::-1])
        operands = map(self._transposed, (right, left))
        return self._transposed(self._add(ExpertMatmul, rows, *operands))

    def _summed(self, node: fx.Node) -> fx.Node:
        rows = self._combined(node.all_input_nodes[0])
        total = self._call(node.target, node, rows, *node.args[1:])
        total.kwargs = node.kwargs
        return total

    def _combined(self, rows: fx.Node) -> fx.Node:
        """Only [T, k, ...] can be sharded by uneven numbers of tokens, so that is what is saved."""
        x, k = example(rows), self._routing.per_token
        by_token = _empty(x, (self._count // k, k, *x.shape[1:]))
        operands = Combine(self._routing), rows, self._inverse, self._bounds
        combined = self._call(routing_op, by_token, *operands)
        combined = recompute(combined) if self._is_local else combined
        shape = [-1, *map(hint, x.shape[1:])]
        return recompute(self._call(aten.view.default, _empty(x, x.shape), combined, shape))

    def _transposed(self, x: fx.Node) -> fx.Node:
        value = example(x)
        with value.fake_mode:
            order = [*range(value.ndim - 2), value.ndim - 1, value.ndim - 2]
            return recompute(self._call(aten.permute.default, value.mT, x, order))

    def _add(self, op: Callable[[Routing], RoutingOp], like: Any, *operands: fx.Node) -> fx.Node:
        return self._call(routing_op, like, op(self._routing), *operands, self._order, self._bounds)

    def _call(self, target: Any, like: Any, *args: Any) -> fx.Node:
        """Adds a node whose result is `like` another's or a fake tensor."""
        node = self._sort.graph.call_function(target, args)
        node.meta = self._meta | {"val": example(like) if isinstance(like, fx.Node) else like}
        return node


def _arguments(node: fx.Node) -> Sequence[Any]:
    return node.args


def _empty(like: Any, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Any:
    with like.fake_mode:
        return like.new_empty(shape, dtype=dtype)


def _row_index(node: fx.Node) -> fx.Node | None:
    """The positions, if the node gathers whole rows, each by one of them."""
    args = _arguments(node)
    if node.target is aten.gather.default:
        table, index = example(args[0]), example(args[2])
        axes = range(1, index.ndim)
        is_whole = all(
            same(index.shape[d], table.shape[d]) and is_uniform(args[2], d) for d in axes
        )
        return args[2] if args[1] == 0 and is_whole else None
    if node.target is aten.index_select.default and args[1] == 0:
        index = args[2]
    else:
        index = args[1][0] if node.target is aten.index.Tensor and len(args[1]) == 1 else None
    return index if index and example(index).ndim == 1 else None


def _sharding_of(x: fx.Node, weights: Mapping[fx.Node, Sharding | None]) -> Sharding | None:
    """That of the parameter which the matrices come from. A wrong guess only costs time."""
    while x not in weights and x.all_input_nodes:
        x = x.all_input_nodes[0]
    return weights.get(x)


def _axes_of(
    mesh: Mesh, experts: int, shardings: Iterable[Sharding | None]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The mesh axes that shard the experts, and those that shard each one's matrices."""
    known = [x for x in shardings if x and x.ndim]
    by_expert = tuple(a for a in (known[0].axes_on(0) if known else ()) if mesh.shape[a] > 1)
    if experts % math.prod(mesh.shape[axis] for axis in by_expert):
        by_expert = by_expert[:1]  # Nested uneven shards are not those of one axis.
    others = {a for x in known for dim in range(1, x.ndim) for a in x.axes_on(dim)}
    return by_expert, tuple(sorted(others.difference(by_expert)))
