"""Activation recomputation by name pattern, for `parallelize(recompute=)`.

Two hooks put a marker into Dynamo's graph where a module's call starts and ends. `tag` turns the
markers into the tags that fx/partition/min_cut.py obeys. Only tensor operators are repeated, so
unlike under `torch.utils.checkpoint`, a write to a KV cache or to a running mean happens once.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.hooks import RemovableHandle

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.pytorch.fx import markers
from distfuse.pytorch.fx.fx_meta import graphs_in
from distfuse.pytorch.parallel import patterns
from distfuse.pytorch.stand_ins.call import current

_REGION = markers.declare("recomputed_region", "(bool starts) -> ()", lambda starts: None)
torch.library.impl("distfuse::recomputed_region", "default", lambda starts: None)


def matched(model: nn.Module, wanted: Collection[str]) -> list[str]:
    """Returns the names of the outermost submodules that the patterns fit."""
    given = [*wanted] if isinstance(wanted, Collection) and not isinstance(wanted, str) else None
    if given is None or not all(isinstance(x, str) for x in given):
        raise TypeError(f"parallelize: recompute is a list of patterns, not {wanted!r}.")
    # A list of modules is never called, so it could not be recomputed as a whole.
    lists = nn.ModuleList | nn.ModuleDict
    names = [name for name, x in model.named_modules() if name and not isinstance(x, lists)]
    found = dict.fromkeys(x for p in given for x in patterns.fitting(p, names, "submodule to call"))
    parents = tuple(f"{name}." for name in found)
    return [name for name in found if not name.startswith(parents)]


def install(module: nn.Module) -> list[RemovableHandle]:
    return [module.register_forward_pre_hook(_start), module.register_forward_hook(_end)]


def _start(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        _REGION(True)
    elif call := current():
        call.log.add(f"A {type(module).__name__} is not recomputed, since it has a graph break.")


def _end(module: nn.Module, args: Any, output: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        _REGION(False)


# Around a module with a graph break they run as Python, so a graph has both markers or neither.
_torch.skip_code(_start.__code__)
_torch.skip_code(_end.__code__)


def tag(module: fx.GraphModule) -> None:
    """Replaces the markers in Dynamo's graph by tags on the nodes between them."""
    for part in graphs_in(module):
        if not part.graph.find_nodes(op="call_function", target=_REGION):
            continue
        depth, region = 0, list[fx.Node]()
        for node in [*part.graph.nodes]:
            if node.target is _REGION:
                depth += 1 if node.args[0] else -1
                part.graph.erase_node(node)
                if not depth:
                    _tag_region(region)
                    region = []
            elif depth and node.op.startswith("call"):
                region.append(node)
        part.recompile()


def _tag_region(nodes: list[fx.Node]) -> None:
    """What leaves the region may be saved, or else the next one would recompute this one too."""
    inside = {*nodes}
    leaving = {x for node in nodes if not inside.issuperset(node.users) for x in _storages(node)}
    for node in nodes:
        is_kept = not leaving.isdisjoint(_storages(node))
        policy = CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE
        node.meta["recompute"] = policy


def _storages(node: fx.Node) -> list[torch.UntypedStorage]:
    values = pytree.tree_leaves(node.meta.get("example_value"))
    return [x.untyped_storage() for x in values if isinstance(x, Tensor) and not x.is_sparse]
