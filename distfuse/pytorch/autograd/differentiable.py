"""Makes a traced function one node of autograd's graph, which works on this rank's shards.

`Differentiable` takes a function and a `TensorSpec` for each argument, and traces it (fx/joint.py).
Calling it runs the forward program and saves the residuals; autograd later runs the backward pass
(gradients.py). Its callers, parallel/runner.py and frontend/autograd.py, cache one for each
`Arguments.specs`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse.ir.calling_convention import Residual
from distfuse.ir.errors import DistfuseError
from distfuse.pytorch.autograd import optimizers
from distfuse.pytorch.autograd.accumulation import GradientSync
from distfuse.pytorch.autograd.gradients import BackwardPass
from distfuse.pytorch.autograd.lazy_gather import as_tensor, materialised
from distfuse.pytorch.fx.joint import Traceable, trace
from distfuse.pytorch.lower.program import FxProgram
from distfuse.runtime.jit.tensor_spec import TensorSpec, call_key
from distfuse.runtime.tensor.distributed_tensor import (
    DistributedTensor,
    distribute,
    from_dtensor,
    local_of,
    with_local,
)

_Versions = list[tuple[int, Tensor, int]]  # an argument's position, the argument, and its version

MAX_TRACES = 64  # How many traces a model or a definition keeps.


class Arguments:
    """A call's numbers, tensors, DTensors and DistributedTensors, in the forms that a call needs.

    `values` are what programs take, with DTensors unwrapped. `leaves` are what autograd sees.
    `specs` is the key of the trace, in which `by_value` marks the numbers whose values matter.
    """

    def __init__(
        self, given: Sequence[Any], device: torch.device, by_value: Sequence[bool] = ()
    ) -> None:
        self.given, self.leaves = given, [*map(local_of, given)]
        self.values = [from_dtensor(x) if isinstance(x, DTensor) else x for x in given]
        # `call_key` would unwrap each DTensor again, which is slow for a model's many parameters.
        is_other = [x is value for x, value in zip(given, self.values)]
        others, by_value = [*compress(given, is_other)], [*compress(by_value, is_other)]
        other_specs = iter(call_key(others, by_value, trace_on=device))
        records = torch.is_grad_enabled()
        self.specs = tuple(
            next(other_specs)
            if x is v
            else TensorSpec(
                v.shape, v.local.dtype, v.local.device, records and x.requires_grad, v.sharding
            )
            for x, v in zip(given, self.values)
        )


class Differentiable:
    """A function that is traced and compiled, with its gradients, for arguments of these specs.

    The first arguments may be a model's tensors: `names` names them in messages, and `sync` says
    how their gradients are summed. The forward graph's first `num_visible` results are the outputs
    and the new values of updated arguments. The others are saved for the backward pass.
    """

    def __init__(
        self,
        function: Traceable,
        specs: Sequence[TensorSpec],
        names: Sequence[str] = (),
        sync: GradientSync | None = None,
        on_backward: Callable[[], None] = lambda: None,
    ) -> None:
        self.on_backward = on_backward
        self.graphs = graphs = trace(function, specs)
        self.backward = BackwardPass(graphs, specs, names, sync or GradientSync())
        graph, self.num_visible = graphs.forward.graph, graphs.outputs + len(graphs.updated)
        positions = {node: k for k, node in enumerate(graph.find_nodes(op="placeholder"))}
        results: Any = graph.output_node().args[0]
        self.saved_names = [node.name for node in results[self.num_visible :]]
        self.returned_inputs = {k: positions[x] for k, x in enumerate(results) if x in positions}
        saved = dict.fromkeys(
            {*results[self.num_visible :]} - {*results[: self.num_visible]}, Residual.SAVED
        )
        self._forward = FxProgram(graphs.forward, [x for x in results if x not in positions], saved)
        self.device = self._forward.device

    def __call__(self, arguments: Arguments) -> list[Any]:
        """Runs the function, writes to the arguments that it updates, and returns its outputs.

        If anything is sharded they are DistributedTensors, except that an argument which is
        returned unchanged comes back as the same object.
        """
        values, count = [*arguments.values], self.graphs.outputs
        for k, from_start in self.graphs.addressed.items():
            _check_storage(values[k], from_start, self.backward.names[k])
        for k in self.graphs.updated:  # the backward pass may need the old values
            values[k] = with_local(values[k], local_of(values[k]).detach().clone())
        if self.graphs.backward:
            wrappers: list[Any] = []
            tensors = _AutogradNode.apply(self, values, wrappers, *arguments.leaves)  # type: ignore[no-untyped-call]
            results = [*map(with_local, wrappers, tensors)]
        else:
            results = self.run(values)
        for position, k in enumerate(self.graphs.updated, count):
            new, original = results[position], arguments.values[k]
            if position in self.graphs.tangents.values():
                _write_with_gradient(new, arguments.given[k], self.backward.names[k])
            else:
                with torch.no_grad():
                    local_of(original).copy_(_local_like(new, original))
        return [
            arguments.given[self.returned_inputs[k]] if k in self.returned_inputs else x
            for k, x in enumerate(results[:count])
        ]

    def explain(self) -> str:
        programs = {"forward": self._forward, "backward": self.backward.latest}
        return "\n\n".join(f"{name}:\n{x.explain()}" for name, x in programs.items() if x)

    def run(self, values: list[Any]) -> list[Any]:
        """Returns all results of the forward graph, without recording anything for autograd."""
        results = self._forward([*values])
        for k, position in self.returned_inputs.items():
            results.insert(k, values[position])
        return results


def _check_storage(x: Any, from_start: bool, name: str) -> None:
    """Refuses an operand of `as_strided` that is laid out unlike the traced one.

    The trace saw a contiguous fake tensor at the start of its storage.
    """
    if isinstance(x, Tensor) and (not x.is_contiguous() or (from_start and x.storage_offset())):
        raise DistfuseError(
            f"as_strided addresses the storage of {name}, which has the strides {x.stride()} and "
            f"the offset {x.storage_offset()}. A plan does not keep those: pass a contiguous copy."
        )


def _write_with_gradient(new: Any, argument: Any, name: str) -> None:
    """Updates an argument so that, as in eager, later uses' gradients flow through the write."""
    sharding = getattr(new, "sharding", None)
    if isinstance(argument, DistributedTensor) and argument.sharding == sharding:
        argument.local.copy_(new.local)
    elif isinstance(argument, DistributedTensor | DTensor):
        raise DistfuseError(
            f"The model writes to {name}, which is sharded and requires a gradient. Write to a "
            "clone of it, or under torch.no_grad()."
        )
    else:
        argument.copy_(materialised(as_tensor(new)) if sharding else new)


def _local_like(value: Any, like: Any) -> Any:
    """Returns this rank's shard of `value` in the sharding of `like`, which it is to replace."""
    if isinstance(value, DistributedTensor) and value.sharding != getattr(like, "sharding", None):
        whole = value.full_tensor()
        return distribute(whole, like.sharding).local if hasattr(like, "sharding") else whole
    return local_of(value)


def _split(x: Any) -> tuple[Any, Tensor | None]:
    """Splits a value into a wrapper without data and the local tensor, which autograd can hold.

    `with_local` joins the two again.
    """
    return (with_local(x, None), local) if isinstance(local := local_of(x), Tensor) else (x, None)


class _AutogradNode(torch.autograd.Function):
    """Autograd sees only local tensors, so their shardings travel beside them in `wrappers`.

    `forward` fills that list for its caller.
    """

    @staticmethod
    def forward(
        ctx: Any, function: Differentiable, values: list[Any], wrappers: list[Any], *leaves: Any
    ) -> Any:
        parts = [*map(_split, function.run(values))]
        wrappers += (wrapper for wrapper, _ in parts[: function.num_visible])
        ctx.saved_wrappers = [wrapper for wrapper, _ in parts[function.num_visible :]]
        ctx.save_for_backward(*(saved := [tensor for _, tensor in parts[function.num_visible :]]))
        ctx.versions = _versions(leaves, values, saved)
        ctx.function, ctx.wrappers = function, wrappers
        ctx.deferring = function.backward.sync.deferring
        ctx.dtensor_specs = [
            _torch.dtensor_spec(x) if isinstance(x, DTensor) else None for x in leaves
        ]
        outputs = [
            None if k in function.returned_inputs else parts[k][1]
            for k in range(function.num_visible)
        ]
        differentiable = {id(outputs[k]) for k in function.graphs.tangents.values()}
        ctx.mark_non_differentiable(
            *(x for x in outputs if x is not None and id(x) not in differentiable)
        )
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise DistfuseError(
                "distfuse has no second derivatives, so create_graph must be False."
            )
        function: Differentiable = ctx.function
        function.on_backward()
        _check_unchanged(function, ctx.versions)  # before autograd's own check, which has no names
        given = {
            name: wrapper if x is None else with_local(wrapper, x)
            for name, wrapper, x in zip(function.saved_names, ctx.saved_wrappers, ctx.saved_tensors)
        }
        ctx.maybe_clear_saved_tensors()
        if not _torch.retains_graph():
            ctx.versions.clear()
        for name, k in function.graphs.tangents.items():
            if (x := arriving[k]) is not None:
                given[name] = with_local(ctx.wrappers[k], x.resolve_conj().resolve_neg())
        sync = function.backward.sync
        state = sync.begin_backward({}, deferring=ctx.deferring or sync.deferring)
        gradients = function.backward(given, state)
        return None, None, None, *map(_like_leaf, gradients, ctx.dtensor_specs)


def _versions(leaves: Sequence[Any], values: Sequence[Any], saved: Sequence[Any]) -> _Versions:
    """Records the version of each DTensor argument whose shard is saved for the backward pass.

    Autograd checks the saved shards itself, but a write to a DTensor raises only the DTensor's
    version, and not its shard's.
    """
    if not (sharded := {k: x for k, x in enumerate(leaves) if isinstance(x, DTensor)}):
        return []
    optimizers.watch_steps()
    kept = {x.untyped_storage() for x in saved if x is not None}
    return [
        (k, x, _torch.version_of(x))
        for k, x in sharded.items()
        if values[k].local.untyped_storage() in kept
    ]


def _check_unchanged(function: Differentiable, versions: _Versions) -> None:
    for k, x, version in versions:
        if _torch.version_of(x) != version:
            raise DistfuseError(
                f"The backward pass needs the old values of {function.backward.names[k]}, which "
                "was modified by an inplace operation. Run backward first, or forward again."
            )


def _like_leaf(gradient: Any, spec: Any) -> Any:
    """Returns the gradient as a DTensor if its input was one, and otherwise as a local tensor."""
    if gradient is None or spec is None:
        return local_of(gradient)
    return DTensor(gradient.local, spec, requires_grad=False)
