"""The ops of a ragged all-to-all, in which only the data tells how many rows each rank receives.

    %1 = ReadSplits(%0)                    the host waits for the counts
    %2 = SetRows(%1)                       from here on, `rows` is how many this rank receives
    %4: bf16[rows, 64] = RaggedAllToAll[ep](%3, %1)

All layers share the symbol `rows`, so that they share their kernels. It changes only at a
`SetRows`, which is a fence. `mesh/experts/` builds these ops on the local tensors of one rank.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from distfuse.ir.errors import DistfuseError
from distfuse.ir.expr import Int
from distfuse.ir.guards import DataSize
from distfuse.ir.op import Evaluate, Factors
from distfuse.ir.ops.collectives import AllToAll, Collective, Effect, Fence
from distfuse.ir.ops.fallback import OBJECT
from distfuse.ir.ops.library import Library
from distfuse.ir.shapes import Shape
from distfuse.ir.tensor_type import TensorType

_SIGNIFICANT_BITS = 5  # Few distinct sizes let the allocator reuse its blocks.


class Splits(NamedTuple):
    """How many rows this rank sends to each member of a group, and receives from each."""

    sent: list[int]
    received: list[int]

    def rows(self, size: DataSize, limit: int) -> int:
        """The extent of the buffers for the received rows, which leaves up to a 16th unused."""
        count = max(sum(self.received), int(size.bounds[0]))
        unit = 1 << max(count.bit_length() - _SIGNIFICANT_BITS, 0)
        return min(-(-count // unit) * unit, limit)


# By the memory of the counts, so that a backward pass which gets them as saved need not wait.
_READ = weakref.WeakKeyDictionary[torch.UntypedStorage, Splits]()


@dataclass(frozen=True)
class ReadSplits(Library):
    """Gives the host the `Splits` of the member at `position`, and so waits for the device.

    Its operand has a row for each member, with running counts of what that one sends. The rows for
    member i start at the count in column `columns[i]`.
    """

    columns: tuple[int, ...]
    position: Int
    is_saved: bool  # by a forward pass, which has read the same counts

    def factors(self, *shapes: Shape) -> Factors:
        return Factors(((None, None),), ((None,),))

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (OBJECT,)

    def reference(self, evaluate: Evaluate, *args: torch.Tensor) -> Any:
        storage = args[0].untyped_storage()
        if not (self.is_saved and storage in _READ):
            _READ[storage] = self._read(args[0], evaluate(self.position))
        return _READ[storage]

    def _read(self, counts: torch.Tensor, here: int) -> Splits:
        if counts.is_cuda and torch.cuda.is_current_stream_capturing():
            raise DistfuseError(
                "A CUDA graph cannot hold a ragged all-to-all, whose sizes the host reads. Give "
                "parallelize cuda_graphs=True, which pads it."
            )
        starts = counts.cpu().view(len(self.columns) - 1, -1)[:, [*self.columns]].tolist()
        sent = [end - start for start, end in pairwise(starts[here])]
        return Splits(sent, [row[here + 1] - row[here] for row in starts])

    def __str__(self) -> str:
        return "ReadSplits"


@dataclass(frozen=True)
class SetRows(Fence):
    """Gives `size` the value that its operand, a `Splits`, calls for."""

    size: DataSize

    @property
    def sets_size(self) -> bool:
        return True

    def __str__(self) -> str:
        return f"SetRows[{self.size}]"


@dataclass(frozen=True)
class KeepRows(Effect):
    """Names its operand as a dense tensor before the next `SetRows`, so that it can be returned."""

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands


@dataclass(frozen=True)
class RaggedAllToAll(Collective):
    """Sends consecutive rows to each member, as many as its second operand, a `Splits`, says.

    The result has room for `rows`, and starts with the members' rows in order. If it `returns` what
    an earlier one brought, the splits change places.
    """

    rows: Int
    returns: bool

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(operands[0].dtype, (self.rows, *operands[0].shape[1:])),)


@dataclass(frozen=True)
class PaddedAllToAll(AllToAll):
    """An all-to-all of [members, rows, ...] in which only the first rows of each entry matter.

    Two more operands, on the device, say how many do of each entry that is sent and received. Over
    peer memory the others do not travel, and the result may hold anything in their place.
    """

    def types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[:1]
