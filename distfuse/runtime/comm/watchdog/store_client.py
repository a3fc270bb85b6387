"""The watchdog's client of the TCP store that rank 0 serves.

It offers each rank a message queue, votes that all ranks of a call take part in, and a record of
the ranks that have left. The store holds only a few keys for each rank.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist

from distfuse.runtime.comm.watchdog.in_flight import Counts

_LEFT = 1 << 32  # a poll's counter holds its votes below this, and the voters that have left above
_HOST = 0  # the rank that serves the store
_PREFIX = "w"  # short, since each message carries it three times
_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits


class StoreLost(RuntimeError):
    def __init__(self) -> None:
        super().__init__(f"rank {_HOST}, through which the ranks find each other, has gone.")


class StoreClient:
    """This rank's connections to the store. Any thread may use them, and only `receive` blocks."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        # A connection of its own, which no blocking call of the program's can hold up.
        self._store = cast(Any, dist.PrefixStore(_PREFIX, store.clone()))
        # And one on which the inbox is awaited, so that an idle rank sends nothing.
        self._inbox = cast(Any, dist.PrefixStore(_PREFIX, store.clone()))
        self._inbox.set_timeout(_LONGEST_WAIT)
        self.rank, self.size = rank, size
        self.is_lost = False
        self._do(self._store.append, "departed", "")  # reading a missing key would block

    def backoff(self) -> Iterator[float]:
        """Yields the time waited so far, ever less often: one store serves all ranks' polling."""
        start = time.monotonic()
        while True:
            yield (waited := time.monotonic() - start)
            time.sleep(min(0.0001 + waited / 16, 0.25))

    def share_address(self, address: object) -> None:
        self._do(self._store.set, f"address/{self.rank}", json.dumps(address))

    def addresses(self, ranks: Sequence[int]) -> list[Any]:
        keys = [f"address/{rank}" for rank in ranks]
        return [json.loads(text) for text in self._do(self._store.multi_get, keys)]

    def send(self, ranks: Iterable[int], message: Sequence[object]) -> None:
        """Sends to each of `ranks` but this one. A message's first entry says what kind it is."""
        self._push((rank for rank in ranks if rank != self.rank), message)

    def send_to_self(self, message: Sequence[object]) -> None:
        """Queues a message for this rank, behind all that the store has received so far."""
        self._push([self.rank], message)

    def _push(self, ranks: Iterable[int], message: Sequence[object]) -> None:
        text = json.dumps(message, separators=(",", ":"))
        for rank in ranks:
            self._do(self._store.queue_push, str(rank), text)

    def receive(self) -> list[Any]:
        """Waits for the next message to this rank."""

        def pop() -> bytes:
            while True:
                with contextlib.suppress(dist.DistStoreError):  # a time-out
                    return bytes(self._inbox.queue_pop(str(self.rank)))

        return list(json.loads(self._do(pop)))

    def set_once(self, key: str, text: str) -> str:
        """Sets `key` unless another rank has, and returns the value that it has now."""
        return str(self._do(self._store.compare_set, key, "", text).decode())

    def vote(self, poll: str) -> None:
        """Vote, without waiting for the result."""
        self._add(poll, 1 + _LEFT)

    def vote_and_wait(self, poll: str, voters: int) -> Iterator[float]:
        """Vote, and yield the time waited until all have. The last to leave clears the poll."""
        self._add(poll, 1)
        for waited in self.backoff():
            left, votes = divmod(self._add(poll, 0), _LEFT)
            # The host goes last, since it might take the store with it at once.
            if votes == voters and (self.rank != _HOST or left == voters - 1):
                break
            yield waited
        if self._add(poll, _LEFT) // _LEFT == voters:
            for key in (poll, f"{poll}/first"):
                self._do(self._store.delete_key, key)

    def share_report(self, counts: Counts, doing: str) -> None:
        self._do(self._store.set, f"report/{self.rank}", json.dumps([counts, doing]))

    def report(self, rank: int) -> tuple[Counts, str] | None:
        key = f"report/{rank}"
        if not self._do(self._store.check, [key]):
            return None
        counts, doing = json.loads(self._do(self._store.get, key))
        return counts, doing

    def record_departure(self, rank: int, counts: Counts | None) -> None:
        """Records a rank's final counts, or None if it died. Only the first record holds."""
        text = json.dumps([self.rank, counts])
        if self.set_once(f"fate/{rank}", text) == text:
            self._do(self._store.append, "departed", f"{rank} ")
            self._add("departures", 1)
            if counts is None:
                self._add("all clear", 1)
                self._add("hang-ups", 1)

    def departed(self) -> set[int]:
        return set(map(int, self._do(self._store.get, "departed").split()))

    def final_counts(self, rank: int) -> Counts | None:
        counts: Counts | None = json.loads(self._do(self._store.get, f"fate/{rank}"))[1]
        return counts

    def have_all_departed(self) -> bool:
        return self._add("departures", 0) == self.size

    def await_all_clear(self, seconds: float) -> None:
        """Waits until every rank, like this one, has found the others' final digests right."""
        self._add("all clear", 1)
        for waited in self.backoff():
            if self._add("all clear", 0) == self.size or waited > seconds:
                break

    def hang_up(self, seconds: float) -> None:
        """Ends this rank's use of the store. Rank 0 serves it until the others have done so too."""
        self._add("hang-ups", 1)
        for waited in self.backoff() if self.rank == _HOST else ():
            if self._add("hang-ups", 0) == self.size or waited > seconds:
                break
        self.is_lost = True

    def _add(self, key: str, amount: int) -> int:
        return int(self._do(self._store.add, key, amount))

    def _do(self, operation: Callable[..., Any], *arguments: object) -> Any:
        if self.is_lost:  # every further attempt would log a stack trace
            raise StoreLost
        try:
            return operation(*arguments)
        except dist.DistError as error:
            self.is_lost = True
            raise StoreLost from error
