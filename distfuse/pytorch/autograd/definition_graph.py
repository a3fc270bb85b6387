"""Runs the graphs that AOTAutograd makes of a definition, as one node of autograd's graph.

`fd(...)` takes and returns shards, whereas AOTAutograd's own node expects the global shapes that it
traced. So the node here is our own. Autograd sees local tensors and DTensors, and the shardings
travel beside them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from distfuse import _torch
from distfuse.ir.calling_convention import Residual
from distfuse.pytorch.autograd import optimizers, versions
from distfuse.pytorch.autograd.accumulation import SyncState
from distfuse.pytorch.autograd.backward import BackwardPass, Primal
from distfuse.pytorch.fx import primitives
from distfuse.pytorch.fx.fx_meta import example, outputs_of, tensors_of
from distfuse.pytorch.fx.sizes import SymbolicSizes
from distfuse.pytorch.lower.program import FxProgram
from distfuse.pytorch.stand_ins.tensor import refuse_second_derivatives
from distfuse.runtime.tensor.distributed_tensor import local_of, with_local

# Takes a call's arguments as the user gave them, and again as programs take them.
Run = Callable[[Sequence[Any], Sequence[Any]], list[Any]]


class DefinitionGraph:
    """The forward and backward programs of a `Replay`. `backend.compile_graph` fills it."""

    def __init__(self, replay: primitives.Replay) -> None:
        self._replay, self._first = replay, len(replay.symbols)  # The arguments follow the sizes.
        self._updated = sorted(replay.updated)
        inputs = range(self._first, len(replay.inputs))
        self.parameters = [k for k in inputs if k - self._first not in replay.updated]
        self._backward: BackwardPass | None = None

    def prepare(self, graph: fx.Graph) -> None:
        self._replay.tidy(graph)

    def prepare_halves(self, forward: fx.Graph, backward: fx.Graph, visible: int) -> None:
        """Does nothing: a definition's passes stay as they were cut."""

    def forward(self, module: fx.GraphModule, visible: int | None) -> Callable[[list[Any]], Any]:
        outputs = outputs_of(module.graph)
        inputs = {x: k for k, x in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._count = len(outputs) if visible is None else visible
        self._symbols = [example(x) for x in inputs][: self._first]
        self._saved_sizes = [example(x) for x in outputs[self._count :] if not tensors_of(x)]
        self._primals = [
            Primal(_name(k - self._first), example(x), False, None) for x, k in inputs.items()
        ]
        shown, saved = outputs[: self._count], [*filter(tensors_of, outputs[self._count :])]
        self._saved_inputs = {k: inputs[x] for k, x in enumerate(saved, len(shown)) if x in inputs}
        computed = [x for x in saved if x not in inputs]
        residuals = dict.fromkeys({*computed} - {*shown}, Residual.SAVED)
        self._forward = FxProgram(module, [*shown, *computed], residuals)
        self._differentiable = self._replay.differentiable
        return _unused

    def backward(self, module: fx.GraphModule) -> Callable[[list[Any]], Any]:
        self._backward = BackwardPass(module, self._primals)
        return _unused

    def callable(self, compiled: Callable[..., Any], op_by_op: object) -> Callable[..., Any]:
        del self._replay
        return _unused

    def for_sizes(self, sizes: Sequence[int]) -> Run:
        """Returns the function for calls in which the replay's symbols have these values."""
        evaluate = SymbolicSizes()
        for pair in zip(self._symbols, sizes, strict=True):
            evaluate.bind(*pair)
        return functools.partial(self._run, sizes, [*map(evaluate, self._saved_sizes)])

    def _run(
        self,
        sizes: Sequence[int],
        saved_sizes: list[int],
        given: Sequence[Any],
        values: Sequence[Any],
    ) -> list[Any]:
        leaves = [*map(local_of, given)]
        if self._backward is None:
            results = self._forward([*sizes, *values])
        else:
            wrappers: list[Any] = []
            tensors = _Node.apply(self, [*sizes, *values], saved_sizes, wrappers, *leaves)  # type: ignore[no-untyped-call]
            results = [*map(with_local, wrappers, tensors)]
        if self._updated:
            increment_version([leaves[k] for k in self._updated])
        return results


def _name(position: int) -> str:
    return f"argument {position}"


def _unused(*arguments: Any) -> Any:
    raise AssertionError("AOTAutograd's own runtime never runs a definition")


def _split(x: Any) -> tuple[Any, Tensor | None]:
    """Splits a value into a wrapper without data and the local tensor, which autograd can hold."""
    return (with_local(x, None), local) if isinstance(local := local_of(x), Tensor) else (x, None)


class _Node(torch.autograd.Function):
    """`forward` fills `wrappers` with the outputs' shardings, for its caller."""

    @staticmethod
    def forward(
        ctx: Any,
        graph: DefinitionGraph,
        values: list[Any],
        saved_sizes: list[int],
        wrappers: list[Any],
        *leaves: Any,
    ) -> Any:
        results, count = graph._forward([*values]), graph._count
        for k, position in graph._saved_inputs.items():
            results.insert(k, values[position])
        blanks, tensors = zip(*map(_split, results))
        wrappers += blanks[:count]
        ctx.save_for_backward(*tensors[count:])
        ctx.graph, ctx.blanks, ctx.saved_sizes = graph, blanks, saved_sizes
        ctx.shardings = tuple([getattr(x, "sharding", None) for x in values])
        ctx.specs, ctx.versions = {}, []
        if dtensors := {k: x for k, x in enumerate(leaves) if isinstance(x, DTensor)}:
            optimizers.watch_steps()
            watched = [(_name(k), x, values[graph._first + k]) for k, x in dtensors.items()]
            ctx.versions = versions.of_saved(watched, results[count:])
            ctx.specs = {k: _torch.dtensor_spec(x) for k, x in dtensors.items()}
        outputs = tensors[:count]
        differentiable = {id(outputs[k]) for k in graph._differentiable}
        ctx.mark_non_differentiable(*(x for x in outputs if id(x) not in differentiable))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        refuse_second_derivatives()
        versions.check(ctx.versions)  # before autograd's own check, which has no names
        graph: DefinitionGraph = ctx.graph
        saved = zip(ctx.blanks[graph._count :], ctx.saved_tensors)
        arguments = [*ctx.saved_sizes, *(b if x is None else with_local(b, x) for b, x in saved)]
        del saved  # The program frees a value only if it holds the last reference.
        ctx.maybe_clear_saved_tensors()
        for k in graph._differentiable:
            x = arriving[k]
            arguments.append(
                x if x is None else with_local(ctx.blanks[k], x.resolve_conj().resolve_neg())
            )
        assert graph._backward
        found, _ = graph._backward(arguments, ctx.shardings, None, SyncState({}, frozenset()))
        gradients = [local_of(found.get(k)) for k in range(graph._first, len(ctx.shardings))]
        for k, spec in ctx.specs.items():
            if gradients[k] is not None:
                gradients[k] = DTensor(gradients[k], spec, requires_grad=False)
        return None, None, None, None, *gradients
