"""Moves the gradients of a linear layer under a scalar loss into the forward pass.

A language model's logits are its largest tensor, and are saved for the backward pass, which makes
their gradient beside them. But a backward pass is linear in its tangents. So the forward pass can
compute the layer's gradients for a tangent of 1, while it has a chunk of the logits at hand
(planner/passes/chunk_rows.py), and the backward pass need only scale them:

    forward     z = h @ w.T;  loss = f(z);  dz = f'(z);  dh = dz @ w;  dw = dz.T @ h
    backward    tangent * dh,  tangent * dw

backend.py calls `add` on both halves of a partition. That gives them more saved values, of which
each variant of the passes uses some. autograd/deferred.py chooses among the variants.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from distfuse import _torch
from distfuse.ir.environment import mode_from
from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import InRowChunks
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import (
    MATMULS,
    aten,
    example,
    hint,
    is_pointwise,
    operator_of,
    outputs_of,
    same,
)
from distfuse.pytorch.fx.nodes import copy_into, duplicate, erase_unused
from distfuse.pytorch.fx.sizes import SYMBOLIC

# Smaller logits are not worth the launches. With fewer rows, the added passes over the weight and
# its gradient would cost more than the pass over the logits that is saved.
_MIN_BYTES = 1 << 30
_MIN_ROWS_PER_FEATURE = 4

# float16 is missing, since its gradients underflow without the loss scale that the tangent brings.
_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
_COPIES = {aten.view, aten._unsafe_view, aten.alias, aten.t, aten._to_copy, aten.clone}
_REDUCTIONS = {aten.sum, aten.mean, aten.amax, aten.amin}
_LINEAR = {*_COPIES, aten.expand, aten.squeeze, aten.unsqueeze, aten.neg, aten.sum, aten.mean}
_IN_CHUNKS = markers.AnnotationSpec(InRowChunks(), Origin("the logits"))

Shardings = Mapping[int, Sharding | None]  # by the positions of inputs


@dataclass(frozen=True)
class EarlyGradients:
    """What `add` has found. Nodes go by their names, since AOTAutograd may copy the graphs."""

    matmul: str
    visible: int  # how many of the forward pass's results reach the user
    result: int | None  # which of those is as large as the matmul's
    recipe: fx.Graph  # It computes that result,
    operands: Sequence[int]  # from the forward pass's outputs at these positions.
    factors: Sequence[int]  # Of those, the matmul's left and right operands.
    others: frozenset[str]  # the tangents that the early gradients take to be zero
    # By their positions among the saved tensors: the large ones, and those that `add` has added.
    large: Sequence[int]
    added: int  # They come first, and start with the `gradients`.
    gradients: int
    first_saved: int  # the position of the saved tensors among the backward pass's arguments
    # For nodes of the backward graph, the added nodes that can take their places.
    scaled: Mapping[str, str]
    recomputed: Mapping[str, str]

    def whole_forward(self, original: fx.Graph) -> fx.Graph:
        """Returns the forward graph as it was, with None for the added saved values."""
        return self._forward(original, range(self.added))

    def chunked_forward(self, original: fx.Graph) -> fx.Graph:
        """Returns a forward graph with None for the large saved values.

        In place of the large result, it gives an empty tensor of shape [0, *shape].
        """
        graph = self._forward(original, self.large)
        if self.result is not None:
            outputs = outputs_of(graph)
            with _torch.detect_fake_mode(like := example(outputs[self.result])):
                outputs[self.result] = _filled(graph, 0, like.new_empty((0, *like.shape)))
            graph.output_node().args = (tuple(outputs),)
            erase_unused(graph)
        markers.annotate_readers(_by_name(graph)[self.matmul], _IN_CHUNKS)
        return graph

    def _forward(self, original: fx.Graph, dropped: Iterable[int]) -> fx.Graph:
        graph = duplicate(original)
        outputs = outputs_of(graph)
        for k in dropped:
            outputs[self.visible + k] = None
        graph.output_node().args = (tuple(outputs),)
        erase_unused(graph)
        return graph

    def backward(
        self, original: fx.Graph, replaced: Mapping[str, str], dropped: Iterable[int]
    ) -> fx.Graph:
        """Returns a backward graph that does without the `dropped` saved values."""
        graph = duplicate(original)
        nodes, inputs = _by_name(graph), graph.find_nodes(op="placeholder")
        for old, new in replaced.items():
            nodes[old].replace_all_uses_with(nodes[new])
        erase_unused(graph)
        for k in dropped:
            graph.erase_node(inputs[self.first_saved + k])
        return graph


def add(
    forward: fx.Graph, backward: fx.Graph, visible: int, stored: Shardings, in_use: Shardings
) -> EarlyGradients | None:
    """Changes both graphs if some matmul suits, and otherwise returns None.

    On a mesh, the parameters have one sharding as they are `stored`, and one when `in_use`.
    """
    mode = mode_from("DISTFUSE_LOGITS", "chunked", "whole")
    if any(hasattr(x.meta.get("desc"), "attr") for x in forward.find_nodes(op="placeholder")):
        return None  # With tensor subclasses such as DTensor, no tangent is ever absent.
    matmuls = [x for x in forward.nodes if x.target in MATMULS and example(x).dtype in _DTYPES]
    for matmul in reversed(matmuls):
        is_wanted = mode == "chunked" or (mode == "auto" and _pays(matmul, stored, in_use))
        if is_wanted and (found := _Search(matmul, backward, visible)):
            return found.apply()
    return None


def _pays(matmul: fx.Node, stored: Shardings, in_use: Shardings) -> bool:
    """Judges by one rank's part, supposing that all mesh axes but the weight's shard the rows."""
    left, weight = matmul.args[-2:]
    assert isinstance(left, fx.Node) and isinstance(weight, fx.Node)
    (rows, features), result = map(hint, example(left).shape), example(matmul)
    words = hint(result.shape[1])
    if (size := max((len(x.mesh.ranks) for x in stored.values() if x), default=1)) > 1:
        while weight.all_input_nodes:
            weight = weight.all_input_nodes[0]
        inputs = enumerate(matmul.graph.find_nodes(op="placeholder"))
        k = next((k for k, x in inputs if x is weight), -1)
        # The all-reduce of a replicated weight's gradient would lose the matmul that hides it.
        if math.prod(_ranks_along(stored.get(k))) == 1:
            return False
        parts = _ranks_along(in_use[k])
        if any(n > 1 and hint(x) != words for n, x in zip(parts, example(weight).shape)):
            return False  # The logits would be partial sums.
        rows, words = rows * math.prod(parts) // size, -(-words // math.prod(parts))
    row_bytes = words * result.itemsize
    if row_bytes % 16:  # Padding the gradient's rows for cuBLAS would take one more pass.
        return False
    return rows * row_bytes > _MIN_BYTES and rows >= _MIN_ROWS_PER_FEATURE * features


def _ranks_along(sharding: Sharding | None) -> list[int]:
    """Returns into how many shards each axis of the tensor is cut."""
    if sharding is None:
        return []
    mesh = sharding.mesh
    return [math.prod(mesh.shape[a] for a in sharding.axes_on(d)) for d in range(sharding.ndim)]


class _Search:
    """It is true if the matmul's result and what is as large can be done without in both passes."""

    def __init__(self, matmul: fx.Node, backward: fx.Graph, visible: int) -> None:
        self._matmul, self._backward, self._visible = matmul, backward, visible
        self._large = _large_values(matmul)
        outputs = outputs_of(matmul.graph)
        self._results = [k for k, x in enumerate(outputs[:visible]) if x in self._large]
        self._shown = [outputs[k] for k in self._results]
        self._inputs = backward.find_nodes(op="placeholder")
        self._first = sum(isinstance(example(x), SYMBOLIC) for x in self._inputs)
        self._slots = [k for k, x in enumerate(outputs[visible:]) if x in self._large]
        self._saved = {self._inputs[self._first + k]: outputs[visible + k] for k in self._slots}
        self._suits = (
            bool(self._slots)
            and all(x.op == "output" or _is_by_rows(x) for x in _readers(self._large))
            and len(self._results) <= 1
            and all(example(x).is_contiguous() for x in self._shown)
            and self._find_gradients()
        )

    def __bool__(self) -> bool:
        return self._suits

    def _find_gradients(self) -> bool:
        readers = _readers(_large_values(*self._saved))
        if not all(x.target is aten.mm.default or _is_by_rows(x) for x in readers):
            return False
        self._moved = _upstream(self._backward, readers, lambda x: True)
        self._tangents = [x for x in self._inputs if x.name.startswith("tangents")]
        self._tangents = [x for x in self._tangents if x in self._moved]
        scalars = [x for x in self._tangents if example(x).ndim == 0]
        self._linear = _downstream(self._moved, self._tangents)
        calls = [x for x in self._moved if x.op != "placeholder"]
        if not scalars or any(x.op != "call_function" or x.is_impure() for x in calls):
            return False
        self._tangent, moved = scalars[0], {*self._moved}
        from_large = _downstream(self._moved, self._saved)
        self._ends = [x for x in calls if x in from_large and not moved.issuperset(x.users)]
        _, leaves = _recipe([*self._saved.values(), *self._shown], self._large)
        self._operands = [x for x in leaves if not isinstance(example(x), SYMBOLIC)]
        sizes = {x.name for x in leaves if x not in self._operands}
        return (
            all(_is_linear(x, self._linear) for x in calls if x in self._linear)
            and bool(self._ends)
            and self._linear.issuperset(self._ends)
            and sizes <= {x.name for x in self._inputs}
        )

    def apply(self) -> EarlyGradients:
        forward, backward, visible = self._matmul.graph, self._backward, self._visible
        known, outputs = _by_name(forward), outputs_of(forward)
        # Both graphs come from one, so what the backward pass saves or recomputes has its name.
        copies = {x: known[x.name] for x in self._moved if x.name in known}
        for x in self._tangents:
            copies[x] = _filled(forward, int(x is self._tangent), example(x))
        with forward.inserting_before(_end_of(forward)):
            _copy([x for x in self._moved if x not in copies], forward, copies)
        for x in self._tangents:
            if x is not self._tangent:
                _skip_additions_of(copies[x])
        added = [*map(copies.__getitem__, self._ends), *self._operands]
        forward.output_node().args = ((*outputs[:visible], *added, *outputs[visible:]),)

        with backward.inserting_before(self._inputs[self._first]):
            inputs = [backward.placeholder(f"early_{k}") for k in range(len(added))]
        for x, value in zip(inputs, added):
            x.meta["val"] = example(value)
        scaled = {}
        for end, unit in zip(self._ends, inputs):
            with backward.inserting_after(end):
                scaled[end] = backward.call_function(markers.SCALE, (unit, self._tangent))
            scaled[end].meta.update(end.meta)
        copies = {known[x.name]: x for x in self._inputs[: self._first]}
        copies.update(zip(self._operands, inputs[len(self._ends) :]))
        with backward.inserting_before(self._inputs[-1].next):
            _copy(_recipe(self._saved.values(), self._large)[0], backward, copies)

        places = {x: k for k, x in enumerate(outputs_of(forward)[visible:])}
        places.update((x, k) for k, x in enumerate(added))
        recipe, (nodes, leaves) = fx.Graph(), _recipe(self._shown, self._large)
        made = {x: recipe.placeholder(f"operand_{k}") for k, x in enumerate(leaves)}
        for leaf, x in made.items():
            x.meta["val"] = example(leaf)
        _copy(nodes, recipe, made)
        recipe.output(next((made[x] for x in self._shown), None))
        return EarlyGradients(
            self._matmul.name,
            visible,
            next(iter(self._results), None),
            recipe,
            [visible + places[x] for x in leaves],
            [leaves.index(x) for x in self._matmul.all_input_nodes[-2:] if x in leaves],
            frozenset(x.name for x in self._tangents if x is not self._tangent),
            [len(added) + k for k in self._slots],
            len(added),
            len(self._ends),
            self._first,
            {old.name: new.name for old, new in scaled.items()},
            {old.name: copies[value].name for old, value in self._saved.items()},
        )


def _large_values(*starts: fx.Node) -> set[fx.Node]:
    """Returns these nodes, and those that follow from them with as many elements."""
    size, found = math.prod(example(starts[0]).shape), {*starts}
    pending = [*starts]
    while pending:
        for user in pending.pop().users:
            x = example(user)
            is_new = user not in found and user.target not in MATMULS
            if is_new and isinstance(x, torch.Tensor) and same(math.prod(x.shape), size):
                found.add(user)
                pending.append(user)
    return found


def _readers(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Leaves out the nodes that ask only for a size."""
    return {x for node in nodes for x in node.users if not isinstance(example(x), SYMBOLIC)}


def _is_by_rows(node: fx.Node) -> bool:
    """Returns whether the planner can run this kind of operator on chunks of rows."""
    return is_pointwise(node) or operator_of(node) in {*_COPIES, *_REDUCTIONS, aten.gather}


def _is_linear(node: fx.Node, linear: Container[Any]) -> bool:
    """Returns whether scaling the `linear` operands scales the result.

    An `autograd.Function` may do anything to a gradient, such as clip it.
    """

    def scales(x: Any) -> bool:
        if isinstance(x, fx.Node) and x.target is aten.scalar_tensor.default:
            x = x.args[0]
        return x in linear if isinstance(x, fx.Node) else isinstance(x, int | float) and x == 0

    op, varies = operator_of(node), [isinstance(x, fx.Node) and x in linear for x in node.args]
    if getattr(example(node), "dtype", None) not in _DTYPES:
        return False
    if op in (aten.mul, aten.mm):
        return sum(varies) == 1
    if op is aten.div:
        return not varies[1] and not node.kwargs
    if op in (aten.add, aten.sub, aten.where):
        return all(map(scales, node.args[op is aten.where :][:2]))
    return op in _LINEAR


def _upstream(
    graph: fx.Graph, roots: Iterable[fx.Node], enters: Callable[[fx.Node], bool]
) -> list[fx.Node]:
    """Returns the roots and what they need, in order. It passes only the nodes it `enters`."""
    found = {*roots}
    for node in reversed(graph.nodes):
        if node in found and enters(node):
            found.update(node.all_input_nodes)
    return [x for x in graph.nodes if x in found]


def _downstream(nodes: Sequence[fx.Node], starts: Iterable[fx.Node]) -> set[fx.Node]:
    found = {*starts}
    for node in nodes:
        if not isinstance(example(node), SYMBOLIC) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _recipe(values: Iterable[fx.Node], large: set[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """Returns the nodes that compute these large values from small ones, and those."""

    def is_computed(x: fx.Node) -> bool:
        return x in large or (isinstance(example(x), SYMBOLIC) and x.op != "placeholder")

    nodes = _upstream(next(iter(large)).graph, values, is_computed)
    return [*filter(is_computed, nodes)], [x for x in nodes if not is_computed(x)]


def _copy(nodes: Iterable[fx.Node], graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    for node in nodes:
        copies[node] = copy_into(graph, node, copies)


def _filled(graph: fx.Graph, number: int, like: torch.Tensor) -> fx.Node:
    with graph.inserting_before(_end_of(graph)):
        node = graph.call_function(aten.full.default, ([], number))
    node.meta["val"] = like  # Lowering takes the shape from here.
    return node


def _skip_additions_of(zeros: fx.Node) -> None:
    """The IR would keep them for the sign of a zero, at the price of a rounding per element."""
    for node in [x for x in zeros.users if x.target is aten.add.Tensor and not x.kwargs]:
        for x in node.all_input_nodes:
            if x is not zeros and example(x).dtype is example(node).dtype:
                node.replace_all_uses_with(x)


def _end_of(graph: fx.Graph) -> fx.Node:
    """Returns the first of the writes to inputs with which a graph ends, or else its output."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return min(writes or [graph.output_node()])  # type: ignore[no-any-return]


def _by_name(graph: fx.Graph) -> dict[str, fx.Node]:
    return {x.name: x for x in graph.nodes}
