"""Reduces tensors to a few numbers each, from which ranks can tell how far apart their copies are.

A sketch is a CountSketch: each element is multiplied by a fixed random weight and added to one of
`WIDTH` sums. That is linear and roughly keeps norms, so two sketches differ by about the same
fraction as their tensors. Unlike a hash it tells rounding from other data, and unlike a plain sum
it changes when elements change places. It takes a few of PyTorch's kernels, for any shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

WIDTH = 16

_ROW = 1 << 14  # the number of weights. A longer tensor's rows are sketched, and then the result
_BATCH = 1 << 21  # elements that are read at once, which bounds the temporary memory
_INTEGERS = {1: torch.uint8, 2: torch.int16}  # by size. Wider ones are read as several int32
_EXACT = 1e-13  # for the order of the sketch's own sums
_ROUNDING = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def tolerance(dtype: torch.dtype) -> float:
    """Returns the fraction of a sketch's norm by which rounding its tensor may change it."""
    return _ROUNDING.get(dtype.to_real(), _EXACT)


def sketches(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns a float64 row on `device` for each tensor. Tensors of similar size share kernels."""
    vectors = [_numbers(x) for x in tensors]
    similar: dict[object, list[int]] = {}
    for k, x in enumerate(vectors):
        size_class = (max(x.numel(), _ROW) - 1).bit_length()
        similar.setdefault((x.dtype, x.device, size_class), []).append(k)
    parts = [
        _sketch([vectors[k] for k in positions]).to(device, non_blocking=device.type != "cpu")
        for positions in similar.values()
    ]
    if len(parts) == 1:
        return parts[0]
    rows = {k: row for ks, part in zip(similar.values(), parts) for k, row in zip(ks, part)}
    return torch.stack([rows[k] for k in range(len(vectors))])


def _numbers(x: Tensor) -> Tensor:
    """Returns the elements as a vector of a type that converts to float64 exactly."""
    x = x.detach()
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    x = x.reshape(-1)
    if x.dtype in _ROUNDING:
        return x
    if x.stride(0) != 1:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.view(_INTEGERS.get(x.itemsize, torch.int32))


def _sketch(vectors: Sequence[Tensor]) -> Tensor:
    """Sketches vectors of one type, whose lengths are all within a row or within a factor of 2."""
    longest = max(x.numel() for x in vectors) or 1
    if len(vectors) > (count := _BATCH // longest or 1):
        return torch.cat([_sketch(vectors[k : k + count]) for k in range(0, len(vectors), count)])
    if longest > _BATCH:
        return _sketch([torch.cat([_sketch([x])[0] for x in vectors[0].split(_BATCH)])])
    row = min(longest + -longest % WIDTH, _ROW)
    x = _joined(vectors, longest + -longest % row)
    if x.is_floating_point():  # One NaN or infinity, as in a mask, would hide all other elements.
        tiny = max(torch.finfo(x.dtype).tiny, 1e-100)
        x = x.nan_to_num(tiny, 2 * tiny, -2 * tiny)
    weights = _weights(x.device)[: row // WIDTH]
    sums = (x.view(-1, row // WIDTH, WIDTH) * weights).sum(1)
    return sums if longest <= _ROW else _sketch(sums.view(len(vectors), -1).unbind())


def _joined(vectors: Sequence[Tensor], length: int) -> Tensor:
    """Concatenates the vectors, each padded with zeros to `length`."""
    missing = [length - x.numel() for x in vectors]
    if any(missing):
        zeros = vectors[0].new_zeros(max(missing))
        vectors = [part for x, n in zip(vectors, missing) for part in (x, zeros[:n])]
    return torch.cat([*vectors]) if len(vectors) > 1 else vectors[0]


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Returns the same weights on every rank: from 0.5 to 1.5 in size, with either sign."""
    generator = torch.Generator().manual_seed(0x5EED_C0DE)  # not one that the data came from
    shape = _ROW // WIDTH, WIDTH
    x = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
    return (x + x.sign() / 2).to(device)
