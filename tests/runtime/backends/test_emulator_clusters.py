"""The emulator's clusters and DSMEM: correct kernels run, and each misuse is reported."""

import pytest
import torch

from distfuse.ir.errors import KernelError
from distfuse.runtime.backends import emulator, nvrtc
from tests.runtime.backends.probe import either_order, kernel, one_of

INIT = "if (t == 0) dsmem_mbarrier_init(mbarriers, 2); cluster_arrive(); cluster_wait();"


def all_reduce(cluster, threads=64, ctype="int"):
    """In each step, every thread gets the sum of one number from each block of its cluster."""
    body = f"""
    using T = {ctype};
    constexpr int N = {cluster};
    long long* mbarriers = shared_array<long long>(0, 2);
    T* received = shared_array<T>(16, 2 * N);
    {INIT}
    for (int step = 0; step < steps; ++step) {{
      int which = step % mbarrier_count, buffer = step % buffer_count * N;
      T sum = 0, own = get(in, step * gridDim.x + blockIdx.x);
      if (synchronise) block_barrier();
      if (t == 0) mbarrier_arrive_expect_tx(mbarriers, which, N * sizeof(T));
      if (t < N) dsmem_store(received, buffer + blockIdx.x % N, own, mbarriers, which, t);
      dsmem_mbarrier_wait(mbarriers, which, step / mbarrier_count % 2);
      for (int rank = 0; rank < N; ++rank) sum += get(received, buffer + rank);
      put(out, step * gridDim.x * blockDim.x + i, sum);
    }}
    """
    parameters = (
        f"const {ctype}* in, {ctype}* out, int steps, int buffer_count, int mbarrier_count, "
        "bool synchronise"
    )
    return kernel(parameters, "PPiii?", body, (threads, 1, 1), 16 + 16 * cluster, cluster)


def check_all_reduce(source, reverse, dtype=torch.int32, buffers=2, mbarriers=2, synchronise=True):
    steps, clusters = 7, 3
    x = torch.randint(99, (steps, clusters, source.cluster), dtype=dtype)
    out = torch.empty(steps, clusters, source.cluster * source.block[0], dtype=dtype)
    launch = emulator.load(source, reverse=reverse)
    launch(clusters * source.cluster, 1, 1, x, out, steps, buffers, mbarriers, synchronise)
    assert torch.equal(out, x.sum(2, keepdim=True, dtype=dtype).expand_as(out))


SMALL, LARGE = all_reduce(2), all_reduce(8, 256, "double")

# The last thread alone waits, while its warp is at a shuffle; a barrier tells the others.
RING = kernel(
    "int* out",
    "P",
    f"""
    long long* mbarriers = shared_array<long long>(0, 2);
    int *received = shared_array<int>(16, 1), *own = shared_array<int>(20, 1);
    int block = blockIdx.y * gridDim.x + blockIdx.x;
    if (t == 0) put(own, 0, block);
    {INIT}
    if (t == 0) dsmem_store(received, 0, get(own, 0), mbarriers, 0, (blockIdx.x + 1) % 3);
    if (t == 63) {{ mbarrier_arrive_expect_tx(mbarriers, 0, 4);
                    dsmem_mbarrier_wait(mbarriers, 0, 0); }}
    shuffle_xor_word(0, 1);
    block_barrier();
    if (t == 5) put(out, block, get(received, 0));
    """,
    shared_bytes=24,
    cluster=3,
)

# Threads that have returned do not hold up the barrier.
RUN_ORDER = kernel(
    "int* order, int* clock",
    "PP",
    """
    if (t > 0) return;
    for (int half = 0; half < 2; ++half) {
      put(order, 2 * blockIdx.x + half, get(clock, 0));
      put(clock, 0, get(clock, 0) + 1);
      if (half == 0) { cluster_arrive(); cluster_wait(); }
    }
    """,
    cluster=2,
)


@either_order
@pytest.mark.parametrize(("source", "dtype"), [(SMALL, torch.int32), (LARGE, torch.float64)])
def test_double_buffered_dsmem_reductions(source, dtype, reverse):
    check_all_reduce(source, reverse, dtype)


@either_order
@pytest.mark.parametrize(
    "flaw", [{"buffers": 1}, {"buffers": 1, "mbarriers": 1}, {"synchronise": False}]
)
def test_a_dsmem_store_must_not_overwrite_what_may_still_be_read(flaw, reverse):
    with pytest.raises(KernelError, match=r"race on a .*(read there|has not waited for)"):
        check_all_reduce(SMALL, reverse, **flaw)


@either_order
def test_a_barrier_passes_on_what_one_thread_has_waited_for(reverse):
    out = torch.empty(4, 3).int()
    emulator.load(RING, reverse=reverse)(6, 2, 1, out)
    assert torch.equal(out, torch.arange(12).view(4, 3).roll(1, 1).int())


@pytest.mark.parametrize(
    ("reverse", "expected"), [(False, [0, 3, 1, 2, 4, 7, 5, 6]), (True, [5, 6, 4, 7, 1, 2, 0, 3])]
)
def test_a_block_runs_as_far_ahead_as_it_can(reverse, expected):
    order = torch.empty(8).int()
    emulator.load(RUN_ORDER, reverse=reverse)(4, 1, 1, order, torch.tensor(0).int())
    assert order.tolist() == expected


@pytest.mark.parametrize("source", [SMALL, LARGE, RING, RUN_ORDER])
def test_the_correct_kernels_compile_for_a_gpu(source):
    assert nvrtc.compile_cubin(source, "sm_90").image


def test_a_cluster_that_a_gpu_refuses_is_refused():
    with pytest.raises(KernelError, match="its cluster has 9 blocks; a GPU allows 1 to 8"):
        emulator.load(kernel("", "", "", cluster=9))
    with pytest.raises(KernelError, match="clusters of 3 blocks do not divide"):
        emulator.load(RING)(4, 3, 1, torch.empty(12).int())


SEND = "if (t == 0) dsmem_store(received, 0, 1, mbarriers, 0, 1 - rank);"
EXPECT = "if (t == 0) mbarrier_arrive_expect_tx(mbarriers, 0, 4);"
WAIT = "dsmem_mbarrier_wait(mbarriers, 0, 0);"
NOT_INITIALISED = "mbarrier 0 .* before a (cluster )?barrier has made its init visible"
NOT_WAITED_FOR = "read .* in a phase that this thread has not waited for"
FAULTS = {
    "send before the wait": (
        f"if (t == 0) dsmem_mbarrier_init(mbarriers, 2); cluster_arrive(); if (!leads) {SEND}"
        "cluster_wait();",
        f"sends to {NOT_INITIALISED}",
    ),
    "init after the arrival": (
        f"cluster_arrive(); if (t == 0) dsmem_mbarrier_init(mbarriers, 2); cluster_wait(); {SEND}",
        f"sends to {NOT_INITIALISED}",
    ),
    "wait before the init": (
        f"if (t == 0) dsmem_mbarrier_init(mbarriers, 2); {WAIT}",
        NOT_INITIALISED,
    ),
    "send after the exit": (f"{INIT} if (leads) {SEND}", "rank ., which has exited"),
    "exit after the send": (
        f"{INIT} if (!leads) {SEND}",
        "exited without waiting for all that is sent",
    ),
    "send outside the cluster": (
        f"{INIT} dsmem_store(received, 0, 1, mbarriers, 0, 2);",
        "sends to rank 2 in a cluster of 2 blocks",
    ),
    "send past the array": (
        f"{INIT} dsmem_store(received, 2, 1, mbarriers, 0, 0);",
        "out-of-bounds write",
    ),
    "read before the data": (f"{INIT} get(received, 0);", f"uninitialised {NOT_WAITED_FOR}"),
    "read on another's wait": (
        f"{INIT} {EXPECT} {SEND} if (t % 32 == 0) {WAIT} shuffle_xor_word(0, 1); get(received, 0);",
        f"race on a {NOT_WAITED_FOR}",
    ),
    "wait on the wrong parity": (
        f"{INIT} {SEND} dsmem_mbarrier_wait(mbarriers, 0, 1);"
        f"if (leads) get(received, 0); else {WAIT}",
        f"race on a {NOT_WAITED_FOR}",
    ),
    "DSMEM store over a local store": (
        f"if (t == 0) put(received, 0, 1); {INIT} {SEND}",
        "race on a write .* of the block of rank . wrote there",
    ),
    "store over an mbarrier": (f"{INIT} put(mbarriers, 1, 0);", "an mbarrier lives there"),
    "too many bytes": (
        f"{INIT} if (t < 2) dsmem_store(received, t, 1, mbarriers, 0, 1 - rank); block_barrier();"
        f"if (leads) {EXPECT} {WAIT}",
        "gets 8 bytes, and expects only 4",
    ),
    "too few bytes": (
        f"{INIT} if (t == 0) mbarrier_arrive_expect_tx(mbarriers, 0, 8); {SEND} {WAIT}",
        "deadlock: waits on phase 0 of mbarrier 0 .* 4 of its 8 bytes",
    ),
    "never expected": (f"{INIT} {SEND} {WAIT}", "deadlock: .* gets 0 of its 1 arrivals"),
    "expected twice": (
        f"{INIT} mbarrier_arrive_expect_tx(mbarriers, 0, 4);",
        "phase 0 .* more than its 1 arrivals",
    ),
    "crossed barriers": (
        "if (t == 0) { cluster_arrive(); cluster_wait(); } block_barrier();",
        "deadlock: waits at a cluster barrier that 126 threads never reach",
    ),
    "wait without arriving": ("cluster_wait();", "a cluster_wait with no cluster_arrive"),
    "arrive twice": ("cluster_arrive(); cluster_arrive();", "a second cluster_arrive"),
}
FAULTY = kernel(
    "int fault, int first",
    "ii",
    """
    long long* mbarriers = shared_array<long long>(0, 2);
    int *received = shared_array<int>(16, 2), rank = blockIdx.x % 2;
    bool leads = rank == first;  // it starts first, and so passes the cluster barrier last
    """
    + one_of(FAULTS),
    shared_bytes=24,
    cluster=2,
)


@either_order
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_and_the_next_launch_is_unharmed(fault, reverse):
    with pytest.raises(KernelError, match=FAULTS[fault][1]):
        emulator.load(FAULTY, reverse=reverse)(2, 1, 1, [*FAULTS].index(fault), int(reverse))
    check_all_reduce(SMALL, reverse)
