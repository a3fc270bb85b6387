"""Lists an FX graph in words that are equal on all ranks, for the digest that they compare.

It leaves out what may rightly differ: names, source lines, the GPU's number, and the numbers that
this process has given to annotations.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from distfuse.ir.graph import Origin
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import example
from distfuse.pytorch.fx.sizes import SYMBOLIC
from distfuse.runtime.jit.definition import Parameter, TensorParameter


def of(
    graph: fx.Graph,
    parameters: Mapping[fx.Node, Parameter],
    known: Mapping[fx.Node, Any],
    results: Sequence[fx.Node],
) -> Iterator[str]:
    numbers = {node: k for k, node in enumerate(graph.nodes)}

    def text(x: Any) -> str:
        if isinstance(x, fx.Node):
            return f"%{numbers[x]}"
        if isinstance(x, torch.device):
            return x.type
        if isinstance(x, torch.Tensor):
            return f"{x.dtype} {x.item()!r}"
        is_opaque = isinstance(x, (torch.Generator, fx.GraphModule, *SYMBOLIC))
        return type(x).__name__ if is_opaque or " at 0x" in repr(x) else str(x)

    for node in graph.nodes:
        if node in parameters:
            declared = replace(parameters[node], origin=Origin(""))
            if isinstance(declared, TensorParameter):
                fixed = tuple(n if isinstance(n, int) else -1 for n in example(node).shape)
                yield f"{declared.dtype}{fixed} in {declared.sharding}"
            else:
                yield str(declared)
        elif node in known:
            yield text(known[node])
        elif node.target is markers.ANNOTATE:
            yield f"{markers.spec_of(node.args[1]).op} of {text(node.args[0])}"
        elif node.op == "call_function":
            name = getattr(node.target, "__name__", "")
            yield f"{name}{fx.node.map_aggregate((node.args, node.kwargs), text)}"
    yield f"return {[*map(text, results)]}"
