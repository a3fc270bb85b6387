"""The forward hook that shards a submodule's output, for `parallelize(activations=)`."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, nn

from distfuse._torch import pytree
from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Reshard
from distfuse.ir.placement import Sharding
from distfuse.pytorch.fx import markers
from distfuse.pytorch.parallel.patterns import check_axes


class ReshardingHook:
    """Annotates the first tensor of the output, and its gradient. Dynamo traces it."""

    def __init__(self, name: str, sharding: Sharding) -> None:
        self._name, self._sharding, self._ndim = name, sharding, sharding.ndim
        # Layers are compiled once only if their annotations are equal, so the number is left out.
        self._what = f"the output of {re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', name)}"
        op = Reshard(sharding)
        self._spec = markers.id_of(markers.AnnotationSpec(op, Origin(self._what), for_gradient=op))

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
        if x.ndim != self._ndim:
            check_axes(f"the output of {self._name}", x.shape, self._sharding)
        return markers.ANNOTATE(x, self._spec)
