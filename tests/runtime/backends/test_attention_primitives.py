"""Each instruction that attention adds to the matmul's, alone, in the emulator and on a GPU.

The emulator shares our reading of NVIDIA's layouts. If attention is wrong on a GPU, the first test
here that fails names the misreading. The operands are small integers, so results are exact.
"""

from dataclasses import replace

import pytest
import torch

from distfuse.codegen.source import TmaTile
from distfuse.ir.errors import KernelError
from distfuse.runtime.backends import cuda, emulator, nvrtc
from tests.runtime.backends.probe import kernel

# The second of three warpgroups works. A is 2 heads of 32 rows, B is 96 rows; both are 128 wide.
BODY = """
bf16 *a_smem = shared_array<bf16>(0, 8192), *b_smem = shared_array<bf16>(16384, 12288);
i64* full = shared_array<i64>(40960, 1);
if (t == 0) mbarrier_init(full, 1, 1);
block_barrier();
int group = warp_uniform(t / 128);
if (group == 0) {
  release_registers<24>();
  if (t != 0) return;
  mbarrier_arrive_expect_tx(full, 0, 40960);
  for (int panel = 0; panel < 2; ++panel) {
    tma_load<1>(a_smem, panel * 4096, a, full, 0, panel * 64, 0, 0, 0);
    tma_load<1>(b_smem, panel * 6144, b, full, 0, panel * 64, 0, 0, 0);
  }
} else {
  claim_registers<240>();
  mbarrier_wait(full, 0, 0);
  if (group == 2) return;
  auto row = [](int k) { return first_row() + lane() / 4 + k / 2 % 2 * 8; };
  auto column = [](int k) { return k / 4 * 8 + lane() % 4 * 2 + k % 2; };
  f32 scores[48], acc[64] = {};
  i32 weights[24];
  wgmma_dots<128, 64>(scores, a_smem, 0, b_smem, 0);
  wait_for<0>(scores);
#pragma unroll
  for (int k = 0; k < 48; ++k) {
    put(dots, row(k) * 96 + column(k), scores[k]);
    scores[k] = get(given, row(k) * 96 + column(k));
  }
  round_weights<bf16>(weights, scores);
  wgmma_sums(acc, weights, b_smem, 0);
  if (FLAWED) weights[0] ^= 1;
  wait_for<0>(acc);
#pragma unroll
  for (int k = 0; k < 64; ++k) {
    put(sums, row(k) * 128 + column(k), acc[k]);
    acc[k] = row(k) + column(k) * 3 / 2;
  }
  store_row<128>(acc, 0, 1, true, stored, row(0) * 128);
  store_row<128>(acc, 1, 1, true, stored, row(2) * 128);
  put(tanhs, t - 128, tanh_approx((t - 192) / 16.0f));
}
"""
PLAIN = kernel(
    "DF_TENSOR_MAP a, DF_TENSOR_MAP b, const f32* given, f32* dots, f32* sums, bf16* stored, "
    "f32* tanhs",
    "TTPPPPP",
    BODY,
    block=(384, 1, 1),
    shared_bytes=40968,
    tma_tiles=(
        TmaTile(2, (64, 32, 2, 1), swizzled=True),
        TmaTile(2, (64, 96, 1, 1), swizzled=True),
    ),
)


def source(*, flawed=False):
    text = PLAIN.text.replace("probe(", "__launch_bounds__(384, 1) probe(")
    text = f"#include <attention.cuh>\n#define FLAWED {int(flawed)}{text}"
    return replace(PLAIN, text=text, needs_wgmma=True)


def run(device, *, flawed=False):
    """Returns each primitive's result, and what it should be."""
    a, b, given = (
        torch.randint(-2, 3, shape).float() for shape in [(32, 2, 128), (96, 128), (64, 96)]
    )
    expected = {
        "dots": a.transpose(0, 1).reshape(64, 128) @ b.T,
        "sums": given @ b,
        "store_row": (torch.arange(64)[:, None] + torch.arange(128) * 3 // 2).bfloat16(),
        "tanh_approx": torch.tanh(torch.arange(-64, 64) / 16),
    }
    results = [torch.zeros_like(x, device=device) for x in expected.values()]
    maps = (
        (a.bfloat16().to(device), 0, (128, 32, 2, 1), (256, 128, 8)),
        (b.bfloat16().to(device), 0, (128, 96, 1, 1), (128, 8, 8)),
    )
    probe = source(flawed=flawed)
    launch = cuda.load(probe, device) if device.type == "cuda" else emulator.load(probe)
    launch(1, 1, 1, *maps, given.to(device), *results)
    return {name: (x.cpu(), expected[name]) for name, x in zip(expected, results)}


@pytest.mark.parametrize("name", ["dots", "sums", "store_row", "tanh_approx"])
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_primitive(kind, name):
    if kind == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    tolerance = 2**-11 if name == "tanh_approx" else 0
    torch.testing.assert_close(*run(torch.device(kind))[name], rtol=tolerance, atol=0)


def test_the_emulator_reports_weights_that_change_in_flight():
    with pytest.raises(KernelError, match="registers of a wgmma's operand change"):
        run(torch.device("cpu"), flawed=True)


def test_the_kernel_compiles_with_the_registers_that_it_trades():
    assert nvrtc.compile_cubin(source(), "sm_90a").registers * 3 >= 24 + 2 * 240
