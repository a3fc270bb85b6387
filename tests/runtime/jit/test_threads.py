"""One definition, executed by many threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import assert_matches, define, widened

THREADS = 8


def block(t, x, weight):
    """It needs kernels, a library call, and a reduction that is split in two."""
    y = t.tanh(t.matmul(x, weight) * 0.1)
    return y - t.sum(y, [1], True), t.sum(y * y, [0]) * 0.01


@pytest.mark.usefixtures("empty_cache", "hasty_threads")
def test_eight_threads_on_two_streams(device):
    """The threads also plan at once. Each has its own data, and stays with a shape for a while."""
    is_gpu = device.type == "cuda"
    streams = [torch.cuda.Stream() if is_gpu else None for _ in range(2)]
    weight, start = torch.randn(16, 24, device=device), threading.Barrier(THREADS)
    lengths = [3, 40, 5000] if is_gpu else [3, 40]
    inputs = [[torch.randn(n, 16, device=device) for n in lengths] for _ in range(THREADS)]
    fd = define(block, [inputs[0][0], weight])
    if is_gpu:
        torch.cuda.synchronize()

    def run(thread):
        start.wait()
        with torch.cuda.stream(streams[thread % 2]):
            calls = (x for x in inputs[thread] for _ in range(100 if is_gpu else 3))
            return [(x, [y.cpu() for y in fd.execute([x, weight])]) for x in calls]

    with ThreadPoolExecutor(THREADS) as pool:
        for calls in pool.map(run, range(THREADS)):
            expected = {x: block(torch, widened(x), widened(weight)) for x in dict(calls)}
            for x, results in calls:
                assert_matches(results, expected[x], scale=1)
