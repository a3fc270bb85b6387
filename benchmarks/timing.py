"""Timers that the benchmarks share: device time by CUDA events, host time, and a reference copy."""

import statistics
import time
from collections.abc import Callable

import torch

REPEATS = 15
FLUSH_BYTES = 256 << 20
SLEEP_CYCLES = 2_000_000


class DeviceTimer:
    """Times work on the GPU alone, starting from an empty L2 cache."""

    def __init__(self) -> None:
        self._flush = torch.zeros(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")

    def seconds(
        self, *works: Callable[[], object], lead: int = 1, repeats: int = REPEATS
    ) -> list[float]:
        """Returns each work's median time. Runs are interleaved, so drift affects all alike."""
        for work in works:
            work()
        rounds = [[self._once(work, lead) for work in works] for _ in range(repeats)]
        return [statistics.median(times) for times in zip(*rounds)]

    def _once(self, work: Callable[[], object], lead: int) -> float:
        """The GPU first sleeps about `lead` ms, so that the host's launch time is hidden."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._flush.max()  # a read, which leaves nothing to write back
        torch.cuda._sleep(lead * SLEEP_CYCLES)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def copier(nbytes: int) -> Callable[[], object]:
    """Returns a device copy whose reads and writes add up to `nbytes`."""
    source = torch.randint(256, (nbytes // 32 * 16,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def host_seconds(work: Callable[[], object], calls: int = 500) -> float:
    """Returns the host's time per call. The work must be so small that the GPU keeps up."""
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)
