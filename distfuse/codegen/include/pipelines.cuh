// The hardware by which warps hand each other tiles. The emulator has a twin of this file.
#pragma once

#include <hardware.cuh>

namespace df {

// A gate is a word of shared memory. A round of it ends once it has had all its arrivals, and the
// bytes that they announced. Whoever awaits the round sees what those who arrived did before.

// One thread calls it, before a barrier of all who use the gates.
DF_INLINE void open_gates(long long* gates, int count, int arrivals) {
  for (int gate = 0; gate < count; ++gate)
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(gates + gate)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

DF_INLINE void arrive(long long* gates, int gate) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
               :: "r"(shared_address(gates + gate)) : "memory");
}

// Arrives once all of this thread's `copy_async` calls so far have landed.
DF_INLINE void arrive_after_copies(long long* gates, int gate) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(shared_address(gates + gate)) : "memory");
}

// Until the round of this parity has ended. The first is even, and an odd one ended before it.
DF_INLINE void await_gate(long long* gates, int gate, int parity) {
#if __CUDA_ARCH__ >= 900
#define DF_WAIT "mbarrier.try_wait"
#else
#define DF_WAIT "mbarrier.test_wait"
#endif
  asm volatile("{ .reg .pred ended; again: " DF_WAIT ".parity.shared.b64 ended, [%0], %1; @!ended bra again; }"
               :: "r"(shared_address(gates + gate)), "r"(parity) : "memory");
#undef DF_WAIT
}

#if __CUDA_ARCH__ >= 900

// At the gate of block `rank` of the cluster.
DF_INLINE void arrive_at(long long* gates, int gate, int rank) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               "mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
               :: "r"(shared_address(gates + gate)), "r"(rank) : "memory");
}

// The boxes that bring these bytes may land before or after.
DF_INLINE void arrive_expecting(long long* gates, int gate, int bytes) { expect_mail(gates, gate, bytes); }

// Bulk copies. The host describes a tensor and the shape of a box; the copy engine lays a box out
// densely, with zeros for what lies outside the tensor. Coordinates go from the fastest axis up.

struct alignas(64) TensorMap { unsigned long long opaque[16]; };
#define DF_TENSOR_MAP const __grid_constant__ TensorMap

DF_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}

// Orders this thread's accesses to shared memory before the boxes that will overwrite it.
DF_INLINE void fence_boxes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// To the same place, aligned to 128 bytes, and the same gate in each of the cluster's BLOCKS
// blocks; with 1, to this block alone.
template <int BLOCKS, class T, class... I>
DF_INLINE void load_box(T* tile, int place, const TensorMap& map, long long* gates, int gate, I... corner) {
  const int at[5] = {int(corner)...};
#define DF_COPY(axes, coordinates, multicast, blocks)                                              \
  asm volatile("cp.async.bulk.tensor." #axes "d.shared::cluster.global.mbarrier::complete_tx::bytes" \
               multicast " [%0], [%1, {" coordinates "}], [%2]" blocks ";"                         \
               :: "r"(shared_address(tile + place)), "l"(&map), "r"(shared_address(gates + gate)), \
                  "h"(short((1 << BLOCKS) - 1)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),   \
                  "r"(at[4]) : "memory")
#define DF_BOX(axes, coordinates)                                                                  \
  if constexpr (sizeof...(I) == axes && BLOCKS == 1) DF_COPY(axes, coordinates, "", "");           \
  if constexpr (sizeof...(I) == axes && BLOCKS > 1) DF_COPY(axes, coordinates, ".multicast::cluster", ", %3");
  DF_BOX(1, "%4") DF_BOX(2, "%4, %5") DF_BOX(3, "%4, %5, %6") DF_BOX(4, "%4, %5, %6, %7")
  DF_BOX(5, "%4, %5, %6, %7, %8")
#undef DF_BOX
#undef DF_COPY
}

#endif

// Counters in global memory, by which blocks take turns.

// The count before this call added one.
template <class I> DF_INLINE int take_ticket(int* counters, I index) { return atomicAdd(counters + index, 1); }

// Whoever awaits this count sees what this thread stored before, or saw at a barrier.
template <class I> DF_INLINE void publish_count(int* counters, I index, int count) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" :: "l"(counters + index), "r"(count) : "memory");
}

template <class I> DF_INLINE void await_count(int* counters, I index, int count) {
  int seen;
  do {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(counters + index) : "memory");
  } while (seen != count);
}

// Warps. All 32 lanes must make each of these calls.

DF_INLINE void warp_barrier() { __syncwarp(); }

DF_INLINE unsigned shuffle_word(unsigned word, int lane) { return __shfl_sync(0xffffffffu, word, lane); }

}  // namespace df
