"""Custom operators that carry through PyTorch's tracing what ATen cannot express.

`ANNOTATE` holds an IR annotation such as `Reshard`, and `GENERATOR` and `DRAW` are counter-based
random numbers. lower/aten/marked.py lowers them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Annotation
from distfuse.pytorch.fx.fx_meta import aten


class AnnotationSpec(NamedTuple):
    """The argument of an `ANNOTATE` node: the IR op to apply to the value, and to its gradient."""

    op: Annotation
    origin: Origin
    for_gradient: Annotation | None = None
    is_fsdp_gather: bool = False  # the backward pass gathers again, so the result is not saved


_IDS: dict[AnnotationSpec, int] = {}  # An operator cannot take an object, so it takes an index.
_SPECS: list[AnnotationSpec] = []


def annotated(x: Tensor, spec: AnnotationSpec) -> Tensor:
    result: Tensor = ANNOTATE(x, id_of(spec))
    return result


def annotate_readers(
    x: fx.Node, spec: AnnotationSpec, position: Callable[[fx.Node], Any] | None = None
) -> None:
    """Makes the nodes that read `x` read its annotation, which comes just before the first."""
    insert_for_readers(x, ANNOTATE, (id_of(spec),), {}, position)


def insert_for_readers(
    x: fx.Node,
    target: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    position: Callable[[fx.Node], Any] | None,
) -> None:
    """Does the same with `target(x, *args, **kwargs)`, whose result is like `x`."""
    readers = [
        user
        for user in x.users
        if user.op != "output" and not (user.target is aten.copy_.default and user.args[0] is x)
    ]
    if not readers:
        return
    first = min(readers, key=position)
    with x.graph.inserting_before(first):
        node = x.graph.call_function(target, (x, *args), kwargs)
    node.meta["val"] = x.meta["val"]
    node.meta.update({k: first.meta[k] for k in first.meta.keys() & {"partitioner_tag"}})
    for reader in readers:
        reader.replace_input_with(x, node)


def id_of(spec: AnnotationSpec) -> int:
    if spec not in _IDS:
        _IDS[spec] = len(_SPECS)
        _SPECS.append(spec)
    return _IDS[spec]


def spec_of(number: Any) -> AnnotationSpec:
    return _SPECS[int(number)]


def is_fsdp_gather(node: fx.Node) -> bool:
    """Returns whether the node gathers a fully sharded parameter, or reshards the gathered one."""
    return node.target is ANNOTATE and spec_of(node.args[1]).is_fsdp_gather


def is_in_backward(node: fx.Node) -> bool:
    """Returns whether autograd or a checkpoint has put the node in the backward pass."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def declare(name: str, schema: str, fake: Any) -> Any:
    torch.library.define(f"distfuse::{name}", schema)
    torch.library.register_fake(f"distfuse::{name}", fake)
    return getattr(torch.ops.distfuse, name).default


def _fake_generator(count: int, *, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.empty((), dtype=torch.int64, device=device) for _ in range(2))


def _fake_draw(
    seed: Tensor, offset: Tensor, step: int, normal: bool, size: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return seed.new_empty(size, dtype=dtype)


def _remember_spec(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.spec = spec_of(inputs[1])


def _annotate_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    op, origin = ctx.spec.for_gradient, ctx.spec.origin
    return annotated(gradient, AnnotationSpec(op, origin)) if op else gradient, None


ANNOTATE = declare("annotate", "(Tensor x, int spec) -> Tensor", lambda x, _: torch.empty_like(x))
torch.library.register_autograd(ANNOTATE, _annotate_gradient, setup_context=_remember_spec)
# Python outside a graph may annotate a plain tensor, which every rank has whole.
torch.library.impl("distfuse::annotate", ["cpu", "cuda"], lambda x, _: x.clone())

# This multiplies by a scalar, which it does not round to the type of `x` as `mul` would.
SCALE = declare("scale", "(Tensor x, Tensor factor) -> Tensor", lambda x, _: torch.empty_like(x))

# This returns the position of each of 0, 1, ... along `dim`, where each occurs exactly once.
INVERT_PERMUTATION = declare(
    "invert_permutation", "(Tensor order, int dim) -> Tensor", lambda x, _: x.new_empty(x.shape)
)

# This returns a seed and the first of `count` offsets, which it reserves from the generator.
GENERATOR = declare(
    "generator", "(int count, *, Device device) -> (Tensor, Tensor)", _fake_generator
)

# This returns uniform or normal numbers. They depend on the operands alone, so can be recomputed.
DRAW = declare(
    "draw",
    "(Tensor seed, Tensor offset, int step, bool normal, SymInt[] size, ScalarType type) -> Tensor",
    _fake_draw,
)
