"""Compiles Dynamo's graphs, for `torch.compile(model, backend="distfuse")` and for `parallelize`.

A graph goes in, and a function to run in its place comes out. AOTAutograd traces the graph into a
joint forward and backward graph of ATen operators, fx/partition/min_cut.py partitions that, and
autograd/ runs each half as an `FxProgram`. A graph that cannot be planned runs in eager PyTorch,
with a warning.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils.checkpoint import checkpoint

from distfuse import _torch
from distfuse.pytorch.autograd.local_graph import LocalGraph
from distfuse.pytorch.fx import input_views, layers, rng, strides
from distfuse.pytorch.fx.attention import passes as attention
from distfuse.pytorch.fx.checks import RefusedByEagerError
from distfuse.pytorch.fx.decompositions import DECOMPOSITIONS, BeforeDispatch
from distfuse.pytorch.fx.experts import bincount, permutations
from distfuse.pytorch.fx.fx_meta import example, graphs_in, tensors_of
from distfuse.pytorch.fx.partition import min_cut, overwritten
from distfuse.pytorch.fx.sizes import SYMBOLIC
from distfuse.pytorch.lower.graphs import origin_of
from distfuse.pytorch.optim import step
from distfuse.runtime.jit import gc_pause

Function = Callable[..., Any]
Boxed = Callable[[list[Any]], Any]  # It takes its arguments as one list, which it may empty.


def distfuse(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `options={"explain": print}` shows each new plan.

    `mode="reduce-overhead"`, or the option "cuda_graphs", replays repeated calls as CUDA graphs.
    """
    options = options or {}
    if unknown := sorted(options.keys() - {"explain", "cuda_graphs"}):
        raise ValueError(
            f'The distfuse backend has the options "explain" and "cuda_graphs", not {unknown}.'
        )
    if mode not in (None, "default", "reduce-overhead"):
        warnings.warn(
            f'The distfuse backend has the one mode "reduce-overhead", and ignores {mode!r}.',
            stacklevel=1,
        )
    cuda_graphs = mode == "reduce-overhead" or bool(options.get("cuda_graphs"))
    runtime = LocalGraph(options.get("explain"), cuda_graphs=cuda_graphs)
    return compile_graph(module, inputs, runtime)


step.install(distfuse)
bincount.install()


class Preparer(Protocol):
    """What adapts the graphs from AOTAutograd to their shardings, before and after the cut."""

    parameters: list[int]  # the inputs for which it reports a write before the backward pass

    def prepare(self, graph: fx.Graph) -> None: ...
    def prepare_halves(self, forward: fx.Graph, backward: fx.Graph, visible: int) -> None: ...


class Runtime(Preparer, Protocol):
    """What turns the graphs from AOTAutograd into functions: autograd/ has one for each entry."""

    def forward(self, module: fx.GraphModule, visible: int | None) -> Boxed: ...
    def backward(self, module: fx.GraphModule) -> Boxed: ...
    def callable(self, compiled: Function, op_by_op: Function) -> Function: ...


@gc_pause.paused()
def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    runtime: Runtime,
    op_by_op: Callable[[fx.GraphModule], Function] | None = None,
) -> Function:
    """Returns the function that runs the graph and records its gradients.

    A graph that no plan can run goes to `op_by_op`, which by default is eager PyTorch.
    """
    eager = functools.cache(functools.partial(op_by_op or in_eager, module))
    try:
        return _compiled(module, inputs, runtime, lambda *xs: eager()(*xs))
    except (NoPlanError, RefusedByEagerError) as reason:  # eager then raises its own error
        warnings.warn(f"distfuse leaves a graph to PyTorch: {reason}", stacklevel=1)
        return eager()


class NoPlanError(Exception):
    """The graph must run in eager PyTorch, for the reason in the message."""


class _MisplacedOutputError(Exception):
    """AOTAutograd must make all writes to inputs after the graph, to get its outputs right."""


def _compiled(
    module: fx.GraphModule, inputs: Sequence[Any], runtime: Runtime, eager: Function
) -> Function:
    """Traces the graph, and has the `runtime` compile its passes."""
    visible: int | None = None  # how many outputs reach the user, if there is a backward pass
    depends_on_offsets = False

    def partition(
        joint: fx.GraphModule, inputs: Any, **metadata: Any
    ) -> tuple[fx.GraphModule, ...]:
        nonlocal visible
        visible = metadata["num_fwd_outputs"]
        expand(joint)
        return cut(joint, inputs, metadata, runtime)

    def forward(graph: fx.GraphModule, _: Any) -> Any:
        nonlocal depends_on_offsets
        if _torch.misplaces_an_output(_torch.aot_metadata()):
            raise _MisplacedOutputError
        if visible is None:
            expand(graph)
            prepare_inference(graph.graph, runtime)
        # Plans overwrite no saved value, so a later pass may retain the graph.
        _torch.aot_metadata().bw_donated_idxs = []
        depends_on_offsets = strides.depends_on_input_offsets(graph.graph)
        return _torch.boxed(runtime.forward(graph, visible))

    def backward(graph: fx.GraphModule, _: Any) -> Any:
        return _torch.boxed(runtime.backward(graph))

    compiled = runtime.callable(trace(module, inputs, partition, forward, backward), eager)
    if not depends_on_offsets:
        return compiled
    traced = strides.offsets_of(inputs)  # Dynamo does not guard offsets.
    return lambda *xs: (compiled if strides.offsets_of(xs) == traced else eager)(*xs)


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    partition: Function,
    forward: Function,
    backward: Function,
) -> Any:
    """Runs AOTAutograd with our decompositions. A graph without gradients skips `partition`."""

    def through_aot(*, writes_in_graph: bool) -> Any:
        return _torch.aot_autograd(
            fw_compiler=forward,
            bw_compiler=backward,
            partition_fn=partition,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=writes_in_graph,
        )(module, inputs)

    layers.outline(module)
    with _torch.functorch_config.patch(_settings(module.graph)), BeforeDispatch():
        try:
            return through_aot(writes_in_graph=True)
        except _MisplacedOutputError:
            return through_aot(writes_in_graph=False)


def expand(module: fx.GraphModule) -> None:
    """Writes out the equal layers of a graph from `trace`, and checks that a plan can run it."""
    layers.inline(module)
    _prepare(module.graph)
    permutations.simplify(module.graph)


def cut(
    joint: fx.GraphModule, inputs: Any, metadata: dict[str, Any], runtime: Preparer
) -> tuple[fx.GraphModule, ...]:
    """Returns the forward and the backward graph. `metadata` is AOTAutograd's."""
    visible, static = metadata["num_fwd_outputs"], metadata.get("static_lifetime_input_indices")
    free = overwritten.mark(joint.graph, static or (), visible, runtime.parameters)
    attention.unify(joint.graph)
    runtime.prepare(joint.graph)
    permutations.sum_sorted_runs(joint.graph)
    halves = min_cut.partition(joint, inputs, **metadata | {"static_lifetime_input_indices": free})
    if not min_cut.needs_pytorchs_partitioner(joint.graph):
        runtime.prepare_halves(halves[0].graph, halves[1].graph, visible)
    overwritten.save_copies(halves[0], halves[1], visible)
    return halves


def prepare_inference(graph: fx.Graph, runtime: Preparer) -> None:
    input_views.restore(graph)
    attention.unify(graph)
    runtime.prepare(graph)
    rng.functionalise(graph)


def in_eager(module: fx.GraphModule) -> Callable[..., Any]:
    """Returns the graph as a function that runs in eager PyTorch.

    Dynamo's checkpoint operators rely on a compiler to replay their random numbers, so they are
    replaced by `torch.utils.checkpoint`.
    """
    for part in graphs_in(module):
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
    """Rewrites the graph's `as_strided` calls, or raises `NoPlanError` if no plan can run it.

    A plan needs all sizes before it starts, and keeps a tensor's elements but not the storage
    around them.
    """

    def is_unsupported(node: fx.Node) -> bool:
        if isinstance(example(node), SYMBOLIC):
            return has_free_unbacked_symbols(example(node))
        tensors = tensors_of(node)
        is_sparse = any(x.layout is not torch.strided for x in tensors)
        return is_sparse or has_free_unbacked_symbols(tensors)

    # Equal layers share their fake tensors, so each is checked once.
    distinct = {id(example(x)): x for x in graph.nodes}
    unsupported = {key for key, x in distinct.items() if is_unsupported(x)}
    if node := next((x for x in graph.nodes if id(example(x)) in unsupported), None):
        raise NoPlanError(
            f"{origin_of(node)} gives a sparse tensor, or a size or number that depends on data."
        )
    gaps = filter(strides.makes_gaps, graph.nodes)
    if node := next(gaps, None) or strides.read_from_dense_tensors(graph):
        raise NoPlanError(f"{origin_of(node)} depends on the storage around a tensor's elements.")
