import pytest
import torch

from distfuse.ir.errors import KernelError
from distfuse.runtime.backends import emulator, nvrtc
from tests.runtime.backends.probe import either_order, kernel, one_of

OPEN = "if (t == 0) open_mailboxes(boxes, 2); cluster_arrive(); cluster_wait();"


def all_reduce(cluster, threads=64, ctype="int"):
    """In each round, every thread gets the sum of one number from each block of its cluster."""
    body = f"""
    using T = {ctype};
    constexpr int N = {cluster};
    long long* boxes = shared_array<long long>(0, 2);
    T* mail = shared_array<T>(16, 2 * N);
    {OPEN}
    for (int round = 0; round < rounds; ++round) {{
      int box = round % box_count, slot = round % slot_count * N;
      T sum = 0, own = get(in, round * gridDim.x + blockIdx.x);
      if (synchronise) block_barrier();
      if (t == 0) expect_mail(boxes, box, N * sizeof(T));
      if (t < N) send(mail, slot + blockIdx.x % N, own, boxes, box, t);
      await_mail(boxes, box, round / box_count % 2);
      for (int rank = 0; rank < N; ++rank) sum += get(mail, slot + rank);
      put(out, round * gridDim.x * blockDim.x + i, sum);
    }}
    """
    parameters = (
        f"const {ctype}* in, {ctype}* out, int rounds, int slot_count, int box_count, "
        "bool synchronise"
    )
    return kernel(parameters, "PPiii?", body, (threads, 1, 1), 16 + 16 * cluster, cluster)


def check_all_reduce(source, reverse, dtype=torch.int32, slots=2, boxes=2, synchronise=True):
    rounds, clusters = 7, 3
    x = torch.randint(99, (rounds, clusters, source.cluster), dtype=dtype)
    out = torch.empty(rounds, clusters, source.cluster * source.block[0], dtype=dtype)
    launch = emulator.load(source, reverse=reverse)
    launch(clusters * source.cluster, 1, 1, x, out, rounds, slots, boxes, synchronise)
    assert torch.equal(out, x.sum(2, keepdim=True, dtype=dtype).expand_as(out))


SMALL, LARGE = all_reduce(2), all_reduce(8, 256, "double")

# The last thread alone awaits, while its warp is at a shuffle; a barrier tells the others.
RING = kernel(
    "int* out",
    "P",
    f"""
    long long* boxes = shared_array<long long>(0, 2);
    int *mail = shared_array<int>(16, 1), *own = shared_array<int>(20, 1);
    int block = blockIdx.y * gridDim.x + blockIdx.x;
    if (t == 0) put(own, 0, block);
    {OPEN}
    if (t == 0) send(mail, 0, get(own, 0), boxes, 0, (blockIdx.x + 1) % 3);
    if (t == 63) {{ expect_mail(boxes, 0, 4); await_mail(boxes, 0, 0); }}
    shuffle_xor_word(0, 1);
    block_barrier();
    if (t == 5) put(out, block, get(mail, 0));
    """,
    shared_bytes=24,
    cluster=3,
)

# Threads that have returned do not hold up the barrier.
TURNS = kernel(
    "int* turns, int* clock",
    "PP",
    """
    if (t > 0) return;
    for (int half = 0; half < 2; ++half) {
      put(turns, 2 * blockIdx.x + half, get(clock, 0));
      put(clock, 0, get(clock, 0) + 1);
      if (half == 0) { cluster_arrive(); cluster_wait(); }
    }
    """,
    cluster=2,
)


@either_order
@pytest.mark.parametrize(("source", "dtype"), [(SMALL, torch.int32), (LARGE, torch.float64)])
def test_two_slots_and_two_mailboxes_take_turns(source, dtype, reverse):
    check_all_reduce(source, reverse, dtype)


@either_order
@pytest.mark.parametrize("flaw", [{"slots": 1}, {"slots": 1, "boxes": 1}, {"synchronise": False}])
def test_mail_must_not_overwrite_what_may_still_be_read(flaw, reverse):
    with pytest.raises(KernelError, match=r"race on a .*(read there|has not awaited)"):
        check_all_reduce(SMALL, reverse, **flaw)


@either_order
def test_a_barrier_passes_on_what_one_thread_has_awaited(reverse):
    out = torch.empty(4, 3).int()
    emulator.load(RING, reverse=reverse)(6, 2, 1, out)
    assert torch.equal(out, torch.arange(12).view(4, 3).roll(1, 1).int())


@pytest.mark.parametrize(
    ("reverse", "expected"), [(False, [0, 3, 1, 2, 4, 7, 5, 6]), (True, [5, 6, 4, 7, 1, 2, 0, 3])]
)
def test_a_block_runs_as_far_ahead_as_it_can(reverse, expected):
    turns = torch.empty(8).int()
    emulator.load(TURNS, reverse=reverse)(4, 1, 1, turns, torch.tensor(0).int())
    assert turns.tolist() == expected


@pytest.mark.parametrize("source", [SMALL, LARGE, RING, TURNS])
def test_the_correct_kernels_compile_for_a_gpu(source):
    assert nvrtc.compile_cubin(source, "sm_90").image


def test_a_cluster_that_a_gpu_refuses_is_refused():
    with pytest.raises(KernelError, match="its cluster has 9 blocks; a GPU allows 1 to 8"):
        emulator.load(kernel("", "", "", cluster=9))
    with pytest.raises(KernelError, match="clusters of 3 blocks do not divide"):
        emulator.load(RING)(4, 3, 1, torch.empty(12).int())


SEND = "if (t == 0) send(mail, 0, 1, boxes, 0, 1 - rank);"
EXPECT = "if (t == 0) expect_mail(boxes, 0, 4);"
AWAIT = "await_mail(boxes, 0, 0);"
NOT_OPEN = "gate 0 .* before a (cluster )?barrier has shown it open"
NOT_AWAITED = "read .* in a round that this thread has not awaited"
FAULTS = {
    "send before the wait": (
        f"if (t == 0) open_mailboxes(boxes, 2); cluster_arrive(); if (!leads) {SEND}"
        "cluster_wait();",
        f"sends to {NOT_OPEN}",
    ),
    "open after the arrival": (
        f"cluster_arrive(); if (t == 0) open_mailboxes(boxes, 2); cluster_wait(); {SEND}",
        f"sends to {NOT_OPEN}",
    ),
    "await before the opening": (f"if (t == 0) open_mailboxes(boxes, 2); {AWAIT}", NOT_OPEN),
    "send after the exit": (f"{OPEN} if (leads) {SEND}", "rank ., which has exited"),
    "exit after the send": (
        f"{OPEN} if (!leads) {SEND}",
        "exited without awaiting all that is sent",
    ),
    "send outside the cluster": (
        f"{OPEN} send(mail, 0, 1, boxes, 0, 2);",
        "sends to rank 2 in a cluster of 2 blocks",
    ),
    "send past the array": (f"{OPEN} send(mail, 2, 1, boxes, 0, 0);", "out-of-bounds write"),
    "read before the mail": (f"{OPEN} get(mail, 0);", f"uninitialised {NOT_AWAITED}"),
    "read on another's await": (
        f"{OPEN} {EXPECT} {SEND} if (t % 32 == 0) {AWAIT} shuffle_xor_word(0, 1); get(mail, 0);",
        f"race on a {NOT_AWAITED}",
    ),
    "await the wrong parity": (
        f"{OPEN} {SEND} await_mail(boxes, 0, 1); if (leads) get(mail, 0); else {AWAIT}",
        f"race on a {NOT_AWAITED}",
    ),
    "mail over a store": (
        f"if (t == 0) put(mail, 0, 1); {OPEN} {SEND}",
        "race on a write .* of the block of rank . wrote there",
    ),
    "store over a mailbox": (f"{OPEN} put(boxes, 1, 0);", "a gate is open there"),
    "too much mail": (
        f"{OPEN} if (t < 2) send(mail, t, 1, boxes, 0, 1 - rank); block_barrier();"
        f"if (leads) {EXPECT} {AWAIT}",
        "gets 8 bytes, and expects only 4",
    ),
    "too little mail": (
        f"{OPEN} if (t == 0) expect_mail(boxes, 0, 8); {SEND} {AWAIT}",
        "deadlock: awaits round 0 of gate 0 .* 4 of its 8 bytes",
    ),
    "never expected": (f"{OPEN} {SEND} {AWAIT}", "deadlock: .* gets 0 of its 1 arrivals"),
    "expected twice": (f"{OPEN} expect_mail(boxes, 0, 4);", "round 0 .* more than its 1 arrivals"),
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
    long long* boxes = shared_array<long long>(0, 2);
    int *mail = shared_array<int>(16, 2), rank = blockIdx.x % 2;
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
