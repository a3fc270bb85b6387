"""Rewrites a graph of the whole batch, so that its microbatches give the same loss and gradients.

The loss of the whole batch is the mean of the microbatches' losses, weighted by their lengths, once
these changes are made:

- A reduction over the batch that needs no weights, such as the number of labels, is a *batch
  statistic*. It is computed once from the whole batch, and every microbatch reads it.
- Any other sum over the batch is scaled up to the length of the whole batch.
- Where the batch's length is used as a number, it stays that of the whole batch.

That holds if the loss is linear in those sums, and the examples meet nowhere else. batch_rules.py
checks this for each operator. If it does not hold, the result is an error that names the operator.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NoReturn

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.ir.errors import DefinitionError
from distfuse.pytorch.fx.fx_meta import graphs_in, hint
from distfuse.pytorch.fx.writes import tensors_among
from distfuse.pytorch.lower.graphs import origin_of
from distfuse.pytorch.parallel.pipeline.batch_rules import UNKNOWN, Kind, Mixed, Rows, Rules, Total
from distfuse.pytorch.parallel.pipeline.dataflow import Dataflow, memory_of
from distfuse.pytorch.parallel.pipeline.operators import Expansions, body_of
from distfuse.pytorch.parallel.pipeline.sizes import (
    BATCH,
    expression,
    is_mapped,
    size_of,
    sources,
    tensors_of,
    value_of,
)

_AS_NUMBER = Mixed("uses the batch's length in a way that microbatches cannot follow")


def rewrite(
    module: fx.GraphModule,
    weights: Collection[fx.Node],
    batched: Collection[fx.Node],
    names: dict[fx.Node, str],
) -> tuple[Dataflow, list[fx.Node]]:
    """Changes the graph in place. Returns its dataflow, and the nodes of the batch statistics."""
    lengths = {x: expression(value_of(x).shape[0]) for x in batched}
    if fixed := [x for x, n in lengths.items() if not isinstance(n, sympy.Symbol)]:
        _refuse(
            f"the model needs {names[fixed[0]]} to have a length of exactly {lengths[fixed[0]]}, "
            "but that is the batch's length. It may loop over the examples, or that argument may "
            "have another meaning"
        )
    inputs = [*map(value_of, placeholders := module.graph.find_nodes(op="placeholder"))]
    found = sources(placeholders).items()
    hints = {s: hint(inputs[k] if d is None else inputs[k].shape[d]) for s, (k, d) in found}
    rules, expansions = Rules(lengths.values(), hints), Expansions()
    for node in [*module.graph.nodes]:
        if node.target in (F.cross_entropy, F.nll_loss) and not is_mapped(node):
            _divide_by_count(node)
    for part in graphs_in(module):
        _keep_batch_axes(part, rules)
    flow = Dataflow(module, weights, expansions)
    walk = _Walk(rules, expansions)
    for x in flow.inputs:
        if flow.writers(x):
            writer = origin_of(flow.writers(x)[0])
            _refuse(f"{writer} writes to {names[x]}, which each microbatch would do again")
        if [rules.axes(y) for y in tensors_of(x)] not in ([], [[0] if x in batched else []]):
            _refuse(f"the shape of {names[x]} depends on the batch's length")
        walk.kinds[x] = Rows() if x in batched else None
    statistics, sums = [], []
    for node in flow.live:
        if not node.op.startswith("call"):
            continue
        kind, changed = walk.visit(module, node), flow.written[node]
        kinds = pytree.tree_leaves([kind, [walk.kinds[x] for x in changed]])
        is_reduced = any(x in (Total.SUM, Total.MEAN) or isinstance(x, Mixed) for x in kinds)
        is_fixed = isinstance(y := value_of(node), Tensor) and not rules.axes(y)
        is_free = node not in flow.placed and not flow.writers(node) and not is_mapped(node)
        if is_reduced and is_fixed and is_free:
            statistics.append(node)
            walk.kinds[node] = None
        elif isinstance(y, tuple | list) or not (y is not None or changed):
            continue  # A part that nothing reads may be of any kind, and so may what is asserted.
        elif mixed := [x for x in kinds if isinstance(x, Mixed)]:
            origin = origin_of(_maker_of(node))
            _refuse(f"{replace(origin, call='vmap') if is_mapped(node) else origin} {mixed[0].why}")
        elif kind is Total.SUM:
            sums.append(node)
            walk.kinds[node] = Total.MEAN
    (loss,) = module.graph.output_node().all_input_nodes
    if walk.kinds[loss] not in (Total.MEAN, None):
        _refuse("the loss is no sum or mean over the batch")
    whole = dict.fromkeys(rules.symbols, BATCH)
    for node in walk.reading_length:
        for x in filter(lambda x: rules.has_batch(size_of(x)), node.all_input_nodes):
            node.replace_input_with(x, _size_before(node, size_of(x).xreplace(whole)))
    for node in sums:
        ratio = [_size_before(node, n) for n in (BATCH, min(rules.symbols, key=str))]
        _follow(node, _scaled, ratio, value_of(node))
    return Dataflow(module, weights, expansions), statistics


def _refuse(problem: str) -> NoReturn:
    raise DefinitionError(
        f"Microbatches would change the result: {problem}. Give parallelize microbatches=1, and "
        "if the model allows, accumulate gradients over several calls."
    )


def _maker_of(node: fx.Node) -> fx.Node:
    """Looks past the choice of one of an operator's results."""
    while node.target is operator.getitem and isinstance(
        value_of(node.all_input_nodes[0]), tuple | list
    ):
        node = node.all_input_nodes[0]
    return node


class _Walk:
    """Gives each node its kind. A node that is a tuple has a list of them."""

    def __init__(self, rules: Rules, expansions: Expansions) -> None:
        self._rules, self._expansions = rules, expansions
        self.kinds: dict[fx.Node, Any] = {}
        self.reading_length: list[fx.Node] = []  # the nodes that take it as a number
        self._aliases: dict[Any, list[fx.Node]] = {}

    def visit(self, module: fx.GraphModule, node: fx.Node) -> Any:
        operands = node.all_input_nodes
        given = [self.kinds.get(x) for x in operands]
        kind: Any = None
        if body := body_of(module, node):
            self.kinds.update({x: self.kinds.get(y) for x, y in body.arguments.items()})
            count = len(self.reading_length)
            self._visit_all(body.module)
            kind = fx.map_arg(body.result, self.kinds.get)
            mixed = [_AS_NUMBER] * len(self.reading_length[count:])
            if node.target is _torch.autograd_function_apply:
                mixed += self._mixed_gradients(getattr(module, str(operands[1].target)), kind)
            if mixed:
                kind = pytree.tree_map(lambda x: mixed[0], kind)
        elif node.target is operator.getitem and isinstance(given[0], list | tuple):
            kind = given[0][node.args[1]]  # type: ignore[index]
        elif value_of(node) is not None or any(map(tensors_of, operands)):
            kind = self._of_operators(node, given)
        self.kinds[node] = kind
        self._aliases.setdefault(memory_of(node), []).append(node)
        return kind

    def _visit_all(self, module: fx.GraphModule) -> None:
        for node in module.graph.nodes:
            if node.op.startswith("call") and size_of(node) is None:
                self.visit(module, node)

    def _mixed_gradients(self, backward: fx.GraphModule, results: Any) -> list[Mixed]:
        """Checks the backward pass of an `autograd.Function`, which may do anything.

        The gradient of what is the same for any batch, as a weight is, is a sum over the batch.
        """
        inputs, kinds = backward.graph.find_nodes(op="placeholder"), pytree.tree_leaves(results)
        for x in inputs:
            self.kinds[x] = Rows(None, None) if any(map(self._rules.axes, tensors_of(x))) else None
        for x, kind in zip(inputs, kinds):  # The results' gradients come first.
            if kind is None and self.kinds[x] is None:
                self.kinds[x] = Total.SUM
        count = len(self.reading_length)
        self._visit_all(backward)
        # A loss's gradient is the same in each microbatch, and its operand's may follow from it.
        is_loss = any(isinstance(x, Total) for x in kinds)
        gradients = map(self.kinds.get, backward.graph.output_node().all_input_nodes)
        is_right = all(
            isinstance(x, Rows) or x is Total.SUM or (x is None and is_loss) for x in gradients
        )
        why = Mixed("has a backward pass that needs the whole batch's gradient at once")
        return [] if is_right and not self.reading_length[count:] else [why]

    def _of_operators(self, node: fx.Node, given: list[Any]) -> Any:
        rules = self._rules
        has_length = any(rules.has_batch(size_of(x)) for x in node.all_input_nodes)
        is_opaque = isinstance(node.target, _torch.HigherOrderOperator)
        expansion = None if is_opaque else self._expansions.of(node)
        if expansion is None or expansion.calls is None:
            unknown = UNKNOWN if has_length or any(pytree.tree_leaves(given)) else None
            return pytree.tree_map(lambda x: unknown, value_of(node))
        kinds: dict[int, Kind] = {}
        for x, kind in zip(expansion.operands, given):
            if kind:
                kinds.update(zip(map(id, pytree.tree_leaves(x)), pytree.tree_leaves(kind)))
        as_number = as_size = False
        for call in expansion.calls:
            results = rules.results(call, lambda x: kinds.get(id(x)))
            as_size |= bool(rules.size_arguments(call, as_numbers=False))
            if rules.size_arguments(call, as_numbers=True):
                as_number = True
                is_sum = kinds.get(id(call.arguments.get("self"))) is Total.SUM
                if not (has_length or (is_sum and results == [Total.MEAN])):
                    results = [_AS_NUMBER] * len(results)
            kinds.update(zip(map(id, tensors_among([call.result])), results))
            for x in call.written if results else ():
                for y in tensors_among(expansion.operands):
                    if y is not x and y.untyped_storage() is x.untyped_storage():
                        kinds[id(y)] = _after_write(kinds.get(id(y)), results[0])
        for k in expansion.written():
            x = node.all_input_nodes[k]
            kind = kinds.get(id(expansion.operands[k]))
            for alias in {x, *self._aliases.get(memory_of(x), ())}:
                if kind != given[k]:
                    is_same, own = value_of(alias) is value_of(x), self.kinds.get(alias)
                    self.kinds[alias] = kind if is_same else _after_write(own, kind)
        if as_number and has_length:
            self.reading_length.append(node)
            if as_size:
                return pytree.tree_map(lambda x: _AS_NUMBER, expansion.result)
        result = expansion.result
        result = [*result] if isinstance(result, tuple) else result
        return pytree.tree_map(lambda x: kinds.get(id(x)), result)


def _after_write(own: Kind, written: Kind) -> Kind:
    """Returns the kind of a tensor that shares memory with one that has been `written` to."""
    if not isinstance(written, Rows):
        return Mixed() if isinstance(own, Rows) and written else written or own
    plain = Rows(), Rows(None, None)
    return Rows() if own in plain and written in plain else Mixed()


def _keep_batch_axes(module: fx.GraphModule, rules: Rules) -> None:
    """Keeps `squeeze` from dropping the batch's axis in a microbatch of one example."""
    for node in (x for x in module.graph.nodes if x.target in ("squeeze", torch.squeeze)):
        x = node.all_input_nodes[0]
        if axes := rules.axes(value := value_of(x)):
            given: Any = node.kwargs.get("dim", node.args[1:] or [*range(value.ndim)])
            dims = [d for d in pytree.tree_leaves(given) if d % value.ndim not in axes]
            node.args, node.kwargs = (x, dims), {}
            module.recompile()


def _divide_by_count(node: fx.Node) -> None:
    """Writes out the mean of a loss that ignores or weights labels, which is a ratio of sums."""
    function: Any = node.target
    bound = inspect.signature(function).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given, loss = bound.arguments, value_of(node)
    labels = value_of(given["target"])
    is_mean = given["reduction"] == "mean" and given["size_average"] is given["reduce"] is None
    if not is_mean or labels.is_floating_point():
        return
    wide = torch.promote_types(loss.dtype, torch.float32)
    node.args, node.kwargs = (), given | {"reduction": "none"}
    with loss.fake_mode:
        node.meta["example_value"] = _like(loss, labels.shape, loss.dtype)
        total, count = _like(loss, (), wide), loss.new_empty((), dtype=wide)
    operands = given["target"], given["weight"], given["ignore_index"], wide
    with node.graph.inserting_before(node):
        divisor = node.graph.call_function(_count_labels, operands)
    divisor.meta = node.meta | {"example_value": count}
    _follow(_follow(node, _sum, [wide], total), _divided, [divisor, loss.dtype], loss)


def _like(x: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=x.device, requires_grad=x.requires_grad)


def _follow(node: fx.Node, function: Callable[..., Any], args: list[Any], value: Any) -> fx.Node:
    """Makes the node's readers read `function(node, *args)`."""
    with node.graph.inserting_after(node):
        made = node.graph.call_function(function, (node, *args))
    made.meta = node.meta | {"example_value": value}
    node.replace_all_uses_with(made, lambda user: user is not made)
    return made


def _size_before(node: fx.Node, size: Any) -> fx.Node:
    with node.graph.inserting_before(node):
        made = node.graph.call_function(int)  # program.py replaces it by its value
    made.meta["size"] = size
    return made


def _count_labels(labels: Tensor, weight: Any, ignored: int, dtype: torch.dtype) -> Tensor:
    counts = labels != ignored
    if weight is None:
        return counts.sum().to(dtype)
    return (F.embedding(labels * counts, weight[:, None])[..., 0] * counts).sum(dtype=dtype)


def _sum(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.sum(dtype=dtype)


def _divided(x: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    return (x / divisor).to(dtype)


def _scaled(x: Tensor, whole: int, part: int) -> Tensor:
    return x / part * whole
