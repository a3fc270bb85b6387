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

    def seconds(
        self, *works: Callable[[], object], lead: int = 1, repeats: int = REPEATS
    ) -> list[float]:
        """The median of each one's runs. They take turns, so that drift falls on all alike."""
        for work in works:
            work()
        rounds = [[self._once(work, lead) for work in works] for _ in range(repeats)]
        return [statistics.median(times) for times in zip(*rounds)]

    def _once(self, work: Callable[[], object], lead: int) -> float:
        """The host gets a start of about `lead` milliseconds."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._flush.max()  # a read, which leaves nothing to write back
        torch.cuda._sleep(lead * SLEEP_CYCLES)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def copier(nbytes: int) -> Callable[[], object]:
    """A copy that reads and writes `nbytes` in all."""
    source = torch.randint(256, (nbytes // 32 * 16,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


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
