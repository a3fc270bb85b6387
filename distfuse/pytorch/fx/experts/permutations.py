"""Turns scatters along a permutation into gathers, which fuse and need no atomics.

The order that a sort gives is a permutation `p`, and so is its inverse `q`. The laws are:

    y[p] = v          is  y = v[q]
    y[p] += v         is  y += v[q]
    y[p // k] += v    is  y += v[q].view(-1, k).sum(1)
    y[p % n] += v     is  y += v[q].view(-1, n).sum(0)
    arange(n)[q], argsort(p)  are  q
    histc(x[p])       is  histc(x)

So the gradient of `x[p // k]`, which sends each token to its k experts, is a gather and a sum in a
fixed order. This runs on the joint graph, since the backward pass alone knows nothing about a saved
tensor.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.experts import index_ranges
from distfuse.pytorch.fx.experts.grouped_matmul import GROUPED_MATMULS, GROUPED_MM
from distfuse.pytorch.fx.fx_meta import (
    argument,
    aten,
    example,
    have_one_shape,
    operator_of,
    viewed,
    views_under,
)
from distfuse.pytorch.fx.nodes import NodeMaker, erase_unused, substitute

_ALIGNED_ROWS = 8  # The kernels of a grouped matmul need rows of whole 16-byte vectors.
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)


class _Write(NamedTuple):
    """Any of ATen's scatters that has a vector of indices, and moves whole slices along `dim`."""

    base: fx.Node
    dim: int
    at: fx.Node
    values: fx.Node
    adds: bool


def simplify(graph: fx.Graph) -> None:
    """Applies the laws, and then those of index_ranges.py."""
    sources = (aten.sort.default, aten.sort.stable, aten.topk.default)
    if any(graph.find_nodes(op="call_function", target=x) for x in sources):
        _Laws().apply(graph)
        index_ranges.simplify(graph)
        erase_unused(graph)


def sum_sorted_runs(graph: fx.Graph) -> None:
    """Turns `y[sorted keys] += v`, the gradient of a bias for each expert, into a grouped matmul.

    Equal keys are adjacent, so each sum is a product of ones with one group of rows. That takes the
    groups' offsets, so it is done where another grouped matmul has them.
    """
    make, ends = NodeMaker(), dict[tuple[fx.Node, int, torch.dtype], fx.Node]()
    for target in GROUPED_MATMULS:
        for matmul in graph.find_nodes(op="call_function", target=target):
            offsets = argument(matmul, "offsets" if target is GROUPED_MM else "offs")
            if counted := offsets and _counted_by(offsets):
                ends.setdefault((*counted, example(matmul).dtype), offsets)
    for node in graph.find_nodes(op="call_function", target=aten.index_put.default) if ends else ():
        write, y = _as_write(node), example(node)
        if not (
            write and write.adds and write.dim == 0 and y.ndim == 2 and _is_sorted(write.at, 0)
        ):
            continue
        if argument(sort := write.at.all_input_nodes[0], "descending"):
            continue
        keys = sort.all_input_nodes[0]
        offsets = ends.get((keys, y.shape[0], y.dtype)) if isinstance(y.shape[0], int) else None
        if offsets and offsets < node and index_ranges.is_in_range(node):
            shape = [_ALIGNED_ROWS, make.size(node, write.values, 0)]
            ones = make.call(node, aten.ones.default, shape, dtype=y.dtype, device=y.device)
            ones = make.call(node, aten.t.default, ones)  # The cut axis must be the slower one.
            ones = make.call(node, aten.clone.default, ones, memory_format=torch.contiguous_format)
            ones = make.call(node, aten.t.default, ones)
            copies = make.call(node, GROUPED_MM, ones, write.values, offsets)
            sums = make.call(node, aten.select.int, copies, 1, 0)
            substitute(node, make.call(node, aten.add.Tensor, write.base, sums))
            graph.erase_node(node)


def _counted_by(offsets: fx.Node) -> tuple[fx.Node, int] | None:
    """Returns the keys and the bins, if `offsets` are the running sums of their histogram."""
    if offsets.target is not aten.cumsum.default:
        return None
    if (counts := offsets.all_input_nodes[0]).target is not aten.histc.default:
        return None
    keys, bins, low, high = (argument(counts, x) for x in ("self", "bins", "min", "max"))
    if keys.target is aten._to_copy.default and example(keys).itemsize >= 4:
        keys = keys.all_input_nodes[0]
    return (keys, bins) if isinstance(bins, int) and (low, high) == (0, bins - 1) else None


class _Laws:
    def __init__(self) -> None:
        self._make = NodeMaker()
        self._inverses: dict[fx.Node, fx.Node] = {}

    def apply(self, graph: fx.Graph) -> None:
        # Checkpoints and saved tensors add aliases, which would hide a permutation.
        for node in graph.find_nodes(op="call_function", target=aten.alias.default):
            if example(node).dtype is torch.int64:
                node.replace_all_uses_with(node.all_input_nodes[0], lambda x: x.op != "output")
        returned = {views_under(x)[0] for x in graph.output_node().all_input_nodes}
        for node in [*graph.nodes]:
            new = None
            if node.target is aten.histc.default:
                node.update_arg(0, self._unsorted(node, node.all_input_nodes[0]))
            elif write := _as_write(node):
                new = self._as_gather(node, write)
            elif _is_sorted(node, 1) and not argument(
                sort := node.all_input_nodes[0], "descending"
            ):
                keys = sort.all_input_nodes[0]
                new = self._inverse(keys) if _is_permutation(keys) else None
            if new is None:
                continue
            if new not in self._inverses:
                substitute(node, new)
            elif node in returned:  # An output keeps its own memory.
                node.replace_all_uses_with(new, lambda x: x.op != "output" and not viewed(x))
                substitute(node, self._make.call(node, aten.clone.default, new))
            else:
                node.replace_all_uses_with(new)

    def _inverse(self, order: fx.Node) -> fx.Node:
        """Inverts right after the sort, so that one kernel can give both."""
        if order not in self._inverses:
            inverse = self._make.call(order, markers.INVERT_PERMUTATION, order, 0)
            order.append(inverse)
            self._inverses |= {order: inverse, inverse: order}
        return self._inverses[order]

    def _unsorted(self, like: fx.Node, x: fx.Node) -> fx.Node:
        if x.target is aten._to_copy.default:
            inner = self._unsorted(like, source := x.all_input_nodes[0])
            return x if inner is source else self._make.call(like, x.target, inner, **x.kwargs)
        return x.all_input_nodes[0].all_input_nodes[0] if _is_sorted(x, 0) else x

    def _as_gather(self, node: fx.Node, write: _Write) -> fx.Node | None:
        base, dim, index, values, adds = write
        call, extent, length = self._make.call, example(base).shape[dim], example(index).shape[0]
        order, split, summed = index, None, dim
        if adds and (k := index_ranges.divisor_of(index)):
            order, split, summed, extent = index.all_input_nodes[0], [-1, k], dim + 1, extent * k
        elif adds and (count := _repeats(index, extent, length)):
            order, split, extent = index.all_input_nodes[0], [count, -1], extent * count
        if not (_is_permutation(order) and statically_known_true(extent == length)):
            return None
        inverse = self._inverse(order)
        if not adds and _is_iota(values) and example(base).dtype is torch.int64:
            return inverse
        result = call(node, aten.index.Tensor, values, [*[None] * dim, inverse])
        if split:
            shape = [self._make.size(node, result, d) for d in range(example(result).ndim)]
            grouped = call(
                node, aten.view.default, result, [*shape[:dim], *split, *shape[dim + 1 :]]
            )
            total = call(node, aten.sum.dim_IntList, grouped, [summed])
            result = self._make.cast(node, total, example(base).dtype)
        if adds and operator_of(base) not in _ZEROS:
            return call(node, aten.add.Tensor, base, result)
        return result


def _is_sorted(node: fx.Node, result: int) -> bool:
    """Whether the node is a result of sorting a vector: 0 for the values, and 1 for their order."""
    if node.target is not operator.getitem or node.args[1] != result:
        return False
    return operator_of(node.all_input_nodes[0]) is aten.sort and example(node).ndim == 1


def _is_permutation(node: fx.Node) -> bool:
    return node.target is markers.INVERT_PERMUTATION or _is_sorted(node, 1)


def _is_iota(node: fx.Node) -> bool:
    is_range = node.target in (aten.arange.default, aten.arange.start)
    return is_range and node.args[:-1] in ((), (0,))


def _repeats(index: fx.Node, extent: Any, length: Any) -> int | None:
    """If `index` is `x % extent`, returns how many times `extent` goes into `length`."""
    modulus = index_ranges.modulus_of(index)
    if modulus is None or not statically_known_true(modulus == extent):
        return None
    count = length // extent
    count = count if isinstance(count, int) else count.node.maybe_as_int()
    return count or None


def _as_write(node: fx.Node) -> _Write | None:
    args: Any = node.args
    if node.target is aten.index_put.default:
        *before, index = args[1]
        if index is None or any(x is not None for x in before):
            return None
        write = _Write(args[0], len(before), index, args[2], argument(node, "accumulate"))
    elif node.target in (aten.index_copy.default, aten.scatter.src, aten.scatter_add.default):
        if not example(node).ndim:
            return None
        dim, index = args[1] % example(node).ndim, args[2]
        if node.target is not aten.index_copy.default:
            if not have_one_shape(example(index).shape, example(args[3]).shape):
                return None
            index = _vector_under(index, dim)
        write = _Write(args[0], dim, index, args[3], node.target is aten.scatter_add.default)
    else:
        return None
    base, index, values = map(example, (write.base, write.at, write.values))
    if index.ndim != 1 or values.dtype is not base.dtype or values.device != base.device:
        return None
    shape = (*base.shape[: write.dim], *index.shape, *base.shape[write.dim + 1 :])
    is_empty = statically_known_true(base.numel() == 0)
    return write if have_one_shape(values.shape, shape) and not is_empty else None


def _vector_under(index: fx.Node, dim: int) -> fx.Node:
    """Returns the vector that `index` repeats along every axis but `dim`, or else `index`."""
    owner, *views = views_under(index)
    repeats = (aten.unsqueeze, aten.expand, aten.view, aten.alias)
    vector, spread = example(owner), example(index)
    if any(operator_of(x) not in repeats for x in views) or vector.ndim != 1:
        return index
    pairs = enumerate(zip(spread.shape, spread.stride()))
    is_constant = all(statically_known_true((n - 1) * s == 0) for d, (n, s) in pairs if d != dim)
    along = (spread.shape[dim], spread.stride(dim)), (*vector.shape, *vector.stride())
    return owner if is_constant and have_one_shape(*along) else index
