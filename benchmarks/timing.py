"""How the benchmarks measure."""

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

    def seconds(self, work: Callable[[], object], lead: int = 1) -> float:
        """The median of several runs. The host gets a start of about `lead` milliseconds."""
        work()
        times = []
        for _ in range(REPEATS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._flush.max()  # a read, which leaves nothing to write back
            torch.cuda._sleep(lead * SLEEP_CYCLES)
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return statistics.median(times)

    def copy_seconds(self, nbytes: int) -> float:
        """Of a copy that reads and writes `nbytes` in all."""
        source = torch.randint(256, (nbytes // 32 * 16,), dtype=torch.uint8, device="cuda")
        target = torch.empty_like(source)
        return self.seconds(lambda: target.copy_(source))


def host_seconds(work: Callable[[], object], calls: int = 500) -> float:
    """The host's time for one call of work so small that the GPU keeps up."""
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)
