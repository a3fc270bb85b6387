"""The backend of `torch.compile(model, backend="distfuse")`.

Dynamo calls `distfuse` with each graph that it captures, and gets back a function to run in its
place. AOTAutograd traces the graph into a joint forward and backward graph of ATen operators,
fx/min_cut.py partitions that, and each half becomes an `FxProgram` (lower/program.py). A graph that
cannot be planned runs in eager PyTorch, with a warning.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils.checkpoint import checkpoint

from distfuse import _torch
from distfuse.ir.calling_convention import Residual
from distfuse.pytorch.fx import input_views, layers, min_cut, overwritten, rng, strides, tangents
from distfuse.pytorch.fx.checks import RefusedByEagerError
from distfuse.pytorch.fx.decompositions import DECOMPOSITIONS, BeforeDispatch
from distfuse.pytorch.fx.fx_meta import example, tensors_of, viewed, views_under
from distfuse.pytorch.fx.sizes import SYMBOLIC
from distfuse.pytorch.lower.graphs import origin_of
from distfuse.pytorch.lower.program import FxProgram
from distfuse.runtime.jit import gc_pause

Explain = Callable[[str], object] | None


@gc_pause.paused()
def distfuse(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `options={"explain": print}` shows each new plan."""
    if unknown := sorted((options or {}).keys() - {"explain"}):
        raise ValueError(f'The distfuse backend has the one option "explain", not {unknown}.')
    if mode:
        warnings.warn(f"The distfuse backend has no modes, and ignores {mode!r}.", stacklevel=1)
    try:
        return _compiled(module, inputs, (options or {}).get("explain"))
    except (_NoPlanError, RefusedByEagerError) as reason:  # eager then raises its own error
        warnings.warn(f"distfuse leaves a graph to PyTorch: {reason}", stacklevel=1)
        return _eager(module)


class _NoPlanError(Exception):
    """The graph must run in eager PyTorch, for the reason in the message."""


def _compiled(
    module: fx.GraphModule, inputs: Sequence[Any], explain: Explain
) -> Callable[..., Any]:
    """Runs AOTAutograd with our decompositions, partitioner and compilers."""
    visible: int | None = None  # how many outputs reach the user, if there is a backward pass
    depends_on_offsets = False

    def partition(
        joint: fx.GraphModule, inputs: Any, **metadata: Any
    ) -> tuple[fx.GraphModule, ...]:
        nonlocal visible
        visible, static = metadata["num_fwd_outputs"], metadata.get("static_lifetime_input_indices")
        layers.inline(joint)
        _prepare(joint.graph)
        free = overwritten.mark(joint.graph, static or (), visible)
        halves = min_cut.partition(
            joint, inputs, **metadata | {"static_lifetime_input_indices": free}
        )
        overwritten.save_copies(halves[0], halves[1], visible)
        return halves

    def forward(graph: fx.GraphModule, _: Any) -> Any:
        nonlocal depends_on_offsets
        if visible is None:
            layers.inline(graph)
            _prepare(graph.graph)
            input_views.restore(graph.graph)
            rng.functionalise(graph.graph)
        depends_on_offsets = strides.depends_on_input_offsets(graph.graph)
        return _torch.boxed(_planned(graph, graph.graph, visible, explain))

    layers.outline(module)
    with _torch.functorch_config.patch(_settings(module.graph)), BeforeDispatch():
        compiled: Callable[..., Any] = _torch.aot_autograd(
            fw_compiler=forward,
            bw_compiler=lambda graph, _: _torch.boxed(_backward(graph, explain)),
            partition_fn=partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )(module, inputs)
    if visible is not None:
        compiled = tangents.leaving_them_absent(compiled)
    if not depends_on_offsets:
        return compiled
    traced, eager = strides.offsets_of(inputs), _eager(module)  # Dynamo does not guard offsets
    return lambda *xs: (compiled if strides.offsets_of(xs) == traced else eager)(*xs)


def _backward(module: fx.GraphModule, explain: Explain) -> Callable[[list[Any]], Any]:
    """Returns the backward pass, which takes None for a tangent that does not arrive."""
    programs = tangents.BackwardPrograms[Any](module.graph)
    positions = tangents.positions(module.graph)

    def build(graph: fx.Graph) -> Any:
        return _planned(module, graph, None, explain)

    def run(arguments: list[Any]) -> Any:
        absent = [name for name, k in positions.items() if arguments[k] is None]
        for name in reversed(absent):
            del arguments[positions[name]]
        return programs.get(frozenset(absent), build)(arguments)

    return run


def _eager(module: fx.GraphModule) -> Callable[..., Any]:
    """Returns the graph as a function that runs in eager PyTorch.

    Dynamo's checkpoint operators rely on a compiler to replay their random numbers, so they are
    replaced by `torch.utils.checkpoint`.
    """
    for part in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for node in part.graph.nodes:
            if node.target in (_torch.tag_activation_checkpoint, _torch.wrap_activation_checkpoint):
                node.target, node.kwargs = checkpoint, {"use_reentrant": False}
        part.recompile()
    return module.forward


def _settings(graph: fx.Graph) -> dict[str, Any]:
    """Returns AOTAutograd's settings for the graph that Dynamo traced."""
    # Eager's backward pass runs outside autocast, in the types that the forward pass chose.
    settings: dict[str, Any] = {"backward_pass_autocast": "off"}
    outputs = (node.meta.get("example_value") for node in graph.output_node().all_input_nodes)
    if any(isinstance(x, torch.Tensor) and strides.may_overlap(x) for x in outputs):
        # With such an output's strides, a tangent could not hold all of its elements.
        settings["guess_tangent_strides_as_outputs"] = False
    return settings


def _prepare(graph: fx.Graph) -> None:
    """Rewrites the graph's `as_strided` calls, or raises `_NoPlanError` if no plan can run it.

    A plan needs all sizes before it starts, and keeps a tensor's elements but not the storage
    around them.
    """

    def is_unsupported(node: fx.Node) -> bool:
        if isinstance(example(node), SYMBOLIC):
            return has_free_unbacked_symbols(example(node))
        tensors = tensors_of(node)
        is_sparse = any(x.layout is not torch.strided for x in tensors)
        return is_sparse or has_free_unbacked_symbols(tensors)

    if node := next(filter(is_unsupported, graph.nodes), None):
        raise _NoPlanError(
            f"{origin_of(node)} gives a sparse tensor, or a size or number that depends on data."
        )
    gaps = filter(strides.makes_gaps, graph.nodes)
    if node := next(gaps, None) or strides.read_from_dense_tensors(graph):
        raise _NoPlanError(f"{origin_of(node)} depends on the storage around a tensor's elements.")


def _planned(module: fx.GraphModule, graph: fx.Graph, visible: int | None, explain: Explain) -> Any:
    """Returns a function that runs the graph on a list of arguments.

    An `FxProgram` gives each result a buffer of its own, but PyTorch expects outputs to alias each
    other and the inputs as they do in eager. So the program computes only the base tensors, and a
    small FX graph, the epilogue, takes the views of them. Only the first `visible` outputs reach
    the user. The rest are saved for the backward pass, and may have any layout.
    """
    outputs: Any = graph.output_node().args[0]
    nodes = [x if isinstance(x, fx.Node) and tensors_of(x) else None for x in outputs]
    owners = {views_under(x)[0] for x in nodes[:visible] if x}
    saved = {
        x for x in nodes if x and (y := views_under(x)[0]) not in owners and y.op != "placeholder"
    }

    epilogue = fx.Graph()
    given, made = epilogue.placeholder("given"), epilogue.placeholder("made")
    placeholders = {x: k for k, x in enumerate(graph.find_nodes(op="placeholder"))}
    kept: list[int] = []
    results: list[fx.Node] = []
    copies: dict[fx.Node, Any] = {}

    def copied(node: fx.Node) -> Any:
        if node in copies:
            return copies[node]
        if node in placeholders:
            copies[node] = epilogue.call_function(operator.getitem, (given, len(kept)))
            kept.append(placeholders[node])
        elif example(node) is None:
            copies[node] = None
        elif node not in saved and (viewed(node) or not tensors_of(node)):
            copies[node] = epilogue.node_copy(node, copied)
        else:
            copies[node] = epilogue.call_function(operator.getitem, (made, len(results)))
            results.append(node)
        return copies[node]

    epilogue.output(fx.map_arg(tuple(outputs), copied))
    finish = fx.GraphModule(module, epilogue).forward
    residuals = dict.fromkeys(saved, Residual.SAVED)
    program = FxProgram(module, results, residuals, graph=graph, on_plan=explain)
    return lambda arguments: finish([arguments[k] for k in kept], program(arguments))
