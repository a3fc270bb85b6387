"""Loading and launching hand-written kernels on a GPU: arguments, streams, threads and contexts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from distfuse.codegen.source import KernelSource
from distfuse.ir.errors import KernelError
from distfuse.runtime.backends import cuda, emulator

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def kernel(parameters, signature, body, shared_bytes=0):
    text = f"""#include <hardware.cuh>
    namespace df {{
    extern "C" __global__ void probe({parameters}) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      {body}
    }}
    }}"""
    return KernelSource("probe", text, signature, (32, 1, 1), shared_bytes)


SCALE = kernel(
    "const float* in, float* out, float factor",
    "PPf",
    "float x; load_bytes<4>(&x, in, i); x *= factor; store_bytes<4>(out, i, &x);",
)


def ramp(device=GPU):
    return torch.arange(64.0, device=device)


def test_numbers_of_every_type_arrive():
    body = """
    double values[] = {double(a), b, double(c), d, double(e)};
    if (i < 5) store_bytes<8>(out, i, values + i);
    """
    source = kernel("bool a, double b, int c, double* out, float d, long long e", "?diPfq", body)
    launch, out = cuda.load(source, GPU), torch.empty(5, dtype=torch.float64, device=GPU)
    launch(1, 1, 1, True, 0.1, -3, out, 1.5, -(2**40))
    assert out.tolist() == [1, 0.1, -3, 1.5, -(2**40)]
    with pytest.raises(KernelError, match="probe: an argument does not fit"):
        launch(1, 1, 1, True, 0.1, 2**31, out, 1.5, 0)


def test_a_kernel_is_loaded_once(monkeypatch):
    cuda.load(SCALE, GPU)
    monkeypatch.setattr(cuda, "_load_function", pytest.fail)
    x = ramp()
    cuda.load(SCALE, GPU)(2, 1, 1, x, x, 2.0)
    assert torch.equal(x, ramp() * 2)


def test_an_empty_grid_does_nothing():
    x = ramp()
    cuda.load(SCALE, GPU)(2, 0, 1, x, x, 2.0)
    assert torch.equal(x, ramp())


def test_a_refused_launch_names_the_kernel_and_the_drivers_error():
    with pytest.raises(KernelError, match=r"probe: .*\(1, 65536, 1\) .*CUDA_ERROR_INVALID_VALUE"):
        cuda.load(SCALE, GPU)(1, 65536, 1, ramp(), ramp(), 1.0)


def test_shared_memory_may_exceed_the_default_limit_but_not_the_gpus():
    body = """
    int* tile = shared_array<int>(90 * 1024 - 128, 32);
    store_bytes<4>(tile, i, &i);
    block_barrier();
    int mirrored;
    load_bytes<4>(&mirrored, tile, 31 - i);
    store_bytes<4>(out, i, &mirrored);
    """
    out = torch.empty(32, dtype=torch.int32, device=GPU)
    cuda.load(kernel("int* out", "P", body, shared_bytes=90 * 1024), GPU)(1, 1, 1, out)
    assert out.tolist() == list(reversed(range(32)))
    with pytest.raises(KernelError, match="probe: its request for 1048576 bytes of shared memory"):
        cuda.load(kernel("int* out", "P", body, shared_bytes=2**20), GPU)


def test_a_launch_follows_a_slow_producer_on_the_current_stream():
    launch, x, out = cuda.load(SCALE, GPU), ramp(), ramp()
    launch(2, 1, 1, x, out, 1.0)
    x.clone().add_(1)  # loading a kernel waits for the GPU, which would hide a wrong stream
    torch.cuda.synchronize(GPU)
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        torch.cuda._sleep(100_000_000)
        x.add_(1)
        launch(2, 1, 1, x, out, 2.0)
    torch.cuda.synchronize(GPU)
    assert torch.equal(out, (ramp() + 1) * 2)


def test_a_graph_replays_each_launch_on_new_input_even_if_loaded_during_capture():
    x, out = ramp(), ramp()
    unseen = KernelSource("probe", SCALE.text + "\n", "PPf", SCALE.block, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(GPU), torch.cuda.graph(graph, stream=torch.cuda.Stream(GPU)):
        launch = cuda.load(unseen, GPU)
        launch(2, 1, 1, x, out, 2.0)
        launch(2, 1, 1, out, out, 3.0)
    x.add_(1)
    graph.replay()
    assert torch.equal(out, (ramp() + 1) * 6)


def test_new_threads_launch_at_once_with_their_own_arguments():
    launch, x = cuda.load(SCALE, GPU), ramp()
    out = torch.zeros(4, 200, 64, device=GPU)
    rows = [list(part) for part in out]
    together = threading.Barrier(4)

    def work(worker):
        together.wait()
        for step, row in enumerate(rows[worker]):
            launch(2, 1, 1, x, row, worker * 200 + step)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert torch.equal(out, torch.arange(800.0, device=GPU).view(4, 200, 1) * x)


def test_a_launch_on_another_device_leaves_the_current_one_alone():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = torch.device("cuda", 1)
    x = ramp(other)
    with torch.cuda.device(GPU):
        cuda.load(SCALE, other)(2, 1, 1, x, x, 2.0)
        assert torch.cuda.current_device() == GPU.index
    assert torch.equal(x, ramp(other) * 2)


def test_a_launch_leaves_a_context_that_the_program_made_current():
    launch, x = cuda.load(SCALE, GPU), ramp()
    (handle,) = cuda._call("test", "cuDeviceGet", GPU.index)
    parameters = [None] if cuda._driver().CUDA_VERSION >= 13000 else []
    (own,) = cuda._call("test", "cuCtxCreate", *parameters, 0, handle)
    try:
        launch(2, 1, 1, x, x, 2.0)
        (current,) = cuda._call("test", "cuCtxGetCurrent")
        assert int(current) == int(own)
    finally:
        cuda._call("test", "cuCtxDestroy", own)
    assert torch.equal(x, ramp() * 2)


def test_parameters_may_take_more_than_4_kb():
    names = [f"n{k}" for k in range(1000)]
    parameters = ", ".join(["long long* out", *(f"long long {name}" for name in names)])
    body = f"long long total = {' + '.join(names[::111])}; store_bytes<8>(out, i, &total);"
    out = torch.empty(32, dtype=torch.int64, device=GPU)
    cuda.load(kernel(parameters, "P" + "q" * 1000, body), GPU)(1, 1, 1, out, *range(1000))
    assert out.tolist() == [sum(range(0, 1000, 111))] * 32


def test_the_host_emulation_header_agrees_with_the_hardware():
    body = """
    float x;
    unsigned short half;
    load_bytes<4>(&x, in, i);
    memcpy(&half, &x, 2);
    unsigned bits[] = {round_to_bf16x2(x, -x), round_to_f16x2(x, -x), shuffle_xor_word(i, 5), 0};
    float y[] = {widen_f16(half), exp2_approx(x), reciprocal_approx(x), max_or_nan(x, 1.0f)};
    store_bytes<16>(exact, 4 * i, bits);
    store_bytes<16>(close, 4 * i, y);
    """
    source = kernel("const float* in, unsigned* exact, float* close", "PPP", body)
    x = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).view(torch.float32)

    def run(launch, x):
        exact, close = x.new_empty(len(x), 4, dtype=torch.int32), x.new_empty(len(x), 4)
        launch(len(x) // 32, 1, 1, x, exact, close)
        return exact.cpu(), close.cpu()

    emulated, real = run(emulator.load(source), x), run(cuda.load(source, GPU), x.to(GPU))
    assert torch.equal(emulated[0], real[0])
    assert_close(emulated[1], real[1], rtol=2**-21, atol=0, equal_nan=True)
