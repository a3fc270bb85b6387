"""Runs the graphs that AOTAutograd makes under `torch.compile`, whose tensors are all plain."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, fx

from distfuse import _torch
from distfuse.ir.calling_convention import Residual
from distfuse.pytorch.autograd.deferred import Variants
from distfuse.pytorch.fx.fx_meta import outputs_of, tensors_of, views_under
from distfuse.pytorch.fx.partition import early_gradients, tangents
from distfuse.pytorch.lower.outputs import Epilogue
from distfuse.pytorch.lower.program import FxProgram
from distfuse.runtime.jit.aliasing import overlapping


class LocalGraph:
    """The functions of one graph. `explain` gets the text of each new plan."""

    def __init__(self, explain: Callable[[str], object] | None, *, cuda_graphs: bool) -> None:
        self.parameters: list[int] = []
        self._explain, self._cuda_graphs, self._has_backward = explain, cuda_graphs, False
        self._variants: Variants | None = None

    def prepare(self, graph: fx.Graph) -> None:
        """Does nothing, since nothing is sharded."""

    def prepare_halves(self, forward: fx.Graph, backward: fx.Graph, visible: int) -> None:
        if early := early_gradients.add(forward, backward, visible, {}, {}):
            self._variants = Variants(early, forward, cuda_graphs=self._cuda_graphs)

    def forward(self, module: fx.GraphModule, visible: int | None) -> Callable[[list[Any]], Any]:
        self._has_backward, traced = visible is not None, _torch.aot_metadata()
        self._count = len(traced.input_info)
        self._written = _torch.written_and_aliased_inputs(traced)[0]
        self._arguments = sorted({*range(self._count)} - {*traced.static_input_indices})
        static = traced.static_input_indices

        def build(graph: fx.Graph) -> Any:
            return self._planned(module, graph, visible, static)

        return self._variants.forward(module, build) if self._variants else build(module.graph)

    def backward(self, module: fx.GraphModule) -> Callable[[list[Any]], Any]:
        build = functools.partial(self._backward, module)
        return self._variants.backward(module, build) if self._variants else build(module.graph)

    def _backward(self, module: fx.GraphModule, graph: fx.Graph) -> Callable[[list[Any]], Any]:
        """Returns the backward pass, which takes None for a tangent that does not arrive."""
        programs, positions = tangents.BackwardPrograms[Any](graph), tangents.positions(graph)

        def build(graph: fx.Graph) -> Any:
            return self._planned(module, graph, None)

        def run(arguments: list[Any]) -> Any:
            return programs.get(tangents.remove_absent(arguments, positions), build)(arguments)

        return run

    def callable(
        self, compiled: Callable[..., Any], op_by_op: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Adds the guard, which Dynamo lacks, against arguments that overlap in a later call."""
        if self._has_backward:
            compiled = tangents.leaving_them_absent(compiled)
        written = {j for j, k in enumerate(self._arguments) if k in self._written}

        def run(*xs: Any) -> Any:
            if len(xs) != self._count:  # AOTAutograd has seen the overlap, and guards it.
                return compiled(*xs)
            plain = [xs[k] if type(xs[k]) is Tensor else None for k in self._arguments]
            return (op_by_op if overlapping(plain, written) else compiled)(*xs)

        return run if written and len(self._arguments) > 1 else compiled

    def _planned(
        self,
        module: fx.GraphModule,
        graph: fx.Graph,
        visible: int | None,
        weights: Iterable[int] = (),
    ) -> Callable[[list[Any]], Any]:
        """Returns a function that runs the graph on a list of arguments.

        Only the first `visible` outputs reach the user. The rest are saved for the backward pass,
        and may have any layout.
        """
        outputs = outputs_of(graph)
        nodes = [x if isinstance(x, fx.Node) and tensors_of(x) else None for x in outputs]
        owners = {views_under(x)[0] for x in nodes[:visible] if x}
        saved = {
            x
            for x in nodes
            if x and (y := views_under(x)[0]) not in owners and y.op != "placeholder"
        }
        epilogue = Epilogue(module, graph, outputs, saved)
        residuals = dict.fromkeys(saved, Residual.SAVED)
        program = FxProgram(
            module,
            epilogue.results,
            residuals,
            graph=graph,
            on_plan=self._explain,
            weights=weights,
            cuda_graphs=self._cuda_graphs,
        )
        finish, kept = epilogue.finish, epilogue.kept
        return lambda arguments: finish([arguments[k] for k in kept], program(arguments))
