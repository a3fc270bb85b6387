import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from distfuse.codegen.source import TmaTile
from distfuse.ir.errors import KernelError
from distfuse.runtime.backends import emulator, nvrtc
from tests.runtime.backends.probe import either_order, kernel, one_of

UNORDERED = "race on a .*(has not awaited|no barrier or gate between)"
UNAWAITED = "(race on a|uninitialised) read .* has not awaited"
TOO_SOON = "nothing shows that the round before has ended"

RING_FLAWS = {
    "none": None,
    "no wait for the box": UNAWAITED,
    "no wait for the slot": "round 0 of gate 0 .* gets more than its 1 arrivals",
    "release before reading": UNORDERED,
    "release for lanes that still read": UNORDERED,
    "no release": "deadlock: awaits round 0 of gate 0",
    "exit before the last release": "has exited",
}
# Each of two blocks loads half of every row for both, and each of their other warps sums the rows.
RING = kernel(
    "DF_TENSOR_MAP map, int* out, int flaw",
    "TPi",
    """
    int* slots = shared_array<int>(0, 128);
    long long *filled = shared_array<long long>(512, 2), *free = shared_array<long long>(528, 2);
    int half = blockIdx.x % 2 * 32, lane = t % 32, sum = 0;
    if (t == 0) { open_gates(filled, 2, 1); open_gates(free, 2, 4); }
    cluster_arrive(); cluster_wait();
    for (int turn = 0; turn < (flaw == 6 ? 5 : 7) && t == 0; ++turn) {
      if (flaw != 2) await_gate(free, turn % 2, (turn / 2 + 1) % 2);
      if (turn >= 5) continue;
      arrive_expecting(filled, turn % 2, 256);
      load_box<2>(slots, turn % 2 * 64 + half, map, filled, turn % 2, half, turn);
    }
    if (t < 32) return;
    for (int turn = 0; turn < 5; ++turn) {
      if (flaw != 1) await_gate(filled, turn % 2, turn / 2 % 2);
      if (flaw == 3 && lane < 2) arrive_at(free, turn % 2, lane);
      sum += get(slots, turn % 2 * 64 + lane) + get(slots, turn % 2 * 64 + 32 + lane);
      if (flaw == 4) shuffle_word(0, 0); else warp_barrier();
      if (flaw != 3 && flaw != 5 && lane < 2) arrive_at(free, turn % 2, lane);
    }
    put(out, blockIdx.x * 64 + t - 32, sum);
    """,
    block=(96, 1, 1),
    shared_bytes=544,
    cluster=2,
    tma_tiles=(TmaTile(4, (32, 1)),),
)


def check_ring(reverse, flaw="none"):
    x, out = torch.randint(99, (5, 64)).int(), torch.empty(8, 32).int()
    launch = emulator.load(RING, reverse=reverse)
    launch(4, 1, 1, (x, 0, (64, 5), (64,)), out, [*RING_FLAWS].index(flaw))
    assert torch.equal(out, x.view(10, 32).sum(0).int().expand_as(out))


@either_order
@pytest.mark.parametrize("flaw", [*RING_FLAWS][1:])
def test_a_ring_works_only_without_flaws(flaw, reverse):
    with pytest.raises(KernelError, match=RING_FLAWS[flaw]):
        check_ring(reverse, flaw)
    check_ring(reverse)


UNPACK = kernel(
    "DF_TENSOR_MAP map, char* out, int bytes, int x, int y, int z",
    "TPiiii",
    """
    char* tile = shared_array<char>(1024, 4096);
    long long* gate = shared_array<long long>(0, 1);
    open_gates(gate, 1, 1);
    load_box<1>(tile, 0, map, gate, 0, x, y, z);
    arrive_expecting(gate, 0, bytes);
    await_gate(gate, 0, 0);
    for (int k = 0; k < bytes; ++k) put(out, k, get(tile, k));
    """,
    block=(1, 1, 1),
    shared_bytes=5120,
)


def unpack(box, mapped, corner=(0, 0, 0)):
    out = torch.empty(math.prod(box.extents) * box.itemsize, dtype=torch.uint8)
    emulator.load(replace(UNPACK, tma_tiles=(box,)))(1, 1, 1, mapped, out, len(out), *corner)
    return out


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("corner", [(0, 0, 0), (-16, -3, -1), (128, 5, 2), (0, 0, 3)])
def test_a_box_has_zeros_outside_its_tensor(corner, dtype, swizzled):
    whole, width = torch.randint(1, 99, (3, 13, 160), dtype=dtype), 128 // dtype.itemsize
    box = TmaTile(dtype.itemsize, (width, 10, 2), swizzled)
    out = unpack(box, (whole, 176, (139, 12, 3), (160, 13 * 160)), corner)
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
        ({"strides": (8,)}, "as many axes as its box"),
        ({"extents": (8, 0, 2)}, "extents of 1 to"),
        ({"box": TmaTile(4, (4, 257, 1))}, "a box with extents of 1 to 256"),
        ({"box": TmaTile(4, (6, 1, 1))}, "a box whose rows are a multiple of 16 bytes"),
        ({"box": TmaTile(4, (4, 1, 1), swizzled=True)}, "rows of 128 bytes"),
        ({"box": TmaTile(4, (4, 1, 1, 1, 1, 1))}, "1 to 5 axes"),
        ({"box": TmaTile(16, (4, 1, 1))}, "elements of 1, 2, 4 or 8 bytes"),
    ],
)
def test_a_tensor_map_that_a_gpu_refuses_is_refused(change, need):
    sound = {"box": TmaTile(4, (4, 1, 1)), "offset": 0, "extents": (8, 4, 2), "strides": (8, 32)}
    box, *mapped = (sound | change).values()
    with pytest.raises(KernelError, match=f"kernel probe: the tensor map .* needs {need}"):
        unpack(box, (torch.ones(64), *mapped))


BOX = "load_box<1>(tile, 0, map, gates, 0, 0, 0);"
COPY = "if (t == 0) { copy_async(tile, 0, counts, 0, 16); arrive_after_copies(gates, 0); }"
FAULTS = {
    "store after the arrival": (
        "if (t == 0) { arrive(gates, 0); put(tile, 0, 1); } await_gate(gates, 0, 0); get(tile, 0);",
        UNORDERED,
    ),
    "one reader of many is not awaited": (
        "if (t == 0) put(tile, 0, 1); block_barrier(); get(tile, 0);"
        "if (t != 40) arrive(gates, 1); if (t == 9) { await_gate(gates, 1, 0); put(tile, 0, 2); }",
        UNORDERED,
    ),
    "a barrier of another warp": (
        "if (t == first) put(tile, 0, 1); warp_barrier(); get(tile, 0);",
        UNORDERED,
    ),
    "a barrier for a gate": (f"{COPY} block_barrier(); get(tile, 0);", UNAWAITED),
    "exit under a copy": (COPY, "exited without awaiting all that is sent to gate 0"),
    "too many arrivals": ("arrive(gates, 1);", f"arrives in round 1 .* {TOO_SOON}"),
    "too few arrivals": (
        "if (t < 5) arrive(gates, 1); await_gate(gates, 1, 0);",
        "deadlock: awaits round 0 of gate 0 at offset 2056 .* 5 of its 63 arrivals",
    ),
    "a skipped round": (
        "if (t == first) { arrive(gates, 0); await_gate(gates, 0, 0); arrive(gates, 0); }"
        "else await_gate(gates, 0, 1);",
        f"awaits round 1 .* {TOO_SOON}",
    ),
    "a box too large": (
        f"if (t == 0) {{ arrive_expecting(gates, 0, 512); {BOX} }}",
        "gets 1024 bytes, and expects only 512",
    ),
    "a box over a box": (BOX, UNORDERED),
    "a box past the tile": ("load_box<1>(tile, 512, map, gates, 0, 0, 0);", "out-of-bounds write"),
    "a box off the swizzle": ("load_box<1>(tile, 32, map, gates, 0, 0, 0);", "misaligned write"),
    "a box inside a vector": ("load_box<1>(tile, 0, map, gates, 0, 1, 0);", "misaligned box"),
    "a missing coordinate": ("load_box<1>(tile, 0, map, gates, 0, 0);", "gets 1 coordinates"),
    "a count that never comes": ("await_count(counts, 0, 1);", "deadlock: awaits a count of 1"),
    "a ticket past the counters": ("take_ticket(counts, 4);", "out-of-bounds read"),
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
    long long* gates = shared_array<long long>(2048, 2);
    if (t == 0) { open_gates(shared_array<long long>(2056, 1), 1, 63); open_gates(gates, 1, 1); }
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
    check_ring(reverse)


@pytest.mark.parametrize("source", [RING, UNPACK])
def test_the_correct_kernels_compile_for_a_gpu(source):
    assert nvrtc.compile_cubin(source, "sm_90").image
