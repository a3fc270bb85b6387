"""`MeshLoader`: gives every rank the same global batches, of which it loads only its own rows.

The batches are those that one process would make, so a short last one has each sample once. Of the
ranks that share rows, such as a tensor-parallel group, the first loads them and sends them to the
others. So they agree, whatever the dataset and the collator draw.

The mesh's first rank loads and broadcasts whole batches instead if the dataset is a stream, or if
the collator's parts cannot be joined (padding.py).
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import TrainingArguments
from transformers.trainer_utils import has_length

from distfuse.huggingface.trainer import messages
from distfuse.huggingface.trainer.padding import Batch, Pad, Padding, TensorType, longest
from distfuse.ir.guards import current
from distfuse.ir.placement import Sharding
from distfuse.mesh.shards import span
from distfuse.pytorch.stand_ins import eager
from distfuse.pytorch.stand_ins import tensor as stand_ins
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.tensor.distributed_tensor import from_local, with_local

_WHAT = "the Trainer's next batch"
_Job = tuple[int, list[int]]  # a seed, and the samples to collate
_Step = tuple[Batch, int, bool]  # a batch, its number of samples, and whether it ends the epoch


class Position(NamedTuple):
    """A place in the training data, which means the same on any mesh and with any batch size."""

    epoch: int = 0
    sample: int = 0


class MeshLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """`rows` shards a vector as the batch's rows are sharded. `batch_size` is the global one."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        sampler: Any,
        batch_size: int,
        rows: Sharding,
        padding: Padding,
        args: TrainingArguments,
    ) -> None:
        self.dataset, self.sampler, self.batch_size = dataset, sampler, batch_size
        self.is_sized = has_length(dataset)
        self.position = Position()  # of the next batch to train on
        self._epoch, self._is_tracked = 0, False  # of the next pass
        self.gradient_state = GradientState()  # through which accelerate sees the last batch
        self._rows, self._mesh, self._args = rows, rows.mesh, args
        self._rank, self._samples = Communicator.instance().rank(), _Collating(dataset, collate)
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in self._mesh.ranks:
            place = tuple(self._mesh.coordinates(rank)[axis] for axis in rows.axes_on(0))
            groups.setdefault(place, []).append(rank)
        self._readers = [groups[place][0] for place in sorted(groups)]  # in the order of the rows
        self._peers = next((*ranks,) for ranks in groups.values() if self._rank in ranks)
        self._padding = padding if len(groups) > 1 else None  # None: the first rank loads it all

        self._jobs, self._generator = _Jobs(), torch.Generator()
        source: dict[str, Any] = {"dataset": self._samples, "sampler": self._jobs}
        source |= {"batch_size": None, "collate_fn": _unchanged}
        if isinstance(dataset, IterableDataset):
            source = {"dataset": dataset, "collate_fn": self._samples.counted}
            source |= {"batch_size": batch_size, "drop_last": args.dataloader_drop_last}
        self._loader = DataLoader(
            **source,
            generator=self._generator,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            persistent_workers=args.dataloader_persistent_workers,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            prefetch_factor=args.dataloader_prefetch_factor,
        )

    def __len__(self) -> int:
        return len(self.starts(0))

    def starts(self, sample: int) -> range:
        """Returns where each batch starts, in the part of an epoch from that sample on."""
        total = len(self.dataset if self.sampler is None else self.sampler)
        dropped = self.batch_size - 1 if self._args.dataloader_drop_last else 0
        return range(sample, total - dropped, self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def track(self, epoch: int) -> None:
        """Makes the next pass start at `position`, if that is in this epoch, and advance it.

        Any other pass, such as a callback's look at the first batch, takes nothing from training.
        """
        self._is_tracked = True
        if epoch != self.position.epoch:
            self.position = Position(epoch)

    def __iter__(self) -> Iterator[Batch]:
        is_tracked, self._is_tracked = self._is_tracked, False
        epoch, sample = self.position if is_tracked else (self._epoch, 0)
        for x in (self.sampler, self.dataset):
            if hasattr(x, "set_epoch"):
                x.set_epoch(epoch)
        self._generator.manual_seed(self._seed(epoch))
        load = self._streamed if isinstance(self.dataset, IterableDataset) else self._indexed
        self.begin()
        try:
            for batch, count, self.end_of_dataloader in load(epoch, sample):
                sample, self.remainder = sample + count, count % self.batch_size
                after = Position(epoch + 1) if self.end_of_dataloader else Position(epoch, sample)
                self._epoch = after.epoch
                if is_tracked:
                    self.position = after
                yield batch
        finally:
            self.end()

    def _seed(self, *place: int) -> int:
        seed = self._args.seed if self._args.data_seed is None else self._args.data_seed
        return int(np.random.SeedSequence([seed, len(place), *place]).generate_state(1)[0])

    def _indexed(self, epoch: int, sample: int) -> Iterator[_Step]:
        order, starts = None, self.starts(sample)
        if self._rank == self._mesh.ranks[0]:
            with _seeded(self._seed(epoch)):
                samples = range(len(self.dataset)) if self.sampler is None else self.sampler
                order = np.array([*itertools.islice(samples, len(samples))])
        order = messages.from_first(order, self._mesh, "the order of the Trainer's samples")

        def job(start: int, reader: int | None) -> _Job:
            """Returns one reader's part of a batch, or without one the whole."""
            count = min(self.batch_size, len(order) - start)
            skipped, count = (0, count) if reader is None else self._span(count, reader)
            return self._seed(epoch, start + skipped), order[start + skipped :][:count].tolist()

        def load(starts: range) -> Iterator[Batch | None]:
            if self._rank not in (self._readers if self._padding else self._mesh.ranks[:1]):
                return itertools.repeat(None)
            reader = self._rank if self._padding else None
            self._jobs.pending = (job(start, reader) for start in starts)
            return iter(self._loader)

        loaded = load(starts)
        for k, start in enumerate(starts):
            count = min(self.batch_size, len(order) - start)
            batch = None
            if self._padding:
                batch = self._joined(next(loaded), count, functools.partial(job, start))
                if batch is None:
                    self._padding = None
                    loaded = load(starts[k:])
            if batch is None:
                batch, _ = self._broadcast(next(loaded))
            yield batch, count, start == starts[-1]

    def _span(self, count: int, rank: int) -> tuple[int, int]:
        coordinates = self._mesh.coordinates(rank)
        start, length = span(self._mesh, (count,), self._rows.placements, 0, coordinates)
        return current(start), current(length)

    def _joined(
        self, own: Batch | None, count: int, job: Callable[[int | None], _Job]
    ) -> Batch | None:
        """Returns the global batch of the readers' parts, or None if they cannot be joined."""
        described = messages.from_all(_described(own), self._mesh, _WHAT)
        readers = [rank for rank in self._readers if described[rank] is not None]
        parts = [described[rank] for rank in readers]
        counts = [self._span(count, rank)[1] for rank in readers]
        padding = self._padding
        assert padding is not None
        if padding.unknown(parts, counts):
            if self._rank == self._mesh.ranks[0] and len(parts) > 1:
                seed, samples = job(None)
                jobs = [*map(job, readers), (seed, samples), (seed ^ 1, samples)]
                *collated, whole, again = (self._samples[x] or {} for x in jobs)
                padding.learn(collated, whole, again)
            padding = self._padding = messages.from_first(
                padding, self._mesh, "a collator's padding"
            )
        if keys := padding.unknown(parts, counts):
            if self._rank == self._mesh.ranks[0] and len(parts) > 1:
                warnings.warn(
                    "The first rank will load whole batches, since padding each rank's own rows "
                    f"would not give the collator's {', '.join(keys)}.",
                    stacklevel=1,
                )
            return None

        batch = dict(parts[0])
        for key, first in batch.items():
            if isinstance(first, TensorType):
                row = longest([part[key] for part in parts])
                part = described[self._peers[0]] or {key: first._replace(shape=(0, *row))}
                local = self._received(own and own[key], part[key], self._peers)
                shape = None if padding.is_packed else (count, *row)
                batch[key] = self._global(local, shape, padding.pads.get(key) or Pad(0))
        return batch

    def _global(self, local: Tensor, shape: Sequence[int] | None, pad: Pad) -> Any:
        """Returns a tensor of the global shape, which is gathered only if a script reads it."""
        sharding = Sharding(self._mesh, self._rows.placements, local.ndim)
        x = from_local(pad.flipped(local), sharding, shape, pad=pad.value)
        x = with_local(x, pad.flipped(x.local))
        return stand_ins.of(eager.result(x, tuple(range(local.ndim))))

    def _received(self, own: Any, kind: TensorType, ranks: tuple[int, ...]) -> Tensor:
        """Returns the tensor of the first of the `ranks`, on this one's device."""
        device = self._args.device
        if own is None:
            x = torch.empty(kind.shape, dtype=kind.dtype, device=device)
        else:
            x = own.contiguous().to(device, non_blocking=True)
        if x.numel():
            (group,) = Communicator.instance().groups([ranks], device)
            group.broadcast(x, ranks[0], _WHAT).wait()
        return x

    def _broadcast(self, own: Batch | None, note: Any = None) -> tuple[Batch, Any]:
        """Returns the first rank's batch and note."""
        described, note = messages.from_first((_described(own), note), self._mesh, _WHAT)
        batch = described or {}
        for key, x in batch.items():
            if isinstance(x, TensorType):
                batch[key] = self._received(own and own[key], x, self._mesh.ranks)
        return batch, note

    def _streamed(self, epoch: int, sample: int) -> Iterator[_Step]:
        stream = self._stream(epoch, sample) if self._rank == self._mesh.ranks[0] else iter(())
        ahead = next(stream, None)
        while True:
            (own, count), ahead = ahead or (None, 0), next(stream, None)
            batch, (count, is_last) = self._broadcast(own, (count, ahead is None))
            if count:
                yield batch, count, is_last
            if is_last:
                return

    def _stream(self, epoch: int, sample: int) -> Iterator[tuple[Batch, int]]:
        """Reads the stream from its start, and yields the batches from that sample on."""
        with _seeded(self._seed(epoch)):
            batches, start = iter(self._loader), 0
        while True:
            with _seeded(self._seed(epoch, start)):
                batch, count = next(batches, ({}, 0))
            if not count:
                return
            skipped, start = max(sample - start, 0), start + count
            if skipped >= count:
                continue
            if skipped:  # The run has resumed with another batch size.
                rows = {k: x for k, x in batch.items() if isinstance(x, Tensor) and x.ndim}
                if all(len(x) == count for x in rows.values()):
                    batch |= {key: x[skipped:] for key, x in rows.items()}
            yield batch, count - skipped


@dataclass
class _Collating(Dataset[Batch | None]):
    """Turns a job into a batch, in the main process or in a worker."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, job: _Job) -> Batch | None:
        seed, indices = job
        if not indices:
            return None
        with _seeded(seed):
            fetch = getattr(self.dataset, "__getitems__", None)
            return dict(
                self.collate(fetch(indices) if fetch else [self.dataset[k] for k in indices])
            )

    def counted(self, samples: list[Any]) -> tuple[Batch, int]:
        return dict(self.collate(samples)), len(samples)


class _Jobs:
    """A sampler whose items can be replaced, so that persistent workers outlive an epoch."""

    pending: Iterable[_Job] = ()

    def __iter__(self) -> Iterator[_Job]:
        return iter(self.pending)


def _unchanged(x: Any) -> Any:
    return x


def _described(batch: Batch | None) -> Batch | None:
    if batch is None:
        return None
    return {
        key: TensorType(tuple(x.shape), x.dtype) if isinstance(x, Tensor) else x
        for key, x in batch.items()
    }


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the host's generators, and restores them so that they stay in step between ranks."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
