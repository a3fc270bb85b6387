"""The emulator's basics: launches, bounds and race checks, arithmetic, and its build cache."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from distfuse.ir.errors import CompileError, KernelError
from distfuse.runtime.backends import emulator
from distfuse.runtime.backends.host_compiler import load_library
from distfuse.runtime.cache.directory import cache_dir
from tests.runtime.backends.probe import either_order, kernel, one_of


def apply(expression, x, ctype, out_dtype, out_ctype):
    """Evaluates the C++ `expression` for each element `x`."""
    parameters = f"const {ctype}* in, {out_ctype}* out, int n"
    body = f"if (i < n) {{ auto x = get(in, i); put(out, i, {expression}); }}"
    out = torch.empty(len(x), dtype=out_dtype)
    emulator.load(kernel(parameters, "PPi", body))(-(-len(x) // 64), 1, 1, x, out, len(x))
    return out


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    numbers = ~expected.isnan()
    assert torch.equal(actual.signbit()[numbers], expected.signbit()[numbers])


COPY_FOUR = kernel(
    "const float* in, float* out, long long from, long long to",
    "PPqq",
    "float four[4]; load_bytes<16>(four, in, from); store_bytes<16>(out, to, four);",
    block=(1, 1, 1),
)

ROW_SUM = kernel(
    "const int* in, int* out",
    "PP",
    """
    int* partials = shared_array<int>(0, 4);
    unsigned sum = get(in, i);
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += shuffle_xor_word(sum, lanes);
    if (t % 32 == 0) put(partials, t / 32, sum);
    block_barrier();
    sum = 0;
    for (int warp = 0; warp < 4; ++warp) sum += get(partials, warp);
    if (t == 77) put(out, blockIdx.x, sum);
    """,
    block=(128, 1, 1),
    shared_bytes=16,
)


def check_row_sum(launch):
    x, out = torch.randint(-99, 99, (50, 128), dtype=torch.int32), torch.empty(50).int()
    launch(50, 1, 1, x, out)
    assert torch.equal(out, x.sum(1).int())


@either_order
def test_shuffles_and_barriers_reduce_rows(reverse):
    check_row_sum(emulator.load(ROW_SUM, reverse=reverse))


def test_launches_from_several_threads_do_not_mix():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check_row_sum(emulator.load(ROW_SUM)), range(32)))


@pytest.mark.parametrize(
    ("reverse", "variable"), [(False, "forward"), (True, "forward"), (False, "reverse")]
)
def test_every_thread_of_a_3d_grid_runs_once_in_the_chosen_order(reverse, variable, monkeypatch):
    body = """
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t;
    put(order, block * 105 + thread, get(clock, 0));
    put(clock, 0, get(clock, 0) + 1);
    """
    monkeypatch.setenv("DISTFUSE_EMULATOR_ORDER", variable)
    source = kernel("long long* order, long long* clock", "PP", body, block=(7, 5, 3))
    order, expected = torch.empty(24 * 105).long(), torch.arange(24 * 105)
    emulator.load(source, reverse=reverse)(2, 3, 4, order, torch.tensor(0))
    assert torch.equal(order, expected.flip(0) if reverse or variable == "reverse" else expected)


def test_numbers_of_every_type_arrive():
    parameters = "bool a, double b, int c, double* out, float d, long long e"
    body = "put(out, 0, a); put(out, 1, b); put(out, 2, c); put(out, 3, d); put(out, 4, e);"
    launch, out = emulator.load(kernel(parameters, "?diPfq", body)), torch.empty(5).double()
    launch(1, 1, 1, True, 0.1, -3, out, 1.5, -(2**40))
    assert out.tolist() == [1, 0.1, -3, 1.5, -(2**40)]
    with pytest.raises(KernelError, match="probe: an argument does not fit"):
        launch(1, 1, 1, True, 0.1, 2**31, out, 1.5, 0)


def test_a_view_reaches_from_its_first_element_to_its_last():
    view, out = torch.arange(64.0).view(8, 8)[1:3, 4:], torch.empty(4)
    emulator.load(COPY_FOUR)(1, 1, 1, view, out, 8, 0)
    assert torch.equal(out, view[1])
    with pytest.raises(KernelError, match="index 12 of parameter 0, which has 12 elements"):
        emulator.load(COPY_FOUR)(1, 1, 1, view, out, 12, 0)


@pytest.mark.parametrize(
    ("target", "index", "fault"),
    [
        (slice(0, 7), 4, "out-of-bounds"),
        (slice(4, 8), -4, "out-of-bounds"),
        (slice(0, 8), 2**62, "out-of-bounds"),
        (slice(0, 0), 0, "out-of-bounds"),
        (slice(0, 8), 2, "misaligned"),
        (slice(1, 8), 0, "misaligned"),
    ],
)
def test_a_bad_write_is_refused_though_another_parameter_covers_it(target, index, fault):
    x = torch.arange(16.0)
    where = r"kernel probe: block \(0, 0, 0\), thread \(0, 0, 0\)"
    what = f"{fault} write of 16 bytes at index {index} of parameter 1"
    with pytest.raises(KernelError, match=f"{where}: {what}"):
        emulator.load(COPY_FOUR)(1, 1, 1, x, x[target], 12, index)
    assert torch.equal(x, torch.arange(16.0))


FAULTS = {
    "read after write": (
        "put(tile, t, 1); block_barrier(); if (t == first) put(tile, 0, 2); else get(tile, 0);",
        r"race on a read .* index 0 of the shared array at offset 16.*: thread .* wrote",
    ),
    "write after read": (
        "put(tile, t, 1); block_barrier(); get(tile, 0); if (t == 63 - first) put(tile, 0, 2);",
        r"race on a write .*: thread .* read",
    ),
    "write after own read, which another shared": (
        "put(tile, t, 1); block_barrier(); get(tile, 0); shuffle_xor_word(0, 1);"
        "if (t == first) put(tile, 0, 2);",
        r"race on a write .*: thread .* read",
    ),
    "write after write": ("put(tile, t / 2, 1);", r"race on a write .*: thread .* wrote"),
    "overlapping arrays": (
        "if (t == 0) put(tile, 0, 1); if (t == 1) put(shared_array<char>(19, 1), 0, 1);",
        "race on a write",
    ),
    "missing barrier": ("put(tile, t, 1); get(tile, 63 - t);", "a barrier is missing"),
    "written by another block": (
        "if (blockIdx.x == (first > 0)) put(tile, t, 1); block_barrier(); get(tile, t);",
        "uninitialised read",
    ),
    "past a shared array": (
        "if (t == 9) put(shared_array<int>(16, 4), 4, 1);",
        r"thread \(9, 0, 0\): out-of-bounds write .* index 4 of the shared array at offset 16",
    ),
    "division by zero": ("put(tile, t, 64 / t);", "integer division by zero"),
    "past shared memory": ("shared_array<int>(20, 64);", "offset 20 .* shared_bytes of 272"),
    "offset pointer": ("put(tile + 1, 0, 1);", "neither a parameter nor a shared array"),
    "skipped barrier": (
        "if (t != 40) block_barrier();",
        r"a barrier that thread \(40, 0, 0\) never reaches: it has returned",
    ),
    "divergent barriers": (
        "if (t < 32) block_barrier();\n else block_barrier();",
        r"a barrier that thread \(32, 0, 0\) never reaches: it waits",
    ),
    "skipped shuffle": (
        "if (t != 40) shuffle_xor_word(0, 1); block_barrier();",
        r"a shuffle that thread \(40, 0, 0\) never reaches",
    ),
}
FAULTY = kernel(
    "int fault, int first",
    "ii",
    "int* tile = shared_array<int>(16, 64);\n" + one_of(FAULTS),
    shared_bytes=272,
)


@either_order
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_reported_and_the_next_launch_is_unharmed(fault, reverse):
    first_thread = 63 if reverse else 0
    with pytest.raises(KernelError, match=FAULTS[fault][1]):
        emulator.load(FAULTY, reverse=reverse)(2, 1, 1, list(FAULTS).index(fault), first_thread)
    check_row_sum(emulator.load(ROW_SUM))


def test_a_shuffle_needs_a_whole_warp():
    with pytest.raises(KernelError, match="needs 32 lanes, and this warp has 8"):
        emulator.load(kernel("", "", "shuffle_xor_word(0, 1);", block=(40, 1, 1)))(1, 1, 1)


@pytest.mark.parametrize("grid", [(0, 1, 1), (1, 0, 1), (1, 70000, 0)])
def test_an_empty_grid_does_nothing(grid):
    out = torch.zeros(4)
    emulator.load(COPY_FOUR)(*grid, torch.ones(4), out, 0, 0)
    assert not out.any()


@pytest.mark.parametrize("grid", [(2**31, 1, 1), (1, 65536, 1), (1, 1, 65536), (-1, 1, 1)])
def test_a_grid_that_a_gpu_refuses_is_refused(grid):
    with pytest.raises(KernelError, match="probe: its grid is"):
        emulator.load(COPY_FOUR)(*grid, torch.ones(4), torch.ones(4), 0, 0)


@pytest.mark.parametrize(
    ("block", "shared_bytes"), [((64, 32, 1), 0), ((1, 1, 65), 0), ((32, 1, 1), 2**18)]
)
def test_a_block_that_a_gpu_refuses_is_refused(block, shared_bytes):
    with pytest.raises(KernelError, match=r"probe: .* a GPU allows"):
        emulator.load(kernel("", "", "", block, shared_bytes))


def test_arguments_must_fit_the_signature():
    launch, x = emulator.load(COPY_FOUR), torch.ones(4)
    with pytest.raises(KernelError, match="takes 4 arguments, not 2"):
        launch(1, 1, 1, x, x)
    with pytest.raises(KernelError, match="parameter 1 is a cpu tensor, not a meta tensor"):
        launch(1, 1, 1, x, x.to("meta"), 0, 0)


def test_the_signature_must_fit_the_parameters():
    with pytest.raises(CompileError, match=r"(?s)kernel probe.*signature does not match"):
        emulator.load(kernel("long long n", "i", ""))


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_rounding_matches_pytorch_at_and_around_every_tie(dtype, name):
    exact = every_value(dtype).double()
    ties = torch.cat([(exact[1:] + exact[:-1]) / 2, torch.tensor([65520, 1e5, 3.4e38, 1e-45])])
    x = torch.cat([exact, ties]).float()
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x * 0)])
    pairs = apply(f"round_to_{name}x2(x, -x)", x, "float", torch.int32, "unsigned")
    assert_identical(pairs.view(dtype).view(-1, 2), torch.stack([x, -x], 1).to(dtype))


def test_widening_matches_pytorch_on_every_value():
    x = every_value(torch.float16)
    assert_identical(apply("widen_f16(x)", x, "unsigned short", torch.float32, "float"), x.float())


@pytest.mark.parametrize(
    ("expression", "cases"),
    [
        ("exp2_approx(x)", [(3, 8), (-126, 2**-126), (-127, 0), (128, math.inf), (-math.inf, 0)]),
        ("reciprocal_approx(x)", [(4, 0.25), (-(2**-127), -math.inf), (-(2.0**127), -0.0)]),
        ("max_or_nan(x, -0.0f)", [(1, 1), (0, 0), (-1, -0.0), (math.nan, math.nan)]),
        ("min_or_nan(0.0f, x)", [(1, 0), (-0.0, -0.0), (-1, -1), (math.nan, math.nan)]),
        ("::rsqrtf(x)", [(4, 0.5), (-0.0, -math.inf), (-1, math.nan), (math.inf, 0)]),
    ],
)
def test_arithmetic_at_its_edges(expression, cases):
    x, expected = torch.tensor(cases, dtype=torch.float32).T.contiguous()
    assert_identical(apply(expression, x, "float", torch.float32, "float"), expected)


def test_erfinv_matches_pytorch():
    edges = torch.tensor([1e-300, -0.0, 1.5, math.nan], dtype=torch.float64)
    x = torch.cat([torch.linspace(-1, 1, 2001, dtype=torch.float64), edges])
    actual = apply("::erfinv(x)", x, "double", torch.float64, "double")
    assert_close(actual, x.erfinv(), rtol=1e-13, atol=0, equal_nan=True)


def test_erfcinv_matches_the_normal_quantile_far_into_the_tail():
    tail = torch.logspace(-300, -1, 300, dtype=torch.float64)
    x = torch.cat([tail, torch.arange(-1, 259, dtype=torch.float64) / 128])
    actual = apply("::erfcinv(x)", x, "double", torch.float64, "double")
    expected = -torch.special.ndtri(x / 2) / math.sqrt(2)
    assert_close(actual, expected, rtol=2e-15, atol=0, equal_nan=True)


def build_answer(value):
    return load_library("answer", f'extern "C" int answer() {{ return {value}; }}', ()).answer()


def test_a_library_is_built_once_and_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path / "first"))
    assert build_answer(1) == 1
    (entry,) = (tmp_path / "first" / "emulator").iterdir()
    inode = entry.stat().st_ino
    assert build_answer(1) == 1
    assert entry.stat().st_ino == inode

    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path))
    damaged = tmp_path / "emulator" / entry.name
    damaged.parent.mkdir()
    damaged.write_bytes(entry.read_bytes()[:1000])
    assert build_answer(1) == 1
    assert damaged.stat().st_size == entry.stat().st_size


def test_building_works_without_a_writable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert build_answer(2) == 2


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "absent++"))
    with pytest.raises(CompileError, match=r"needs a C\+\+17 compiler.*absent\+\+"):
        build_answer(3)


def test_the_cache_directory_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    assert cache_dir() == tmp_path / ".cache" / "distfuse"
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "xdg")
    assert cache_dir() == tmp_path / "xdg" / "distfuse"
    os.environ["DISTFUSE_CACHE_DIR"] = str(tmp_path / "chosen")
    assert cache_dir() == tmp_path / "chosen"
