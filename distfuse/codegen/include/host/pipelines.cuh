// The emulator's twin of ../pipelines.cuh, which says what each function means.
#pragma once

#include <hardware.cuh>

namespace df {

// Gates.

DF_INLINE void open_gates(long long* gates, int count, int arrivals) {
  for (int gate = 0; gate < count; ++gate) emulator::open_gate(gates, gate, arrivals);
}

DF_INLINE void arrive_at(long long* gates, int gate, int rank) { emulator::arrive(gates, gate, rank, 0); }

DF_INLINE void arrive(long long* gates, int gate) { arrive_at(gates, gate, emulator::running_rank()); }

DF_INLINE void arrive_expecting(long long* gates, int gate, int bytes) { expect_mail(gates, gate, bytes); }

DF_INLINE void arrive_after_copies(long long* gates, int gate) { emulator::arrive_after_copies(gates, gate); }

DF_INLINE void await_gate(long long* gates, int gate, int parity) { emulator::await_gate(gates, gate, parity); }

// Bulk copies.

using emulator::TensorMap;
#define DF_TENSOR_MAP const TensorMap

DF_INLINE void prefetch_map(const TensorMap&) {}

DF_INLINE void fence_boxes() {}

template <int BLOCKS, class T, class... I>
DF_INLINE void load_box(T* tile, int place, const TensorMap& map, long long* gates, int gate, I... corner) {
  const int at[5] = {int(corner)...};
  emulator::load_box(tile, place, sizeof(T), map, gates, gate, BLOCKS, at, sizeof...(I));
}

// Counters.

template <class I> DF_INLINE int take_ticket(int* counters, I index) {
  int count;
  load_bytes<sizeof count>(&count, counters, index);
  atomic_add(counters, index, 1);
  return count;
}

template <class I> DF_INLINE void publish_count(int* counters, I index, int count) {
  store_bytes<sizeof count>(counters, index, &count);
}

template <class I> DF_INLINE void await_count(int* counters, I index, int count) {
  emulator::await_count(counters, index, count);
}

// Warps.

DF_INLINE void warp_barrier() { emulator::warp_barrier(); }

DF_INLINE unsigned shuffle_word(unsigned word, int lane) { return emulator::shuffle(word, lane); }

}  // namespace df
