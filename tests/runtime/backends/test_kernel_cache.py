"""Cubins in memory and in the cache directory, whatever happens to that directory."""

import contextlib
import functools
import os
import resource
import stat
from dataclasses import replace

import pytest
import torch

import distfuse as df
from distfuse.codegen.source import KernelSource
from distfuse.runtime.backends import nvrtc
from distfuse.runtime.backends.kernel_cache import KERNELS, KernelCache
from distfuse.runtime.cache import directory
from tests.processes import run_script

pytestmark = pytest.mark.usefixtures("empty_cache")

TEXT = 'namespace df { extern "C" __global__ void fill(int* out) { *out = %d; } }'
compile_afresh = functools.cache(nvrtc.compile_cubin)


def kernel(value):
    return KernelSource("fill", TEXT % value, "P", (1, 1, 1), 0)


@pytest.fixture
def compiled(monkeypatch):
    """The arguments of each compilation."""
    calls = []

    def noting(*arguments):
        calls.append(arguments)
        return compile_afresh(*arguments)

    monkeypatch.setattr(nvrtc, "compile_cubin", noting)
    return calls


def check_from_disk(value):
    """As a new process would get it."""
    _, cubin = KernelCache(1 << 20).get(kernel(value), "sm_80")
    assert cubin == compile_afresh(kernel(value), "sm_80")


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_kernel_is_compiled_once(compiled, empty_cache):
    check_from_disk(1)
    check_from_disk(1)
    assert len(compiled) == len(files(empty_cache)) == 1
    assert stat.S_IMODE(empty_cache.stat().st_mode) == 0o700


def test_the_key_covers_all_that_a_cubin_depends_on(monkeypatch):
    keys = [
        nvrtc.key_of(kernel(1), "sm_80"),
        nvrtc.key_of(kernel(2), "sm_80"),
        nvrtc.key_of(replace(kernel(1), name="other"), "sm_80"),
        nvrtc.key_of(kernel(1), "sm_90"),
    ]
    major, minor = nvrtc.version()
    changes = {
        "VERSION": "99.0",
        "version": lambda: (major, minor + 1),
        "headers_digest": lambda: "edited",
        "_options": lambda arch: ["--use_fast_math"],
    }
    for name, changed in changes.items():
        with monkeypatch.context() as patch:
            patch.setattr(nvrtc, name, changed)
            keys.append(nvrtc.key_of(kernel(1), "sm_80"))
    assert len(set(keys)) == 8
    monkeypatch.setattr(nvrtc, "INCLUDE_DIR", "installed/elsewhere")
    assert nvrtc.key_of(kernel(1), "sm_80") == keys[0]


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:999] + bytes([own[999] ^ 4]) + own[1000:],
        lambda own, other: b"someone else's notes",
        lambda own, other: other,
    ],
    ids=["empty", "truncated", "flipped", "not a cache file", "for another GPU"],
)
def test_a_bad_entry_is_rebuilt(damage, compiled, empty_cache):
    check_from_disk(1)
    (entry,) = files(empty_cache)
    KERNELS.get(kernel(1), "sm_90")
    (other,) = set(files(empty_cache)) - {entry}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    check_from_disk(1)
    check_from_disk(1)
    assert [arch for _, arch in compiled] == ["sm_80", "sm_90", "sm_80"]


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_costs_only_time(empty_cache):
    compile_afresh(kernel(1), "sm_80")
    with full_disk():
        check_from_disk(1)
    assert files(empty_cache) == []


def test_a_directory_that_cannot_be_made_costs_only_time(compiled, empty_cache):
    empty_cache.touch()
    for _ in range(2):
        KERNELS.get(kernel(1), "sm_80")
    check_from_disk(1)
    assert len(compiled) == 2


def test_a_read_only_disk_still_serves(compiled, empty_cache, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(30, "Read-only file system")

    check_from_disk(1)
    for name in ("os.utime", "os.mkdir", "os.unlink", "os.open"):
        monkeypatch.setattr(name, refuse)  # permissions would not stop root
    check_from_disk(1)
    check_from_disk(2)
    assert len(compiled) == 2
    assert len(files(empty_cache)) == 1


WRITERS = """
import multiprocessing, resource, signal
from distfuse.runtime.backends.kernel_cache import KERNELS
from tests.runtime.backends.test_kernel_cache import compile_afresh, kernel

def die_while_writing():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    KERNELS.get(kernel(0), "sm_80")

def write():
    barrier.wait()
    assert [KERNELS.get(kernel(k), "sm_80")[1] for k in range(4)] == expected

def run(*targets):
    processes = [context.Process(target=target) for target in targets]
    for process in processes:
        process.start()
    return [process.join() or process.exitcode for process in processes]

context = multiprocessing.get_context("fork")
barrier, expected = context.Barrier(8), [compile_afresh(kernel(k), "sm_80") for k in range(4)]
assert run(die_while_writing) == [-signal.SIGXFSZ]
assert run(*[write] * 8) == [0] * 8
"""


def test_eight_writers_and_a_killed_one_warm_the_cache_for_this_process(compiled, empty_cache):
    run_script(WRITERS)
    assert sorted(path.suffix for path in files(empty_cache)) == [".dfus"] * 4 + [".draft"]
    for value in range(4):
        check_from_disk(value)
    assert compiled == []


def test_memory_keeps_the_cubins_used_last():
    cache = KernelCache(2 * len(compile_afresh(kernel(1), "sm_80").image))
    first, _, _, third = (cache.get(kernel(value), "sm_80")[0] for value in (1, 2, 1, 3))
    assert list(cache.snapshot()) == [first, third]


def test_a_folder_keeps_the_files_used_last(empty_cache):
    def store(name):
        directory.store(empty_cache / name, bytes(1000), folder_bytes=3500)

    for age, name in enumerate("abc"):
        store(name)
        os.utime(empty_cache / name, (age, age))
    directory.fetch(empty_cache / "a")
    store("d")
    assert [path.name for path in files(empty_cache)] == ["a", "c", "d"]


def test_a_file_carries_kernels_to_another_directory(compiled, tmp_path, monkeypatch):
    _, cubin = KERNELS.get(kernel(1), "sm_80")
    df.FusionCache.get().serialize(tmp_path / "saved")
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path / "elsewhere"))
    df.FusionCache.reset()
    assert KERNELS.snapshot() == {}
    df.FusionCache.get().deserialize(tmp_path / "saved")
    assert KERNELS.get(kernel(1), "sm_80")[1] == cubin
    assert KERNELS.get(kernel(1), "sm_90")[1] != cubin
    assert [arch for _, arch in compiled] == ["sm_80", "sm_90"]
    assert "Kernels: 2 in memory, 0 read from disk, 1 compiled" in df.FusionCache.get().stats()


SOFTMAX = """
import sys, torch, distfuse as df
from distfuse.runtime.backends import nvrtc
from tests.support import check

action, file = sys.argv[1:]
if action != "compile":
    del nvrtc.compile_cubin
if action == "load":
    df.FusionCache.get().deserialize(file)
for width in (64, 100, 101):
    x = torch.randn(8, width, device="cuda")
    check(lambda ops, x: ops.exp(x) / ops.sum(ops.exp(x), [1], True), lambda x: x.softmax(1), [x])
df.FusionCache.get().serialize(file)
"""


@pytest.mark.gpu
def test_a_second_process_compiles_nothing(empty_cache, tmp_path):
    run_script(SOFTMAX, "compile", tmp_path / "saved")
    assert files(empty_cache)
    run_script(SOFTMAX, "find", tmp_path / "unused")
    run_script(SOFTMAX, "load", tmp_path / "saved", DISTFUSE_CACHE_DIR=str(tmp_path / "other"))


@pytest.mark.gpu
def test_results_stay_right_when_every_entry_is_damaged(empty_cache):
    def run():
        df.FusionCache.reset()
        with df.FusionDefinition() as fd:
            fd.add_output(fd.define_tensor([-1]) * 3)
        assert fd.execute([torch.ones(2, device="cuda")])[0].tolist() == [3, 3]
        return df.FusionCache.get().stats()

    assert "0 read from disk, 1 compiled" in run()
    for entry in files(empty_cache):
        entry.write_bytes(entry.read_bytes()[:-100])
    assert "0 read from disk, 1 compiled" in run()
    assert "1 read from disk, 0 compiled" in run()
