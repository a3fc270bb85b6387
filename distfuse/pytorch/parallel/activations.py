"""The forward hook that shards a submodule's output, for `parallelize(activations=)`."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, fx, nn

from distfuse import _torch
from distfuse._torch import pytree
from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx import markers
from distfuse.pytorch.parallel.fitting import fitted
from distfuse.pytorch.parallel.patterns import check_axes


class ReshardingHook:
    """Annotates the first tensor of the output, and its gradient. Dynamo traces it."""

    def __init__(self, name: str, sharding: Sharding) -> None:
        self._name, self._sharding, self._ndim = name, sharding, sharding.ndim
        # Layers are compiled once only if their annotations are equal, so the number is left out.
        what = f"the output of {re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', name)}"
        self._spec = _number_of(sharding, Origin(what))

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the annotation's number, which holds in this process only."""
        return ReshardingHook, (self._name, self._sharding)

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return self._annotated(output)
        leaves, nesting = pytree.tree_flatten(output)
        for k in [k for k, x in enumerate(leaves) if isinstance(x, Tensor)][:1]:
            leaves[k] = self._annotated(leaves[k])
        return pytree.tree_unflatten(leaves, nesting)

    def _annotated(self, x: Tensor) -> Any:
        if x.ndim < self._ndim:
            if x.ndim <= 1:  # It has no batch, as when a model looks up the embedding of one token.
                return x
            check_axes(f"the output of {self._name}", x.shape, self._sharding)
        # The branch makes Dynamo decide, where `n == 1` alone would stay symbolic.
        is_one = [True if n == 1 else False for n in x.shape]  # noqa: SIM210
        return markers.ANNOTATE(x, _fitted_spec(self._spec, *is_one))


def _number_of(sharding: Sharding, origin: Origin) -> int:
    op = Reshard(sharding)
    return markers.id_of(markers.AnnotationSpec(op, origin, for_gradient=op))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _fitted_spec(number: int, *is_one: bool) -> int:
    spec = markers.spec_of(number)
    assert isinstance(spec.op, Reshard)
    return _number_of(fitted(spec.op.sharding, is_one), spec.origin)


def keep_aliases(module: fx.GraphModule) -> None:
    """Drops an annotation from Dynamo's graph where the copy that it makes would hide a write."""
    graph = module.graph
    annotations = graph.find_nodes(op="call_function", target=markers.ANNOTATE)
    returned = {*map(_storage_of, graph.output_node().all_input_nodes)}
    held = returned | {*map(_storage_of, graph.find_nodes(op="placeholder"))}
    for node in annotations:
        x: Any = node.args[0]
        is_hidden = _storage_of(node) in returned and _storage_of(x) in held  # Python may write.
        if not is_hidden and (_is_written(node) or _is_written(x)):
            aliases = [y for y in graph.nodes if _storage_of(y) is _storage_of(x)]
            is_input = any(y.op == "placeholder" for y in aliases)
            is_hidden = is_input or any(user > node for y in aliases for user in y.users)
        if is_hidden:
            node.replace_all_uses_with(x)
            graph.erase_node(node)
    if annotations:
        module.recompile()


def _is_written(node: fx.Node) -> bool:
    x = node.meta["example_value"]
    return x.is_inference() or _torch.version_of(x) > 0


def _storage_of(node: fx.Node) -> object:
    x = node.meta.get("example_value")
    return x.untyped_storage() if isinstance(x, Tensor) and not x.is_sparse else None
