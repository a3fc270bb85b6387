"""Makes the ranks draw the same random numbers while Python code runs for a parallelised model.

Compiled graphs see to that themselves. Code outside them, such as LayerDrop's coin or the sampling
in `generate`, uses the global generators of PyTorch, Python and NumPy, which ranks may seed apart.
"""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from distfuse.ir.placement import Mesh
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.jit import rng

Generator = torch.Generator | random.Random
_State = tuple[Any, Callable[[Any], object]]  # an array of bytes, and a function that sets it


@contextlib.contextmanager
def drawing_as_first_rank(mesh: Mesh, what: str, own: Sequence[Generator] = ()) -> Iterator[None]:
    """Makes every rank draw the first rank's random numbers inside the context.

    That covers the global generators and the model's `own`. Afterwards, those that were seeded like
    the first rank's are still in step with it, and the others get their state back.
    """
    device = Communicator.instance().device
    with contextlib.ExitStack() as afterwards:
        if len(mesh.ranks) > 1 and not (
            device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        ):
            defaults = dict.fromkeys(map(rng.default, (device, torch.device("cpu"))))
            states = [*map(_state_of, (*defaults, random, *own)), *_of_numpy()]
            packed = torch.from_numpy(np.concatenate([state for state, _ in states]))
            firsts = from_first_rank(packed, mesh, what).split([len(state) for state, _ in states])
            for (state, put), first in zip(states, firsts):
                if not np.array_equal(state, first):
                    afterwards.callback(put, state)
                    put(first.numpy().copy())
        yield


def held_by(modules: Iterable[nn.Module]) -> list[Generator]:
    attributes = (x for module in modules for x in vars(module).values())
    return [x for x in attributes if type(x) in (torch.Generator, random.Random)]


def _state_of(generator: Any) -> _State:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy(), lambda x: generator.set_state(torch.from_numpy(x))
    version, words, normal = generator.getstate()

    def put(x: Any) -> None:
        *words, normal = x.view(np.float64).tolist()
        generator.setstate((version, (*map(int, words),), None if math.isnan(normal) else normal))

    return _bytes([*words, math.nan if normal is None else normal]), put


def _of_numpy() -> list[_State]:
    if not isinstance(np.random.get_bit_generator(), np.random.MT19937):  # type: ignore[attr-defined]
        return []
    kind, words, *rest = np.random.get_state()

    def put(x: Any) -> None:
        *words, position, has_normal, normal = x.view(np.float64).tolist()
        np.random.set_state((kind, words, int(position), int(has_normal), normal))

    return [(_bytes(np.concatenate([words, rest])), put)]


def _bytes(numbers: Any) -> Any:
    return np.asarray(numbers, np.float64).view(np.uint8)
