"""Checks on small results of a GPU, which run on the host once the GPU has got that far.

So the host never waits. The transport runs those that remain when the rank finishes, so that not
even a fault in a program's last call passes unseen.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

Check = Callable[[Tensor], None]  # takes the result on the CPU, and raises if it is wrong


class DeferredChecks:
    """One rank's checks, in the order in which they were added."""

    def __init__(self) -> None:
        self._queue = deque[tuple[torch.cuda.Event, Tensor, Check]]()

    def add(self, result: Tensor, check: Check) -> None:
        """Runs the check now if `result` is on the CPU, and otherwise starts to copy it there."""
        if result.is_cpu:
            check(result)
            return
        copy, copied = result.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record(torch.cuda.current_stream(result.device))
        self._queue.append((copied, copy, check))

    def run_ready(self) -> None:
        """Runs the checks whose results have arrived. No CUDA graph may be under capture."""
        while self._queue and self._queue[0][0].query():
            _, result, check = self._queue.popleft()
            try:
                check(result)
            except BaseException:
                self._queue.clear()  # Later calls built on this one, so they would only repeat it.
                raise

    def run_all(self) -> None:
        """Waits for all results, and runs their checks."""
        for copied, _, _ in self._queue:
            copied.synchronize()
        self.run_ready()
