"""The emulator's `cp.async`: correct kernels run, and each misuse is reported."""

import pytest
import torch

from distfuse.ir.errors import KernelError
from distfuse.runtime.backends import emulator, nvrtc
from tests.runtime.backends.probe import either_order, kernel, one_of

# No barrier: each thread reads and refills only its own copies. The last groups are empty.
PIPELINE = kernel(
    "const int* in, int* out, int steps",
    "PPi",
    """
    int* tile = shared_array<int>(0, 3 * 256);
    int sum = 0;
    for (int step = -2; step < steps; ++step) {
      int ahead = step + 2;
      if (ahead < steps) cp_async(tile, ahead % 3 * 256 + 4 * t, in, ahead * 256 + 4 * t, 16);
      cp_async_commit();
      cp_async_wait<2>();
      for (int k = 0; k < 4 && step >= 0; ++k) sum += get(tile, step % 3 * 256 + 4 * t + k);
    }
    put(out, t, sum);
    """,
    shared_bytes=3072,
)

PAD_AND_FLIP = kernel(
    "const int* in, int* out, int n",
    "PPi",
    """
    int* tile = shared_array<int>(0, 256);
    int left = n - 4 * t;
    cp_async(tile, 4 * t, in, 4 * t, left < 0 ? 0 : left < 4 ? 4 * left : 16);
    cp_async_commit();
    cp_async_wait<0>();
    block_barrier();
    for (int k = t; k < 256; k += 64) put(out, k, get(tile, 255 - k));
    """,
    shared_bytes=1024,
)

REALIGN = kernel(
    "const char* bytes, unsigned* out",
    "PP",
    "put(out, t, t ? funnel_shift(0x33221100, 0x77665544, 8 * (t - 1)) : misalignment(bytes));",
    block=(6, 1, 1),
)


@either_order
@pytest.mark.parametrize("steps", [1, 7])
def test_a_pipeline_of_copies_needs_no_barrier(steps, reverse):
    x, out = torch.randint(99, (steps, 64, 4)).int(), torch.empty(64).int()
    emulator.load(PIPELINE, reverse=reverse)(2, 1, 1, x, out, steps)
    assert torch.equal(out, x.sum((0, 2)).int())


@either_order
@pytest.mark.parametrize("n", [0, 101, 256])
def test_a_short_copy_reads_only_its_bytes_and_fills_up_with_zeros(n, reverse):
    x, out = torch.arange(1, n + 1).int(), torch.empty(256).int()
    emulator.load(PAD_AND_FLIP, reverse=reverse)(1, 1, 1, x, out, n)
    assert out.flip(0).tolist() == x.tolist() + [0] * (256 - n)


def test_misalignment_and_funnel_shift():
    out = torch.empty(6).int()
    emulator.load(REALIGN)(1, 1, 1, torch.empty(32, dtype=torch.int8)[21:], out)
    assert out.tolist() == [5, 0x33221100, 0x44332211, 0x55443322, 0x66554433, 0x33221100]


@pytest.mark.parametrize("source", [PIPELINE, PAD_AND_FLIP, REALIGN])
def test_the_correct_kernels_compile_for_a_gpu(source):
    assert nvrtc.compile_cubin(source, "sm_90").image


COPY = "cp_async(tile, 4 * t, in, 0, 16);"
LAND = "cp_async_commit(); cp_async_wait<0>();"
IN_FLIGHT = "has started a cp.async to there, and not waited for it"
FAULTS = {
    "read in flight": (f"{COPY} cp_async_commit(); get(tile, 4 * t);", f"a read .* {IN_FLIGHT}"),
    "store in flight": (f"{COPY} put(tile, 4 * t + 3, 1);", f"a write .* {IN_FLIGHT}"),
    "copy in flight": (COPY + COPY, f"a write .* {IN_FLIGHT}"),
    "barrier for a wait": (f"{COPY} cp_async_commit(); block_barrier(); get(tile, 0);", IN_FLIGHT),
    "no commit": (f"{COPY} cp_async_wait<0>(); get(tile, 4 * t);", IN_FLIGHT),
    "pending group": (
        f"{COPY} cp_async_commit(); cp_async_wait<1>(); get(tile, 4 * t);",
        IN_FLIGHT,
    ),
    "barrier before the wait": (
        f"{COPY} block_barrier(); {LAND} shuffle_xor_word(0, 1); get(tile, 4 * (t ^ 1));",
        "race on a read .* wrote there, with no barrier or mbarrier between",
    ),
    "refill under a reader": (
        f"{COPY} {LAND} block_barrier(); get(tile, 4 * (t ^ 1)); shuffle_xor_word(0, 1); {COPY}",
        "race on a write .* read there, with no barrier or mbarrier between",
    ),
    "past the source": ("cp_async(tile, 4 * t, in, 4, 12);", "out-of-bounds read of 12 bytes"),
    "past the tile": ("cp_async(tile, 256, in, 0, 0);", "out-of-bounds write of 16 bytes"),
    "misaligned source": ("cp_async(tile, 4 * t, in, 1, 4);", "misaligned read"),
    "misaligned tile": ("cp_async(tile, 2, in, 0, 4);", "misaligned write"),
    "too many bytes": ("cp_async(tile, 4 * t, in, 0, 20);", "0 to 16 bytes, not 20"),
    "from shared memory": ("cp_async(tile, 0, tile, 4, 16);", "must be in global memory"),
    "to global memory": ("cp_async(in, 0, in, 0, 16);", "must be in shared memory"),
}
FAULTY = kernel(
    "int* in, int fault",
    "Pi",
    "int* tile = shared_array<int>(0, 256);\n" + one_of(FAULTS),
    shared_bytes=1024,
)


@either_order
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_and_the_next_launch_is_unharmed(fault, reverse):
    with pytest.raises(KernelError, match=FAULTS[fault][1]):
        emulator.load(FAULTY, reverse=reverse)(1, 1, 1, torch.ones(6).int(), [*FAULTS].index(fault))
    test_a_pipeline_of_copies_needs_no_barrier(7, reverse)
