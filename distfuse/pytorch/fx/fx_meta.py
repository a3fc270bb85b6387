"""Answers questions about FX nodes from the fake tensors that tracing leaves in `meta["val"]`.

The passes here and the rules in lower/ learn shapes, layouts and aliasing through it.
"""

from __future__ import annotations

import math
import operator
from typing import Any, TypeGuard

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from distfuse._torch import pytree, schema_of
from distfuse.ir.dtypes import DType
from distfuse.ir.shapes import Dims

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

RESHAPES = (aten.view.default, aten._unsafe_view.default)
MATMULS = (aten.mm.default, aten.addmm.default)
_DTYPES = frozenset(dtype.torch for dtype in DType)


def example(node: fx.Node) -> Any:
    """Returns the node's value during tracing: a fake tensor, a number, or a sequence of them."""
    return node.meta.get("val")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    if isinstance(value := example(node), torch.Tensor):
        return [value]
    return [x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def outputs_of(graph: fx.Graph) -> list[Any]:
    """Returns what the graph returns: nodes, and perhaps numbers or None."""
    return [*graph.output_node().args[0]]  # type: ignore[misc]


def graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Returns the module and those of its subgraphs, such as a checkpoint's."""
    return [x for x in module.modules() if isinstance(x, fx.GraphModule)]


def device_of(graph: fx.Graph) -> torch.device:
    devices = (x.device for node in graph.nodes for x in tensors_of(node))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def is_native(x: object, device: torch.device) -> TypeGuard[torch.Tensor]:
    """Returns whether `x` is a tensor that generated kernels on that device can take."""
    return (
        isinstance(x, torch.Tensor)
        and x.device == device
        and x.dtype in _DTYPES
        and x.layout is torch.strided
    )


def operator_of(node: fx.Node) -> Any:
    """Returns the operator, such as `aten.add`, whichever of its overloads the node calls."""
    return getattr(node.target, "overloadpacket", None)


def argument(node: fx.Node, name: str) -> Any:
    """Returns an argument of an ATen call, whether it was given by position, by name or not."""
    names = [x.name for x in schema_of(node.target).arguments]
    if (position := names.index(name)) < len(node.args):
        return node.args[position]
    return node.kwargs.get(name, schema_of(node.target).arguments[position].default_value)


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_attention(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "").startswith("_scaled_dot_product_")


def hint(size: int | torch.SymInt) -> int:
    """Returns the value that a size had during tracing, without adding a guard."""
    return size if isinstance(size, int) else int(size.node.hint)


def elements_of(node: fx.Node) -> int:
    """Returns how many elements the node's tensor had during tracing."""
    return math.prod(map(hint, example(node).shape))


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call. It adds no guard."""
    return statically_known_true(a == b)


def have_one_shape(first: Any, second: Any) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq([*first], [*second]))


def are_alike(*nodes: Any) -> bool:
    """Whether their tensors have one type, shape and layout. Comparing text adds no guard."""
    return len({str((x.dtype, x.shape, x.stride())) for x in map(example, nodes)}) == 1


def order_of(x: torch.Tensor) -> Dims:
    """Returns the axes from outermost to innermost in memory. Broadcast axes count as outermost."""
    if _is_dense_in(x, plain := tuple(range(x.ndim))):
        return plain
    strides = [hint(s) if hint(n) > 1 else 0 for n, s in zip(x.shape, x.stride())]
    return tuple(sorted(plain, key=lambda d: (strides[d] != 0, -strides[d])))


def is_dense(x: torch.Tensor) -> bool:
    """Returns whether the elements fill one block of memory, without gaps or overlap."""
    return _is_dense_in(x, order_of(x))


def _is_dense_in(x: torch.Tensor, order: Dims) -> bool:
    expected, strides = 1, x.stride()
    for d in reversed(order):
        if hint(x.shape[d]) > 1 and hint(strides[d]) != expected:
            return False
        expected *= hint(x.shape[d])
    return True


def viewed(node: fx.Node) -> fx.Node | None:
    """Returns the node that this one is a view of, or None if it has memory of its own."""
    call = node.args[0] if node.target is operator.getitem else node
    if not isinstance(call, fx.Node):
        return None
    is_view = getattr(call.target, "is_view", False)
    is_view = is_view or call.target is aten._unsafe_view.default
    return node.args[0] if is_view and isinstance(node.args[0], fx.Node) else None


def views_under(node: fx.Node) -> list[fx.Node]:
    """Returns the chain of views from the node that owns the memory to `node` itself."""
    chain = [node]
    while base := viewed(chain[-1]):
        chain.append(base)
    return chain[::-1]
