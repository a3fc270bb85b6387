"""Applies a layout to a captured graph, and cuts it into a forward and a backward program.

The passes are those that autograd/sharded_graph.py runs for `parallelize`, or without a layout
those of `torch.compile`. The backward program is the one for a training step, in which only the
loss has a gradient.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch
from torch import fx, nn

from distfuse import _torch
from distfuse.ir.calling_convention import Residual
from distfuse.ir.placement import Sharding
from distfuse.pytorch import backend
from distfuse.pytorch.autograd.backward import BackwardPass, Primal
from distfuse.pytorch.fx.fx_meta import example, outputs_of, tensors_of, views_under
from distfuse.pytorch.fx.nodes import duplicate
from distfuse.pytorch.fx.parameters import parameter_layouts
from distfuse.pytorch.fx.partition import early_gradients
from distfuse.pytorch.lower import fallback_rules
from distfuse.pytorch.lower.program import FxProgram
from distfuse.pytorch.parallel.fitting import fitted
from distfuse.pytorch.parallel.layout import Layout
from distfuse.pytorch.parallel.patterns import check_axes
from distfuse.pytorch.planning.capture import Captured, Input


class Source(NamedTuple):
    """An argument of the backward program: an input or a result of the forward one, or a tangent.

    A tangent has the position of its result, or None if the program does not compute that.
    """

    kind: Literal["input", "result", "tangent"]
    position: int | None


class Backward(NamedTuple):
    program: FxProgram
    sources: list[Source]
    gradients: list[int]  # for each of its results, the position of the forward program's input


class Halves:
    """Make and use it within `captured.resumed()`. The captured graph stays as it is.

    The forward program takes `captured.inputs`, in these `shardings`. Its first `shown` results
    reach the user, and the rest are saved.
    """

    def __init__(
        self,
        captured: Captured,
        layout: Layout | None,
        *,
        reduce_dtype: torch.dtype | None = None,
        cuda_graphs: bool = False,
        is_stage: bool = False,
    ) -> None:
        self._inputs, self._layout, self._cuda_graphs = captured.inputs, layout, cuda_graphs
        self._reduce_dtype, self._is_stage = reduce_dtype, is_stage
        self.shardings = [sharding_of(x, layout) if layout else None for x in captured.inputs]
        self.parameters = [k for k, x in enumerate(captured.inputs) if _is_parameter(x)]
        self._packed: dict[int, Sharding] = {}
        self._early: early_gradients.EarlyGradients | None = None
        module, self._backward = _copy(captured.module), None
        if captured.metadata is None:
            backend.prepare_inference(module.graph, self)
            visible = len(outputs_of(module.graph))
        else:
            module, self._backward = backend.cut(module, captured.examples, captured.metadata, self)
            visible = captured.metadata["num_fwd_outputs"]
        self._build_forward(module, visible)

    def prepare(self, graph: fx.Graph) -> None:
        names, inputs = [x.name for x in self._inputs], graph.find_nodes(op="placeholder")
        dtypes = {k: self._inputs[k].tensor.dtype for k in self.parameters}
        cast_from = {k: x for k, x in dtypes.items() if x is not example(inputs[k]).dtype}
        stored, in_use = {k: self.shardings[k] for k in self.parameters}, {}
        if layout := self._layout:
            wanted = {k: layout.in_use[names[k]] for k in stored}
            in_use = {k: x for k, x in wanted.items() if x != stored[k]}
        layouts = names, stored, in_use, cast_from
        self._packed = parameter_layouts.apply(graph, *layouts, is_whole=not self._is_stage)
        if layout:
            given = (s for x, s in zip(self._inputs, self.shardings) if s and x.arguments)
            by_batch = {axis for s in given for axis in s.axes_on(0)}
            others = (n for axis, n in enumerate(layout.mesh.shape) if axis not in by_batch)
            fallback_rules.note_head_ranks(graph, math.prod(others))

    def prepare_halves(self, forward: fx.Graph, backward: fx.Graph, visible: int) -> None:
        layout, inputs = self._layout, self._inputs
        in_use = {k: layout.in_use[inputs[k].name] for k in self.parameters} if layout else {}
        stored = {k: self.shardings[k] for k in self.parameters}
        self._early = early_gradients.add(forward, backward, visible, stored, in_use)

    def _build_forward(self, module: fx.GraphModule, visible: int) -> None:
        early = self._early
        graph = early.chunked_forward(module.graph) if early else module.graph
        outputs, inputs = outputs_of(graph), graph.find_nodes(op="placeholder")
        positions = {x: k for k, x in enumerate(inputs)}
        tensors = [x if isinstance(x, fx.Node) and tensors_of(x) else None for x in outputs]
        self._visible = tensors[:visible]
        shown = dict.fromkeys(x for x in self._visible if x and views_under(x)[0] not in positions)
        saved = [x for x in tensors[visible:] if x]
        residuals = {x: Residual.SAVED for x in saved if x not in positions and x not in shown}
        if early and self._layout:
            pending = outputs[visible : visible + early.gradients]
            residuals.update(dict.fromkeys(pending, Residual.PENDING))
        self.shown, self._results = len(shown), {x: k for k, x in enumerate((*shown, *residuals))}
        self._saved = [
            Source("input", positions[x]) if x in positions else Source("result", self._results[x])
            for x in saved
        ]
        self._primals = [
            Primal(given.name, example(x), _is_parameter(given), self._packed.get(k))
            for k, (given, x) in enumerate(zip(self._inputs, inputs, strict=True))
        ]
        self.forward = FxProgram(
            module,
            [*self._results],
            residuals,
            graph=graph,
            weights=self.parameters,
            in_traced_order=True,
            cuda_graphs=self._cuda_graphs,
        )

    def backward(
        self, earlier: tuple[int, ...] = (), deferred: frozenset[int] = frozenset()
    ) -> Backward | None:
        """Scalar results are taken for the loss. In a stage or without any, all have a gradient.

        The arguments are those of `BackwardPass.variant`, for a pass that accumulates.
        """
        if (module := self._backward) is None:
            return None
        graph, early = module.graph, self._early
        graph = early.backward(graph, early.scaled, early.large) if early else graph
        made = BackwardPass(module, self._primals, graph=graph, cuda_graphs=self._cuda_graphs)
        tangents = [x for x in graph.find_nodes(op="placeholder") if x.name in made.tangents]
        given = [x for x in tangents if example(x).ndim == 0 and not self._is_stage] or tangents
        absent = frozenset(x.name for x in tangents if x not in given)
        reductions = (*self.shardings,), self._reduce_dtype, earlier, deferred
        program, gradients = made.variant(absent, *reductions)
        sources = [Source("tangent", self._result_like(example(x))) for x in given]
        return Backward(program, [*self._saved, *sources], gradients)

    def _result_like(self, tangent: torch.Tensor) -> int | None:
        alike = (x for x in self._visible if x and example(x).shape == tangent.shape)
        return next((self._results[x] for x in alike if x in self._results), None)


def _is_parameter(x: Input) -> bool:
    return isinstance(x.tensor, nn.Parameter) and not x.arguments


def sharding_of(x: Input, layout: Layout) -> Sharding | None:
    if not x.arguments:
        return layout.stored.get(x.name)
    if (sharding := next(filter(None, map(layout.inputs.get, x.arguments[::-1])), None)) is None:
        return None
    if 0 < x.tensor.ndim < sharding.ndim:
        check_axes(f"the input {x.name}", x.tensor.shape, sharding)
    return fitted(sharding, tuple(n == 1 for n in x.tensor.shape))


def _copy(module: fx.GraphModule) -> fx.GraphModule:
    return _torch.module_without_code(module, duplicate(module.graph))
