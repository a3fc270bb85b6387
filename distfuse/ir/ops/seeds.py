"""Seeds for library calls that draw from PyTorch's generators on a mesh.

The ranks may be seeded alike or apart, yet replicas must draw the same numbers and shards different
ones. So the ranks agree on one seed (`compose.common_seed`), and each call runs under a generator
that is seeded from it and from the global position of its shard.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from distfuse.ir.errors import CapturedRandomError
from distfuse.ir.op import Evaluate, Factors
from distfuse.ir.ops.library import Library
from distfuse.ir.shapes import Shape

_STREAM_STEP = 0x9E3779B97F4A7C15  # It separates streams even in the low 32 bits that CPUs use.
_ON_HOST = WeakIdKeyDictionary()  # Reading a GPU tensor synchronises, so each is read only once.


@dataclass(frozen=True)
class DrawSeeds(Library):
    """Draws a seed from this rank's own generator, and expands it to the operand's shape."""

    @property
    def has_effects(self) -> bool:
        return True

    def factors(self, *shapes: Shape) -> Factors:
        return Factors.elementwise(len(shapes[0]))

    def reference(self, evaluate: Evaluate, *args: Tensor) -> Any:
        return draw_seed(args[0].device).expand_as(args[0])


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(1 << 62, (1,), device=device)


@contextlib.contextmanager
def seeded(seeds: Tensor, stream: int = 0) -> Iterator[None]:
    """Seeds the default generators by the first of `seeds`, and restores them afterwards.

    Calls that share their seeds draw independently if each names its own `stream`.
    """
    if seeds.is_cuda and torch.cuda.is_current_stream_capturing():
        raise CapturedRandomError
    if seeds not in _ON_HOST:
        _ON_HOST[seeds] = int(seeds.flatten()[0]) if seeds.numel() else 0
    generators = [torch.default_generator]
    if seeds.is_cuda:
        generators.append(torch.cuda.default_generators[seeds.device.index])
    with contextlib.ExitStack() as afterwards:
        for generator in generators:
            afterwards.callback(generator.set_state, generator.get_state())
            generator.manual_seed((_ON_HOST[seeds] + stream * _STREAM_STEP) % (1 << 63))
        yield
