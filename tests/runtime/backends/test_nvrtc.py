"""Compiling with NVRTC, and the errors when it or the driver refuses. No GPU is needed."""

import subprocess
import sys

import pytest

from distfuse.codegen.source import INCLUDE_DIR, KernelSource
from distfuse.ir.errors import CompileError, KernelError
from distfuse.runtime.backends import cuda, nvrtc


def kernel(body, bounds="32"):
    text = f"""#include <hardware.cuh>
    namespace df {{
    extern "C" __global__ void __launch_bounds__({bounds}) probe(float* data, double y) {{
      {body}
    }}
    }}"""
    return KernelSource("probe", text, "Pd", (32, 1, 1), 128)


EVERY_PRIMITIVE = kernel("""
    float x[4];
    load_bytes<16>(x, data, 4 * threadIdx.x);
    float* tile = shared_array<float>(0, 32);
    store_bytes<4>(tile, threadIdx.x, x);
    block_barrier();
    load_bytes<8>(x, tile, 0);
    unsigned bits = round_to_bf16x2(x[0], x[1]) ^ round_to_f16x2(x[2], x[3]);
    x[0] = widen_f16(shuffle_xor_word(bits, 16));
    x[1] = max_or_nan(exp2_approx(x[1]), min_or_nan(reciprocal_approx(x[2]), x[3]));
    x[2] = ::fmaf(::expf(x[2]), ::rsqrtf(x[2]), ::erfinvf(x[2]));
    x[3] = ::erfcinv(y) + ::nextafterf(::rintf(x[3]), ::hypotf(x[0], ::lgammaf(x[1])));
    store_bytes<16>(data, 4 * threadIdx.x, x);
""")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_primitive_compiles(arch):
    cubin = nvrtc.compile_cubin(EVERY_PRIMITIVE, arch)
    assert cubin.image.startswith(b"\x7fELF")
    assert b"probe" in cubin.image
    assert 8 <= cubin.registers <= 255
    assert cubin.spill_bytes == 0


def test_spills_are_counted():
    body = """
    float x[48];
    #pragma unroll
    for (int i = 0; i < 48; ++i) load_bytes<4>(x + i, data, threadIdx.x + 1024 * i);
    block_barrier();
    #pragma unroll
    for (int i = 0; i < 48; ++i) store_bytes<4>(data, threadIdx.x + 1024 * i + 1, x + i);
    """
    cubin = nvrtc.compile_cubin(kernel(body, bounds="1024, 2"), "sm_90")
    assert cubin.registers == 32
    assert cubin.spill_bytes >= 4 * (48 - 32)


def test_a_refusal_carries_the_log():
    major, minor = nvrtc.version()
    with pytest.raises(CompileError, match=rf"(?s)NVRTC {major}.{minor} .*probe.cu\(4\).*mystery"):
        nvrtc.compile_cubin(kernel("mystery();"), "sm_90")


@pytest.mark.parametrize("arch", ["sm_7", "compute_90"])
def test_an_architecture_without_machine_code_is_named(arch):
    with pytest.raises(CompileError, match=f"kernel probe for {arch}"):
        nvrtc.compile_cubin(kernel(""), arch)


def test_a_driver_that_refuses_a_kernel_is_named_beside_nvrtc(monkeypatch):
    def old_driver(kernel, function, *arguments):
        if function == "cuDriverGetVersion":
            return [11080]
        raise KernelError(f"{function} failed")

    monkeypatch.setattr(cuda, "_call", old_driver)
    source, (major, minor) = kernel(""), nvrtc.version()
    with pytest.raises(KernelError, match=f"NVRTC {major}.{minor}, .* supports CUDA 11.8"):
        cuda._load_function(source, nvrtc.compile_cubin(source, "sm_80"))


@pytest.mark.parametrize(
    ("build", "preloaded", "packages"),
    [
        (None, [], "cuda-bindings nvidia-cuda-nvrtc`"),
        ("12.6", ["libnvrtc.so.12"], "'cuda-bindings<13' nvidia-cuda-nvrtc-cu12`"),
        ("13.0", ["libnvrtc.so.13"], "cuda-bindings nvidia-cuda-nvrtc`"),
    ],
)
def test_the_nvrtc_follows_the_build_of_pytorch(build, preloaded, packages, monkeypatch):
    loaded = []
    monkeypatch.setattr("torch.version.cuda", build)
    monkeypatch.setattr("ctypes.CDLL", loaded.append)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(CompileError, match=packages):
        nvrtc._bindings.__wrapped__()
    assert loaded == preloaded


def test_backends_import_without_the_bindings_and_say_what_to_install():
    script = """if True:
        import sys
        sys.modules["cuda.bindings"] = None
        from distfuse.runtime.backends import cuda, emulator, nvrtc
        nvrtc.version()
    """
    root = INCLUDE_DIR.parents[2]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True)
    last_line = result.stderr.decode().splitlines()[-1]
    assert "CompileError: Compiling for a GPU needs NVRTC" in last_line
    assert "pip install" in last_line
