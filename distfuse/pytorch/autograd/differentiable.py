"""A traced function as one node of autograd's graph, on this rank's shards."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distfuse.ir.calling_convention import Residual
from distfuse.ir.dtypes import category_of, widest
from distfuse.ir.errors import DistfuseError
from distfuse.pytorch.autograd import optimizers
from distfuse.pytorch.autograd.accumulation import GradientSums
from distfuse.pytorch.autograd.gradients import Gradients
from distfuse.pytorch.autograd.lazy_gather import as_tensor, ordinary
from distfuse.pytorch.fx.joint import StandIn, Traceable, trace
from distfuse.pytorch.lower.program import FxProgram
from distfuse.runtime.tensor.distributed_tensor import (
    DistributedTensor,
    distribute,
    from_dtensor,
    local_of,
    with_local,
)

T = TypeVar("T")
_Versions = list[tuple[int, Tensor, int]]  # of arguments, with their positions

_MAX_TRACES = 64


class Recent(Generic[T]):
    """Keeps the most recently used traces."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T], is_valid: Callable[[T], bool] = bool) -> T:
        old = self._entries.pop(key, None)
        found = self._entries[key] = old if old and is_valid(old) else make()
        if len(self._entries) > _MAX_TRACES:
            del self._entries[next(iter(self._entries))]
        return found


class Arguments:
    """Numbers, tensors, DTensors and DistributedTensors. `form` is all that a trace depends on."""

    def __init__(self, given: Sequence[Any], device: torch.device) -> None:
        self.given, records = given, torch.is_grad_enabled()
        self.values = [from_dtensor(x) if isinstance(x, DTensor) else x for x in given]
        self.leaves = [*map(local_of, given)]  # what autograd sees

        def stand_in(x: Any, leaf: Any) -> StandIn:
            if not isinstance(leaf, Tensor):
                return StandIn((), widest(category_of(x)).torch, device, False)
            local, sharding = local_of(x), getattr(x, "sharding", None)
            wanted = records and leaf.requires_grad
            return StandIn(tuple(x.shape), local.dtype, local.device, wanted, sharding)

        self.form = tuple(map(stand_in, self.values, self.leaves))


class Differentiable:
    """For arguments of one form. `names` and `sums` concern the first ones."""

    def __init__(
        self,
        function: Traceable,
        form: Sequence[StandIn],
        names: Sequence[str] = (),
        sums: GradientSums | None = None,
    ) -> None:
        self.passes = passes = trace(function, form)
        self.gradients = Gradients(passes, form, names, sums or GradientSums())
        graph, self.visible = passes.forward.graph, passes.outputs + len(passes.updated)
        positions = {node: k for k, node in enumerate(graph.find_nodes(op="placeholder"))}
        results: Any = graph.output_node().args[0]
        self.saved_names = [node.name for node in results[self.visible :]]
        self.passed_on = {k: positions[x] for k, x in enumerate(results) if x in positions}
        saved = dict.fromkeys(
            {*results[self.visible :]} - {*results[: self.visible]}, Residual.SAVED
        )
        self._forward = FxProgram(passes.forward, [x for x in results if x not in positions], saved)
        self.device = self._forward.device

    def __call__(self, arguments: Arguments) -> list[Any]:
        """Outputs are DistributedTensors if anything is sharded, or else the arguments they are."""
        values, count = [*arguments.values], self.passes.outputs
        for k, from_start in self.passes.addressed.items():
            _check_storage(values[k], from_start, self.gradients.names[k])
        for k in self.passes.updated:  # the backward pass may need the old values
            values[k] = with_local(values[k], local_of(values[k]).detach().clone())
        if self.passes.backward:
            forms: list[Any] = []
            tensors = _Node.apply(self, values, forms, *arguments.leaves)  # type: ignore[no-untyped-call]
            results = [*map(with_local, forms, tensors)]
        else:
            results = self.run(values)
        for position, k in enumerate(self.passes.updated, count):
            new, held = results[position], arguments.values[k]
            if position in self.passes.tangents.values():
                _write_with_gradient(new, arguments.given[k], self.gradients.names[k])
            else:
                with torch.no_grad():
                    local_of(held).copy_(_as_held(new, held))
        return [
            arguments.given[self.passed_on[k]] if k in self.passed_on else x
            for k, x in enumerate(results[:count])
        ]

    def explain(self) -> str:
        passes = {"forward": self._forward, "backward": self.gradients.latest}
        return "\n\n".join(f"{name}:\n{x.explain()}" for name, x in passes.items() if x)

    def run(self, values: list[Any]) -> list[Any]:
        results = self._forward([*values])
        for k, position in self.passed_on.items():
            results.insert(k, values[position])
        return results


def _check_storage(x: Any, from_start: bool, name: str) -> None:
    """The trace saw a contiguous stand-in at the start of its storage."""
    if isinstance(x, Tensor) and (not x.is_contiguous() or (from_start and x.storage_offset())):
        raise DistfuseError(
            f"as_strided addresses the storage of {name}, which has the strides {x.stride()} and "
            f"the offset {x.storage_offset()}. A plan does not keep those: pass a contiguous copy."
        )


def _write_with_gradient(new: Any, argument: Any, name: str) -> None:
    """As in eager, the gradients of the argument's later uses flow through the write."""
    sharding = getattr(new, "sharding", None)
    if isinstance(argument, DistributedTensor) and argument.sharding == sharding:
        argument.local.copy_(new.local)
    elif isinstance(argument, DistributedTensor | DTensor):
        raise DistfuseError(
            f"The model writes to {name}, which is sharded and requires a gradient. Write to a "
            "clone of it, or under torch.no_grad()."
        )
    else:
        argument.copy_(ordinary(as_tensor(new)) if sharding else new)


def _as_held(value: Any, like: Any) -> Any:
    """This rank's part of a result that is to replace an argument."""
    if isinstance(value, DistributedTensor) and value.sharding != getattr(like, "sharding", None):
        whole = value.full_tensor()
        return distribute(whole, like.sharding).local if hasattr(like, "sharding") else whole
    return local_of(value)


def _split(x: Any) -> tuple[Any, Tensor | None]:
    """What autograd cannot hold of a value, and what it can."""
    return (with_local(x, None), local) if isinstance(local := local_of(x), Tensor) else (x, None)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Differentiable, values: list[Any], forms: list[Any], *leaves: Any
    ) -> Any:
        parts = [*map(_split, step.run(values))]
        forms += (form for form, _ in parts[: step.visible])
        ctx.saved_forms = [form for form, _ in parts[step.visible :]]
        ctx.save_for_backward(*(saved := [tensor for _, tensor in parts[step.visible :]]))
        ctx.versions = _versions(leaves, values, saved)
        ctx.step, ctx.forms, ctx.deferring = step, forms, step.gradients.sums.deferring
        ctx.specs = [x._spec if isinstance(x, DTensor) else None for x in leaves]
        outputs = [None if k in step.passed_on else parts[k][1] for k in range(step.visible)]
        moving = {id(outputs[k]) for k in step.passes.tangents.values()}
        ctx.mark_non_differentiable(*(x for x in outputs if x is not None and id(x) not in moving))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise DistfuseError(
                "distfuse has no second derivatives, so create_graph must be False."
            )
        step: Differentiable = ctx.step
        _check_unchanged(step, ctx.versions)  # before autograd's own check, which has no names
        given = {
            name: form if x is None else with_local(form, x)
            for name, form, x in zip(step.saved_names, ctx.saved_forms, ctx.saved_tensors)
        }
        ctx.maybe_clear_saved_tensors()
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.versions.clear()
        for name, k in step.passes.tangents.items():
            if (x := arriving[k]) is not None:
                given[name] = with_local(ctx.forms[k], x.resolve_conj().resolve_neg())
        sums = step.gradients.sums
        turn = sums.take_turn(ctx.next_functions, deferring=ctx.deferring or sums.deferring)
        return None, None, None, *map(_like_leaf, step.gradients(given, turn), ctx.specs)


def _versions(leaves: Sequence[Any], values: Sequence[Any], saved: Sequence[Any]) -> _Versions:
    """Autograd watches the saved shards, but a write to a DTensor counts on the DTensor alone."""
    if not (sharded := {k: x for k, x in enumerate(leaves) if isinstance(x, DTensor)}):
        return []
    optimizers.watch_steps()
    kept = {x.untyped_storage() for x in saved if x is not None}
    return [
        (k, x, x._version) for k, x in sharded.items() if values[k].local.untyped_storage() in kept
    ]


def _check_unchanged(step: Differentiable, versions: _Versions) -> None:
    for k, x, version in versions:
        if x._version != version:
            raise DistfuseError(
                f"The backward pass needs the old values of {step.gradients.names[k]}, which was "
                "modified by an inplace operation. Run backward first, or forward again."
            )


def _like_leaf(gradient: Any, spec: Any) -> Any:
    if gradient is None or spec is None:
        return local_of(gradient)
    return DTensor(gradient.local, spec, requires_grad=False)
