"""Small hand-written kernels for the emulator's tests."""

import pytest

from distfuse.codegen.source import KernelSource

PRELUDE = """
#include <pipelines.cuh>
namespace df {
template <class T> DF_INLINE T get(const T* array, int i) {
  T x;
  load_bytes<sizeof(T)>(&x, array, i);
  return x;
}
template <class T, class X> DF_INLINE void put(T* array, int i, X value) {
  T x = value;
  store_bytes<sizeof(T)>(array, i, &x);
}
"""

either_order = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


def kernel(parameters, signature, body, block=(64, 1, 1), shared_bytes=0, cluster=1, tma_tiles=()):
    attribute = f"__cluster_dims__({cluster}, 1, 1)" * (cluster > 1)
    text = f"""{PRELUDE}
    extern "C" __global__ void {attribute} probe({parameters}) {{
      int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
      {body}
    }}
    }}"""
    return KernelSource("probe", text, signature, block, shared_bytes, cluster, tma_tiles=tma_tiles)


def one_of(cases):
    """Returns code that runs the case numbered by the parameter `fault`, so all share one build."""
    return "\n".join(
        f"if (fault == {n}) {{ {body} }}" for n, (body, _) in enumerate(cases.values())
    )
