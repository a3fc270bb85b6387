"""Learns from a collator how the *parts* that ranks collate apart join into one batch.

No table can say how a collator pads, or whether it relates rows to each other. So the first rank
collates one batch both whole and in parts, and finds for each key the value and the side of the
padding that turn the parts into the whole. If a key has none, the parts cannot be used.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfuse.runtime.tensor.ragged import padded

Batch = dict[str, Any]  # A tensor in it may be a `TensorType` instead.


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Pad(NamedTuple):
    value: Any
    is_left: bool = False

    def flipped(self, x: Tensor) -> Tensor:
        """Turns padding on this side into padding at the end, and back."""
        return x.flip([*range(1, x.ndim)]) if self.is_left else x


def longest(parts: Sequence[Tensor | TensorType]) -> tuple[int, ...]:
    """Returns the shape of a row that holds that of any part."""
    return tuple(map(max, zip(*(x.shape[1:] for x in parts))))


@dataclass
class Padding:
    """What is known of one collator."""

    # The padding of a row of packed sequences. It is empty if the model cannot take several.
    for_packed: Mapping[str, Pad]
    is_packed: bool = False  # whether a part is one such row, whatever its number of samples
    pads: dict[str, Pad | None] = field(default_factory=dict)  # None: no padding was needed yet

    def unknown(self, parts: Sequence[Batch], counts: Sequence[int]) -> list[str]:
        """Returns the keys that keep these parts, of so many samples each, from being joined."""

        def joins(key: str) -> bool:
            values = [part.get(key, ...) for part in parts]
            if not all(isinstance(x, TensorType) for x in values):
                is_simple = all(isinstance(x, int | float | str | None) for x in values)
                return is_simple and len(set(values)) == 1
            rows = [(1 if self.is_packed else count,) for count in counts]
            if [x.shape[:1] for x in values] != rows:
                return False
            if len(values) == 1:
                return True
            kinds = {(x.dtype, len(x.shape) if self.pads.get(key) else x.shape[1:]) for x in values}
            return key in self.pads and len(kinds) == 1

        return [key for key in {key: 0 for part in parts for key in part} if not joins(key)]

    def learn(self, parts: Sequence[Batch], whole: Batch, again: Batch) -> None:
        """Compares the parts with the whole. `again` is the whole with other random numbers."""
        if self._packs(parts, whole):
            self.is_packed, self.pads = True, dict(self.for_packed)
            return
        ragged: dict[str, list[Pad]] = {}
        for key, x in whole.items():
            pieces: list[Any] = [part.get(key) for part in parts]
            known = self.pads.pop(key, None)
            if not _could_join(pieces, x):
                continue
            is_random = not _equal(x, again.get(key))
            if len({piece.shape[1:] for piece in pieces}) == 1:
                if is_random or _equal(torch.cat(pieces), x):
                    self.pads[key] = known
                continue
            both = _candidates(pieces, x)
            # The decoder's inputs are the labels shifted, so their padding starts with a token.
            is_unclear = is_random or key == "decoder_input_ids"
            ragged[key] = [pad for pad in both if is_unclear or _equal(_joined(pieces, pad), x)]
        # One key may fit the wrong side by chance, so all must agree on the side.
        sides = {False, True}.intersection(
            *({pad.is_left for pad in x} for x in ragged.values() if x)
        )
        if len(sides) == 1:
            self.pads |= {
                key: pad for key, x in ragged.items() for pad in x if pad.is_left in sides
            }

    def _packs(self, parts: Sequence[Batch], whole: Batch) -> bool:
        def is_concatenated(key: str) -> bool:
            pieces = [part[key] for part in parts]
            are_rows = all(isinstance(x, Tensor) and x.shape[:-1] == (1,) for x in pieces)
            return are_rows and _equal(torch.cat(pieces, dim=1), whole[key])

        has_keys = all(x.keys() == self.for_packed.keys() for x in (*parts, whole))
        return has_keys and all(map(is_concatenated, whole))


def _could_join(pieces: Sequence[Any], whole: Any) -> bool:
    tensors = [*pieces, whole]
    if not all(isinstance(x, Tensor) and x.ndim for x in tensors):
        return False
    is_alike = len({(x.dtype, x.ndim) for x in tensors}) == 1
    return is_alike and sum(map(len, pieces)) == len(whole)


def _equal(x: Tensor, y: Any) -> bool:
    return isinstance(y, Tensor) and torch.equal(x, y)


def _candidates(pieces: Sequence[Tensor], whole: Tensor) -> list[Pad]:
    """Returns a padding for each side. One corner of a row that was too short is padding."""
    short = next(k for k, x in enumerate(pieces) if x.shape[1:] != longest(pieces))
    row = whole[sum(map(len, pieces[:short]))].flatten()
    return [Pad(row[-1].item()), Pad(row[0].item(), is_left=True)]


def _joined(pieces: Sequence[Tensor], pad: Pad) -> Tensor:
    row = longest(pieces)
    return pad.flipped(
        torch.cat([padded(pad.flipped(x), (len(x), *row), pad.value) for x in pieces])
    )
