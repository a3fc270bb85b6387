"""The emulator's mbarriers and TMA: correct kernels run, and each misuse is reported."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from distfuse.codegen.source import TmaTile
from distfuse.ir.errors import KernelError
from distfuse.runtime.backends import emulator, nvrtc
from tests.runtime.backends.probe import either_order, kernel, one_of

UNORDERED = "race on a .*(has not waited for|no barrier or mbarrier between)"
NOT_WAITED_FOR = "(race on a|uninitialised) read .* has not waited for"
TOO_SOON = "nothing shows that the previous phase has completed"

PIPELINE_FLAWS = {
    "none": None,
    "no wait for the full mbarrier": NOT_WAITED_FOR,
    "no wait for the empty mbarrier": "phase 0 of mbarrier 0 .* gets more than its 1 arrivals",
    "release before reading": UNORDERED,
    "release for lanes that still read": UNORDERED,
    "no release": "deadlock: waits on phase 0 of mbarrier 0",
    "exit before the last release": "has exited",
}
# Each of two blocks loads half of every row for both, and each of their other warps sums the rows.
PIPELINE = kernel(
    "DF_TENSOR_MAP map, int* out, int flaw",
    "TPi",
    """
    int* stages = shared_array<int>(0, 128);
    long long *full = shared_array<long long>(512, 2), *empty = shared_array<long long>(528, 2);
    int half = blockIdx.x % 2 * 32, lane = t % 32, sum = 0;
    if (t == 0) { mbarrier_init(full, 2, 1); mbarrier_init(empty, 2, 4); }
    cluster_arrive(); cluster_wait();
    for (int step = 0; step < (flaw == 6 ? 5 : 7) && t == 0; ++step) {
      if (flaw != 2) mbarrier_wait(empty, step % 2, (step / 2 + 1) % 2);
      if (step >= 5) continue;
      mbarrier_arrive_expect_tx(full, step % 2, 256);
      tma_load<2>(stages, step % 2 * 64 + half, map, full, step % 2, half, step);
    }
    if (t < 32) return;
    for (int step = 0; step < 5; ++step) {
      if (flaw != 1) mbarrier_wait(full, step % 2, step / 2 % 2);
      if (flaw == 3 && lane < 2) mbarrier_arrive_remote(empty, step % 2, lane);
      sum += get(stages, step % 2 * 64 + lane) + get(stages, step % 2 * 64 + 32 + lane);
      if (flaw == 4) shuffle_word(0, 0); else warp_barrier();
      if (flaw != 3 && flaw != 5 && lane < 2) mbarrier_arrive_remote(empty, step % 2, lane);
    }
    put(out, blockIdx.x * 64 + t - 32, sum);
    """,
    block=(96, 1, 1),
    shared_bytes=544,
    cluster=2,
    tma_tiles=(TmaTile(4, (32, 1)),),
)


def check_pipeline(reverse, flaw="none"):
    x, out = torch.randint(99, (5, 64)).int(), torch.empty(8, 32).int()
    launch = emulator.load(PIPELINE, reverse=reverse)
    launch(4, 1, 1, (x, 0, (64, 5), (64,)), out, [*PIPELINE_FLAWS].index(flaw))
    assert torch.equal(out, x.view(10, 32).sum(0).int().expand_as(out))


@either_order
@pytest.mark.parametrize("flaw", [*PIPELINE_FLAWS][1:])
def test_an_smem_pipeline_works_only_without_flaws(flaw, reverse):
    with pytest.raises(KernelError, match=PIPELINE_FLAWS[flaw]):
        check_pipeline(reverse, flaw)
    check_pipeline(reverse)


UNPACK = kernel(
    "DF_TENSOR_MAP map, char* out, int bytes, int x, int y, int z",
    "TPiiii",
    """
    char* tile = shared_array<char>(1024, 4096);
    long long* mbarrier = shared_array<long long>(0, 1);
    mbarrier_init(mbarrier, 1, 1);
    tma_load<1>(tile, 0, map, mbarrier, 0, x, y, z);
    mbarrier_arrive_expect_tx(mbarrier, 0, bytes);
    mbarrier_wait(mbarrier, 0, 0);
    for (int k = 0; k < bytes; ++k) put(out, k, get(tile, k));
    """,
    block=(1, 1, 1),
    shared_bytes=5120,
)


def unpack(tma_tile, mapped, corner=(0, 0, 0)):
    out = torch.empty(math.prod(tma_tile.extents) * tma_tile.itemsize, dtype=torch.uint8)
    emulator.load(replace(UNPACK, tma_tiles=(tma_tile,)))(1, 1, 1, mapped, out, len(out), *corner)
    return out


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("corner", [(0, 0, 0), (-16, -3, -1), (128, 5, 2), (0, 0, 3)])
def test_a_tma_tile_has_zeros_outside_its_tensor(corner, dtype, swizzled):
    whole, width = torch.randint(1, 99, (3, 13, 160), dtype=dtype), 128 // dtype.itemsize
    tma_tile = TmaTile(dtype.itemsize, (width, 10, 2), swizzled)
    out = unpack(tma_tile, (whole, 176, (139, 12, 3), (160, 13 * 160)), corner)
    x, y, z = (n + 16 for n in corner)
    padded = F.pad(whole[:, 1:, 16:155], (16, 128, 16, 16, 16, 16))
    expected = padded[z : z + 2, y : y + 10, x : x + width].reshape(20, 8, -1)
    rows = torch.arange(20)[:, None]
    vectors = torch.arange(8) ^ rows % 8 * swizzled
    assert torch.equal(out.view(dtype).view(20, 8, -1)[rows, vectors], expected)


@pytest.mark.parametrize(
    ("change", "need"),
    [
        ({"offset": 2}, "an address aligned to 16 bytes"),
        ({"offset": 4}, "to lie inside its tensor"),
        ({"offset": -4}, "to lie inside its tensor"),
        ({"strides": (6, 32)}, "strides that are multiples of 16 bytes"),
        ({"strides": (8,)}, "as many axes as its tile"),
        ({"extents": (8, 0, 2)}, "extents of 1 to"),
        ({"tma_tile": TmaTile(4, (4, 257, 1))}, "a tile with extents of 1 to 256"),
        ({"tma_tile": TmaTile(4, (6, 1, 1))}, "a tile whose rows are a multiple of 16 bytes"),
        ({"tma_tile": TmaTile(4, (4, 1, 1), swizzled=True)}, "rows of 128 bytes"),
        ({"tma_tile": TmaTile(4, (4, 1, 1, 1, 1, 1))}, "1 to 5 axes"),
        ({"tma_tile": TmaTile(16, (4, 1, 1))}, "elements of 1, 2, 4 or 8 bytes"),
    ],
)
def test_a_tensor_map_that_a_gpu_refuses_is_refused(change, need):
    sound = {
        "tma_tile": TmaTile(4, (4, 1, 1)),
        "offset": 0,
        "extents": (8, 4, 2),
        "strides": (8, 32),
    }
    tma_tile, *mapped = (sound | change).values()
    with pytest.raises(KernelError, match=f"kernel probe: the tensor map .* needs {need}"):
        unpack(tma_tile, (torch.ones(64), *mapped))


LOAD = "tma_load<1>(tile, 0, map, mbarriers, 0, 0, 0);"
COPY = "if (t == 0) { cp_async(tile, 0, counts, 0, 16); cp_async_mbarrier_arrive(mbarriers, 0); }"
FAULTS = {
    "store after the arrival": (
        "if (t == 0) { mbarrier_arrive(mbarriers, 0); put(tile, 0, 1); }"
        "mbarrier_wait(mbarriers, 0, 0); get(tile, 0);",
        UNORDERED,
    ),
    "one reader of many is not waited for": (
        "if (t == 0) put(tile, 0, 1); block_barrier(); get(tile, 0);"
        "if (t != 40) mbarrier_arrive(mbarriers, 1);"
        "if (t == 9) { mbarrier_wait(mbarriers, 1, 0); put(tile, 0, 2); }",
        UNORDERED,
    ),
    "a barrier of another warp": (
        "if (t == first) put(tile, 0, 1); warp_barrier(); get(tile, 0);",
        UNORDERED,
    ),
    "a barrier for an mbarrier": (f"{COPY} block_barrier(); get(tile, 0);", NOT_WAITED_FOR),
    "exit under a copy": (COPY, "exited without waiting for all that is sent to mbarrier 0"),
    "too many arrivals": ("mbarrier_arrive(mbarriers, 1);", f"arrives in phase 1 .* {TOO_SOON}"),
    "too few arrivals": (
        "if (t < 5) mbarrier_arrive(mbarriers, 1); mbarrier_wait(mbarriers, 1, 0);",
        "deadlock: waits on phase 0 of mbarrier 0 at offset 2056 .* 5 of its 63 arrivals",
    ),
    "a skipped phase": (
        "if (t == first) { mbarrier_arrive(mbarriers, 0); mbarrier_wait(mbarriers, 0, 0);"
        "mbarrier_arrive(mbarriers, 0); }"
        "else mbarrier_wait(mbarriers, 0, 1);",
        f"waits on phase 1 .* {TOO_SOON}",
    ),
    "a tile too large": (
        f"if (t == 0) {{ mbarrier_arrive_expect_tx(mbarriers, 0, 512); {LOAD} }}",
        "gets 1024 bytes, and expects only 512",
    ),
    "a tile over a tile": (LOAD, UNORDERED),
    "a tile past the tile": (
        "tma_load<1>(tile, 512, map, mbarriers, 0, 0, 0);",
        "out-of-bounds write",
    ),
    "a tile off the swizzle": (
        "tma_load<1>(tile, 32, map, mbarriers, 0, 0, 0);",
        "misaligned write",
    ),
    "a tile inside a vector": (
        "tma_load<1>(tile, 0, map, mbarriers, 0, 1, 0);",
        "misaligned TMA tile",
    ),
    "a missing coordinate": ("tma_load<1>(tile, 0, map, mbarriers, 0, 0);", "gets 1 coordinates"),
    "a count that never comes": (
        "semaphore_wait(counts, 0, 1);",
        "deadlock: waits for a semaphore value of 1",
    ),
    "an increment past the semaphores": ("atomic_increment(counts, 4);", "out-of-bounds read"),
    "a divergent warp": (
        "if (t % 2) warp_barrier(); else shuffle_word(0, 0);",
        "never reaches: it waits elsewhere",
    ),
}
FAULTY = kernel(
    "DF_TENSOR_MAP map, int* counts, int fault, int first",
    "TPii",
    """
    int* tile = shared_array<int>(0, 512);
    long long* mbarriers = shared_array<long long>(2048, 2);
    if (t == 0) mbarrier_init(shared_array<long long>(2056, 1), 1, 63);
    if (t == 0) mbarrier_init(mbarriers, 1, 1);
    block_barrier();
    """
    + one_of(FAULTS),
    shared_bytes=2064,
    tma_tiles=(TmaTile(4, (32, 8), swizzled=True),),
)


@either_order
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_and_the_next_launch_is_unharmed(fault, reverse):
    launch, mapped = emulator.load(FAULTY, reverse=reverse), (torch.ones(256), 0, (32, 8), (32,))
    with pytest.raises(KernelError, match=FAULTS[fault][1]):
        launch(1, 1, 1, mapped, torch.zeros(4).int(), [*FAULTS].index(fault), 63 * reverse)
    check_pipeline(reverse)


@pytest.mark.parametrize("source", [PIPELINE, UNPACK])
def test_the_correct_kernels_compile_for_a_gpu(source):
    assert nvrtc.compile_cubin(source, "sm_90").image
