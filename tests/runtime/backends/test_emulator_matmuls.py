"""The emulator's `mma.sync` and `wgmma`: a correct mainloop runs, and each misuse is reported."""

from dataclasses import replace

import pytest
import torch

from distfuse.codegen.source import TmaTile
from distfuse.ir.errors import KernelError
from distfuse.runtime.backends import emulator, nvrtc
from tests.runtime.backends.probe import either_order, kernel

FLAWS = {
    "none": None,
    "no wait for the operands": "(race on a|uninitialised) read .* has not waited for",
    "release before the MMA ends": "race on a",
    "an operand past its tile": "out-of-bounds read",
    "an operand off the swizzle": "misaligned read",
}
# A warpgroup accumulates two 64 x 64 K tiles, which the last thread loads into one pipeline stage.
BODY = """
bf16 *a_smem = shared_array<bf16>(0, 4096), *b_smem = shared_array<bf16>(8192, 4096);
bf16* tile = shared_array<bf16>(16384, 4096);
i64 *full = shared_array<i64>(24576, 1), *empty = shared_array<i64>(24584, 1);
if (t == 0) { mbarrier_init(full, 1, 1); mbarrier_init(empty, 1, 4); }
block_barrier();
for (int step = 0; step < 2 && t == 128; ++step) {
  mbarrier_wait(empty, 0, 1 - step);
  mbarrier_arrive_expect_tx(full, 0, 16384);
  tma_load<1>(a_smem, 0, left, full, 0, transposed ? 0 : 64 * step, transposed ? 64 * step : 0);
  tma_load<1>(b_smem, 0, right, full, 0, transposed ? 0 : 64 * step, transposed ? 64 * step : 0);
}
if (t == 128) return;
f32 acc[32] = {};
int place = flaw == 3 ? 512 : flaw == 4 ? 64 : 0;
for (int step = 0; step < 2; ++step) {
  if (flaw != 1) mbarrier_wait(full, 0, step);
  if (!use_wgmma && flaw == 2 && lane() == 0) mbarrier_arrive(empty, 0);
  if (use_wgmma && transposed) wgmma_tile<true, true>(acc, a_smem, 0, b_smem, place, step);
  else if (use_wgmma) wgmma_tile<false, false>(acc, a_smem, 0, b_smem, place, step);
  else if (transposed) mma_tile<true, true>(acc, a_smem, 0, b_smem, place);
  else mma_tile<false, false>(acc, a_smem, 0, b_smem, place);
  if (flaw == 2) wgmma_wait<1>(acc); else wgmma_wait<0>(acc);
  if ((use_wgmma || flaw != 2) && lane() == 0) mbarrier_arrive(empty, 0);
}
wgmma_wait<0>(acc);
if (use_wgmma) stmatrix_accumulators<0, 64, 64>(acc, tile, 0);
else store_accumulators<0, 64, 64>(acc, tile, 0);
warp_barrier();
for (int k = t / 32 * 1024 + lane(); k < (t / 32 + 1) * 1024; k += 32) put(out, k, get(tile, k));
"""
PLAIN = kernel(
    "DF_TENSOR_MAP left, DF_TENSOR_MAP right, bf16* out, bool use_wgmma, bool transposed, int flaw",
    "TTP??i",
    BODY,
    block=(129, 1, 1),
    shared_bytes=24592,
    tma_tiles=(TmaTile(2, (64, 64), swizzled=True),) * 2,
)
MATMUL = replace(PLAIN, text="#include <matmul.cuh>" + PLAIN.text, needs_wgmma=True)

either_instruction = pytest.mark.parametrize("use_wgmma", [False, True], ids=["mma", "wgmma"])


def check_matmul(use_wgmma, reverse, transposed=False, flaw="none"):
    a, b = torch.randint(-1, 2, (2, 64, 128)).bfloat16()
    stored = (x.T.contiguous() if transposed else x for x in (a, b))
    maps = [(x, 0, tuple(x.shape[::-1]), (x.stride(0),)) for x in stored]
    out, launch = a.new_empty(64, 64), emulator.load(MATMUL, reverse=reverse)
    launch(1, 1, 1, *maps, out, use_wgmma, transposed, [*FLAWS].index(flaw))
    assert torch.equal(out, a @ b.T)


@either_order
@either_instruction
@pytest.mark.parametrize("transposed", [False, True])
def test_a_matmul_matches_pytorch(transposed, use_wgmma, reverse):
    check_matmul(use_wgmma, reverse, transposed)


@either_order
@either_instruction
@pytest.mark.parametrize("flaw", [*FLAWS][1:4])
def test_a_flaw_is_reported_and_the_next_launch_is_unharmed(flaw, use_wgmma, reverse):
    with pytest.raises(KernelError, match=FLAWS[flaw]):
        check_matmul(use_wgmma, reverse, flaw=flaw)
    check_matmul(use_wgmma, reverse)


def test_a_warpgroup_needs_its_operands_aligned_to_the_swizzle():
    flaw = "an operand off the swizzle"
    with pytest.raises(KernelError, match=FLAWS[flaw]):
        check_matmul(True, False, flaw=flaw)


def test_the_correct_kernel_compiles_for_a_gpu():
    assert nvrtc.compile_cubin(MATMUL, "sm_90a").image
