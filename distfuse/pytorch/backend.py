"""`torch.compile(model, backend="distfuse")`."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from distfuse.ir.contract import Carried
from distfuse.pytorch import cutting, tangents
from distfuse.pytorch.decompositions import DECOMPOSITIONS
from distfuse.pytorch.examples import example, tensors_of, viewed, views_under
from distfuse.pytorch.graphs import origin_of
from distfuse.pytorch.program import Program
from distfuse.pytorch.sizes import SYMBOLIC
from distfuse.runtime import collector

Explain = Callable[[str], object] | None


@collector.paused()
def distfuse(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options={"explain": print}` shows each plan as it is made."""
    if unknown := sorted((options or {}).keys() - {"explain"}):
        raise ValueError(f'The distfuse backend has the one option "explain", not {unknown}.')
    if mode:
        warnings.warn(f"The distfuse backend has no modes, and ignores {mode!r}.", stacklevel=1)
    explain = (options or {}).get("explain")
    visible: int | None = None
    is_planned = False  # of the joint graph, if there is one

    def cut(joint: fx.GraphModule, inputs: Any, **facts: Any) -> tuple[fx.GraphModule, ...]:
        nonlocal visible, is_planned
        visible, is_planned = facts["num_fwd_outputs"], not _obstacle(joint)
        partition: Any = cutting.cut if is_planned else default_partition
        return tuple(partition(joint, inputs, **facts))

    def backward(graph: fx.GraphModule, _: Any) -> Any:
        if not is_planned:
            return _compiled(graph, None, explain)
        return tangents.for_any_absent(graph, lambda x: _planned(x, None, explain))

    compiled = aot_autograd(
        fw_compiler=lambda graph, _: _compiled(graph, visible, explain),
        bw_compiler=backward,
        inference_compiler=lambda graph, _: _compiled(graph, None, explain),
        partition_fn=cut,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )(module, inputs)
    return tangents.leaving_them_absent(compiled) if is_planned else compiled


def _obstacle(module: fx.GraphModule) -> fx.Node | None:
    """A plan needs all sizes before it starts."""

    def hinders(node: fx.Node) -> bool:
        if isinstance(example(node), SYMBOLIC):
            return has_free_unbacked_symbols(example(node))
        tensors = tensors_of(node)
        is_sparse = any(x.layout is not torch.strided for x in tensors)
        return is_sparse or has_free_unbacked_symbols(tensors)

    return next(filter(hinders, module.graph.nodes), None)


def _compiled(module: fx.GraphModule, visible: int | None, explain: Explain) -> Any:
    """It takes a list of arguments. Only the first `visible` outputs reach the user."""
    if obstacle := _obstacle(module):
        warnings.warn(
            f"distfuse leaves a graph to PyTorch: {origin_of(obstacle)} gives a sparse tensor, or "
            "a size or number that depends on data.",
            stacklevel=2,
        )
        run = torch._dynamo.disable(lambda arguments: fx.Interpreter(module).boxed_run(arguments))
    else:
        cutting.draw_from_one_generator(module.graph)  # unless cutting a joint graph has done so
        run = _planned(module, visible, explain)
    run._boxed_call = True
    return run


def _planned(module: fx.GraphModule, visible: int | None, explain: Explain) -> Any:
    """The program makes whole buffers. PyTorch takes the views of them that it expects."""
    outputs: Any = module.graph.output_node().args[0]
    nodes = [x if isinstance(x, fx.Node) and tensors_of(x) else None for x in outputs]
    owners = {views_under(x)[0] for x in nodes[:visible] if x}
    saved = {
        x for x in nodes if x and (y := views_under(x)[0]) not in owners and y.op != "placeholder"
    }

    epilogue = fx.Graph()
    given, made = epilogue.placeholder("given"), epilogue.placeholder("made")
    placeholders = {x: k for k, x in enumerate(module.graph.find_nodes(op="placeholder"))}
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
    carried = dict.fromkeys(saved, Carried.SAVED)
    program = Program(module, results, carried, on_plan=explain)
    return lambda arguments: finish([arguments[k] for k in kept], program(arguments))
