"""Lists an FX graph in words that are equal on all ranks, for the digest that they compare.

It leaves out what may rightly differ: names, source lines, the GPU's number, and the numbers that
this process has given to annotations.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from distfuse.ir.graph import Origin
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import example, tensors_of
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

    symbols: dict[sympy.Symbol, sympy.Symbol] = {}

    @functools.cache
    def formula(size: sympy.Expr) -> str:
        for symbol in sorted(size.free_symbols, key=str):
            symbols.setdefault(symbol, sympy.Symbol(f"s{len(symbols)}", **symbol.assumptions0))
        return str(size.xreplace(symbols))

    def sizes(node: fx.Node) -> str:
        """Under other guards, equal operators get formulas that hold for other calls."""
        found = (example(node), *(n for x in tensors_of(node) if not x.is_nested for n in x.shape))
        return "".join(f" {formula(n.node.expr)}" for n in found if isinstance(n, torch.SymInt))

    for node in graph.nodes:
        if node in parameters:
            declared = replace(parameters[node], origin=Origin(""))
            if isinstance(declared, TensorParameter):
                fixed = tuple(n if isinstance(n, int) else -1 for n in example(node).shape)
                yield f"{declared.dtype}{fixed} in {declared.sharding}{sizes(node)}"
            else:
                yield f"{declared}{sizes(node)}"
        elif node in known:
            yield text(known[node])
        elif node.target is markers.ANNOTATE:
            yield f"{markers.spec_of(node.args[1]).op} of {text(node.args[0])}"
        elif node.op == "call_function":
            name = getattr(node.target, "__name__", "")
            yield f"{name}{fx.node.map_aggregate((node.args, node.kwargs), text)}{sizes(node)}"
    yield f"return {[*map(text, results)]}"
