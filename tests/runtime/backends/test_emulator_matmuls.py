from dataclasses import replace

import pytest
import torch

from distfuse.codegen.source import TmaTile
from distfuse.ir.errors import KernelError
from distfuse.runtime.backends import emulator, nvrtc
from tests.runtime.backends.probe import either_order, kernel

FLAWS = {
    "none": None,
    "no wait for the operands": "(race on a|uninitialised) read .* has not awaited",
    "release before the product ends": "race on a",
    "an operand past its tile": "out-of-bounds read",
    "an operand off the swizzle": "misaligned read",
}
# A warpgroup sums two products of 64 x 64 tiles, which the last thread loads into one slot.
BODY = """
bf16 *lefts = shared_array<bf16>(0, 4096), *rights = shared_array<bf16>(8192, 4096);
bf16* tile = shared_array<bf16>(16384, 4096);
i64 *filled = shared_array<i64>(24576, 1), *free = shared_array<i64>(24584, 1);
if (t == 0) { open_gates(filled, 1, 1); open_gates(free, 1, 4); }
block_barrier();
for (int step = 0; step < 2 && t == 128; ++step) {
  await_gate(free, 0, 1 - step);
  arrive_expecting(filled, 0, 16384);
  load_box<1>(lefts, 0, left, filled, 0, transposed ? 0 : 64 * step, transposed ? 64 * step : 0);
  load_box<1>(rights, 0, right, filled, 0, transposed ? 0 : 64 * step, transposed ? 64 * step : 0);
}
if (t == 128) return;
f32 sums[32] = {};
int place = flaw == 3 ? 512 : flaw == 4 ? 64 : 0;
for (int step = 0; step < 2; ++step) {
  if (flaw != 1) await_gate(filled, 0, step);
  if (!by_groups && flaw == 2 && lane() == 0) arrive(free, 0);
  if (by_groups && transposed) start_multiplying<true, true>(sums, lefts, 0, rights, place, step);
  else if (by_groups) start_multiplying<false, false>(sums, lefts, 0, rights, place, step);
  else if (transposed) multiply_by_warps<true, true>(sums, lefts, 0, rights, place);
  else multiply_by_warps<false, false>(sums, lefts, 0, rights, place);
  if (flaw == 2) wait_products<1>(sums); else wait_products<0>(sums);
  if ((by_groups || flaw != 2) && lane() == 0) arrive(free, 0);
}
wait_products<0>(sums);
if (by_groups) keep_by_matrices<0, 64, 64>(sums, tile, 0);
else keep_by_lanes<0, 64, 64>(sums, tile, 0);
warp_barrier();
for (int k = t / 32 * 1024 + lane(); k < (t / 32 + 1) * 1024; k += 32) put(out, k, get(tile, k));
"""
PLAIN = kernel(
    "DF_TENSOR_MAP left, DF_TENSOR_MAP right, bf16* out, bool by_groups, bool transposed, int flaw",
    "TTP??i",
    BODY,
    block=(129, 1, 1),
    shared_bytes=24592,
    tma_tiles=(TmaTile(2, (64, 64), swizzled=True),) * 2,
)
PRODUCT = replace(PLAIN, text="#include <products.cuh>" + PLAIN.text, needs_wgmma=True)

either_instruction = pytest.mark.parametrize("by_groups", [False, True], ids=["mma", "wgmma"])


def check_product(by_groups, reverse, transposed=False, flaw="none"):
    a, b = torch.randint(-1, 2, (2, 64, 128)).bfloat16()
    stored = (x.T.contiguous() if transposed else x for x in (a, b))
    maps = [(x, 0, tuple(x.shape[::-1]), (x.stride(0),)) for x in stored]
    out, launch = a.new_empty(64, 64), emulator.load(PRODUCT, reverse=reverse)
    launch(1, 1, 1, *maps, out, by_groups, transposed, [*FLAWS].index(flaw))
    assert torch.equal(out, a @ b.T)


@either_order
@either_instruction
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_matches_pytorch(transposed, by_groups, reverse):
    check_product(by_groups, reverse, transposed)


@either_order
@either_instruction
@pytest.mark.parametrize("flaw", [*FLAWS][1:4])
def test_a_flaw_is_reported_and_the_next_launch_is_unharmed(flaw, by_groups, reverse):
    with pytest.raises(KernelError, match=FLAWS[flaw]):
        check_product(by_groups, reverse, flaw=flaw)
    check_product(by_groups, reverse)


def test_a_warpgroup_needs_its_operands_aligned_to_the_swizzle():
    flaw = "an operand off the swizzle"
    with pytest.raises(KernelError, match=FLAWS[flaw]):
        check_product(True, False, flaw=flaw)


def test_the_correct_kernel_compiles_for_a_gpu():
    assert nvrtc.compile_cubin(PRODUCT, "sm_90a").image
