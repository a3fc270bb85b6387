"""Operators of our own, which carry through PyTorch's tracing what ATen has no words for.

They are only ever traced, and then lowered.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from distfuse.ir.graph import Origin
from distfuse.ir.ops.annotations import Annotation


class Note(NamedTuple):
    op: Annotation
    origin: Origin
    for_gradient: Annotation | None = None
    transient: bool = False  # the backward pass makes the result again, rather than have it saved


ORIGIN = ContextVar[Origin | None]("origin", default=None)

_NUMBERS: dict[Note, int] = {}  # an operator's arguments must be plain
_NOTES: list[Note] = []


def annotated(x: Tensor, note: Note) -> Tensor:
    result: Tensor = ANNOTATE(x, number_of(note))
    return result


def number_of(note: Note) -> int:
    if note not in _NUMBERS:
        _NOTES.append(note)
        _NUMBERS[note] = _NOTES.index(note)
    return _NUMBERS[note]


def note_of(number: Any) -> Note:
    return _NOTES[int(number)]


def is_transient(node: fx.Node) -> bool:
    return node.target is ANNOTATE and note_of(node.args[1]).transient


@contextlib.contextmanager
def attributed_to(origin: Origin) -> Iterator[None]:
    """What is traced meanwhile stems from this call, whichever line is running."""
    token = ORIGIN.set(origin)
    try:
        yield
    finally:
        ORIGIN.reset(token)


def _declare(name: str, schema: str, fake: Any) -> Any:
    torch.library.define(f"distfuse::{name}", schema)
    torch.library.register_fake(f"distfuse::{name}", fake)
    return getattr(torch.ops.distfuse, name).default


def _words(count: int, *, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.empty((), dtype=torch.int64, device=device) for _ in range(2))


def _numbers(
    seed: Tensor, offset: Tensor, step: int, normal: bool, size: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return seed.new_empty(size, dtype=dtype)


def _remember_note(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.note = note_of(inputs[1])


def _annotate_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    op, origin = ctx.note.for_gradient, ctx.note.origin
    return annotated(gradient, Note(op, origin)) if op else gradient, None


ANNOTATE = _declare("annotate", "(Tensor x, int note) -> Tensor", lambda x, _: torch.empty_like(x))
torch.library.register_autograd(ANNOTATE, _annotate_gradient, setup_context=_remember_note)

# The gradient that will arrive for an output.
TANGENT = _declare("tangent", "(Tensor x) -> Tensor", lambda x: x.new_empty(x.shape))

# A seed, and the first of `count` offsets.
GENERATOR = _declare("generator", "(int count, *, Device device) -> (Tensor, Tensor)", _words)

# Uniform or normal numbers. They are a function of the operands, so they can be drawn again.
DRAW = _declare(
    "draw",
    "(Tensor seed, Tensor offset, int step, bool normal, SymInt[] size, ScalarType type) -> Tensor",
    _numbers,
)
