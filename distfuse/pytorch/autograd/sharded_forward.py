"""The forward pass of a `ShardedGraph`: launches its program, and wraps the sharded results.

Autograd saves only local tensors. Their shardings reach the backward pass in a `Pass`, which hangs
on AOTAutograd's node.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from distfuse import _torch
from distfuse.ir.calling_convention import Residual
from distfuse.ir.placement import Shard, Sharding
from distfuse.pytorch.autograd import versions
from distfuse.pytorch.autograd.accumulation import GradientSync
from distfuse.pytorch.autograd.deferred import Variants, memories
from distfuse.pytorch.autograd.versions import Versions
from distfuse.pytorch.fx.fx_meta import (
    example,
    order_of,
    outputs_of,
    tensors_of,
    views_under,
)
from distfuse.pytorch.lower import scalars
from distfuse.pytorch.lower.outputs import Epilogue
from distfuse.pytorch.lower.program import FxProgram
from distfuse.pytorch.stand_ins import eager
from distfuse.pytorch.stand_ins import tensor as stand_ins
from distfuse.pytorch.stand_ins.call import Log
from distfuse.pytorch.stand_ins.storage import Storage, is_cut
from distfuse.pytorch.stand_ins.tensor import StandIn
from distfuse.runtime.jit.weights import Weights
from distfuse.runtime.tensor.distributed_tensor import (
    DistributedTensor,
    local_of,
    with_local,
)


@dataclass(eq=False)
class Pass:
    """What one forward pass hands to its backward pass."""

    sync: GradientSync
    is_deferring: bool
    on_backward: Callable[[], None]
    log: Log
    values: list[Any]  # the forward program's arguments. They and its results are dropped after it
    weights: Weights | None
    watched: dict[int, tuple[Tensor, Any]]  # the user's other tensors, with their values
    shardings: dict[int, Sharding | None]  # of the inputs that are no weights
    owners: dict[int, Tensor] = field(default_factory=dict)  # the weights' parameters, by position
    results: list[Any] = field(default_factory=list)  # of the forward program
    wrappers: list[Any] = field(default_factory=list)  # of the saved tensors, without their data
    versions: Versions = field(default_factory=list)
    is_chunked: bool = False


class _Starting(threading.local):
    """Carries a launched `Pass` through AOTAutograd's runtime to the forward function."""

    record: Pass


STARTING = _Starting()


class Forward:
    """Launches the forward program, and is the function through which AOTAutograd takes over."""

    def __init__(
        self,
        module: fx.GraphModule,
        graph: fx.Graph,
        visible: int | None,
        interior: set[int],
        pending: Container[int],  # the saved values that may stay partial sums
        names: Sequence[str],
        cuda_graphs: bool,
    ) -> None:
        self._names = names
        outputs = outputs_of(graph)
        is_tensor = [isinstance(x, fx.Node) and bool(tensors_of(x)) for x in outputs]
        count = len(outputs) if visible is None else visible
        self._saved_at = [k for k in range(count, len(outputs)) if is_tensor[k]]
        shown = [x for k, x in enumerate(outputs[:count]) if is_tensor[k]]
        # A view that is alone in reaching its base is computed as it is, in a sharding of its own.
        owners = Counter(views_under(x)[0] for x in dict.fromkeys(shown))
        direct = {x for x in shown if owners[y := views_under(x)[0]] == 1 and y.op != "placeholder"}
        on_cpu = [x for x in scalars.on_cpu(graph) if x.op != "placeholder"]
        self._from_program = {k for k in self._saved_at if outputs[k] not in on_cpu}
        returned = [None if k in self._from_program else x for k, x in enumerate(outputs)]
        self._epilogue = epilogue = Epilogue(module, graph, returned, direct)
        self._orders = [order_of(example(x)) for x in epilogue.results]
        behind = {y for k in interior for y in views_under(outputs[k])}
        self.shown = len(self._orders)  # how many of the program's results reach the user
        self._interior = [x in behind for x in epilogue.results]

        positions = {x: k for k, x in enumerate(graph.find_nodes(op="placeholder"))}
        saved = {k: outputs[k] for k in self._saved_at if k in self._from_program}
        self._saved_inputs = {k: positions[x] for k, x in saved.items() if x in positions}
        computed = [x for x in saved.values() if x not in positions]
        residuals = dict.fromkeys({*computed} - {*epilogue.results}, Residual.SAVED)
        residuals.update((outputs[k], Residual.PENDING) for k in self._saved_at if k in pending)
        self._program = FxProgram(
            module,
            [*epilogue.results, *computed],
            residuals,
            graph=graph,
            in_traced_order=True,
            cuda_graphs=cuda_graphs,
        )
        self._has_backward, self.device = visible is not None, self._program.device

    def saved(self, record: Pass, outputs: Sequence[Any]) -> list[Any]:
        """Returns the outputs of a call, with the saved tensors wrapped again."""
        wrappers = dict(zip(self._saved_at, record.wrappers))
        return [with_local(wrappers[k], x) if k in wrappers else x for k, x in enumerate(outputs)]

    def launch(self, record: Pass) -> None:
        values = [*record.values] if self._has_backward else record.values
        with torch.no_grad(), _torch.DisableAutocast():
            record.results = self._program(values, record.weights)
        record.log.add("forward:", self._program)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        record, count = STARTING.record, len(self._orders)
        given, results, record.values, record.results = record.values, record.results, [], []
        made = [*map(self._wrapped, results[:count], self._orders, self._interior)]
        outputs = [*self._epilogue.finish([arguments[k] for k in self._epilogue.kept], made)]
        if self._has_backward:
            computed, inputs = iter(results[count:]), self._saved_inputs
            given = record.weights.wrapped(given) if record.weights else given
            for k in self._saved_at:
                if k in self._from_program:
                    outputs[k] = given[inputs[k]] if k in inputs else next(computed)
            saved = [outputs[k] for k in self._saved_at]
            for k, x in zip(self._saved_at, saved):
                outputs[k] = local_of(x)
            record.wrappers = [with_local(x, None) for x in saved]
            watched = record.watched | {k: (x, given[k]) for k, x in record.owners.items()}
            named = [(self._names[k], *pair) for k, pair in watched.items()]
            named += (("a result", x.detach(), x) for x in made if type(x) is Tensor)
            record.versions = versions.of_saved(named, saved)
        record.watched = {}
        return outputs

    def _wrapped(self, x: Any, order: Any, is_interior: bool) -> Any:
        made = eager.result(x, order)
        if is_interior and not isinstance(made, Storage):
            made = Storage(made, order)  # Only a stand-in can refuse to give its gradient.
        if isinstance(made, Storage):
            made.is_saved, made.is_interior = self._has_backward, is_interior
        return stand_ins.of(made)


class VariantForward:
    """A `Forward` for a graph with early gradients (deferred.py)."""

    def __init__(
        self, variants: Variants, module: fx.GraphModule, build: Callable[..., Forward]
    ) -> None:
        self._variants, early = variants, variants.early
        gradients = range(early.visible, early.visible + early.gradients)
        self._chunked = build(early.chunked_forward(module.graph), gradients)
        self._whole = functools.cache(lambda: build(early.whole_forward(module.graph)))
        self._on_wholes = fx.GraphModule(module, early.recipe).forward
        self.device = self._chunked.device
        results = early.recipe.output_node().all_input_nodes
        self._on_shards = FxProgram(module, results, {}, graph=early.recipe)

    def launch(self, record: Pass) -> None:
        record.is_chunked = self._variants.begin()
        (self._chunked if record.is_chunked else self._whole()).launch(record)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        record, variants, early = STARTING.record, self._variants, self._variants.early
        if not record.is_chunked:
            return variants.completed(self._whole()(arguments), is_chunked=False)
        held = memories([*record.values, *record.results[: self._chunked.shown]])
        outputs = self._chunked(arguments)
        if early.result is not None:
            saved = self._chunked.saved(record, outputs)
            operands = [saved[k] for k in early.operands]
            outputs[early.result] = self._lazy(operands, held, outputs[early.result])
        return variants.completed(outputs, is_chunked=True)

    def _lazy(self, operands: list[Any], held: set[Any], empty: Tensor) -> Tensor:
        """Returns the large result. Only if it is sharded do all ranks have to read it, or none."""
        variants, sharded = self._variants, [x for x in operands if type(x) is DistributedTensor]
        shape, like = empty.shape[1:], torch.empty((), dtype=empty.dtype, device=self.device)
        is_interior = isinstance(empty, StandIn) and empty.alias.storage.is_interior
        if any(map(is_cut, sharded)):
            computed = variants.deferred(self._from_shards, operands, held, adapts=True)
        else:
            is_alone = all(x.mesh.size == 1 for x in sharded)
            operands = [*map(local_of, operands)]
            computed = variants.deferred(self._on_wholes, operands, held, adapts=is_alone)
        storage = Storage(like.expand(shape), tuple(range(len(shape))), compute=computed)
        storage.is_interior = is_interior
        if any(map(is_cut, sharded)) and not self._stays_cut(operands):
            variants.is_chunked = False
            storage.held = storage.value  # One rank may read it alone, so all compute it now.
        return stand_ins.of(storage)  # type: ignore[no-any-return]

    def _from_shards(self, *operands: Any) -> Any:
        return self._on_shards([*operands])[0]

    def _stays_cut(self, operands: Sequence[Any]) -> bool:
        """Whether the matmul's rows or columns are sharded, and not only the axis that it sums."""
        left, right = (operands[k] for k in self._variants.early.factors)
        return any(
            isinstance(p, Shard) and p.dim == dim and ranks > 1
            for dim, x in enumerate((left, right))
            for p, ranks in zip(x.sharding.placements, x.mesh.shape)
        )
