// The host emulation of ../hardware.cuh, which documents each function.
#pragma once

#include "builtins.h"
#include "runtime.h"

#define DF_INLINE inline
#define DF_NOINLINE inline

namespace df {

// Memory.

template <int BYTES>
constexpr bool is_word_size = BYTES == 1 || BYTES == 2 || BYTES == 4 || BYTES == 8 || BYTES == 16;

template <int BYTES, class T, class I>
DF_INLINE void load_bytes(void* registers, const T* array, I index) {
  static_assert(is_word_size<BYTES>);
  void* address = emulator::locate(array, index, sizeof(T), BYTES, emulator::Access::read);
  memcpy(registers, address, BYTES);
}

template <int BYTES, class T, class I>
DF_INLINE void store_bytes(T* array, I index, const void* registers) {
  static_assert(is_word_size<BYTES>);
  void* writable = array;  // as on the GPU, a const array does not compile
  void* address = emulator::locate(writable, index, sizeof(T), BYTES, emulator::Access::write);
  memcpy(address, registers, BYTES);
}

template <class T, class I>
DF_INLINE void load_vector_if(bool wanted, unsigned* words, const T* array, I index) {
  if (wanted) load_bytes<16>(words, array, index);
}

template <class T, class I> DF_INLINE void atomic_add(T* array, I index, T x) {
  T total;
  load_bytes<sizeof(T)>(&total, array, index);
  total += x;
  store_bytes<sizeof(T)>(array, index, &total);
}

template <class T> DF_INLINE T* shared_array(int offset, int count) {
  return static_cast<T*>(emulator::declare_shared(offset, count, sizeof(T)));
}

template <class T> DF_INLINE unsigned misalignment(const T* array) {
  return reinterpret_cast<unsigned long long>(array) % 16;
}

// cp.async.

template <class T, class I, class J>
DF_INLINE void cp_async(T* tile, I place, const T* array, J index, int bytes) {
  emulator::cp_async(tile, place, array, index, sizeof(T), bytes);
}

template <class T, class I, class J, class K>
DF_INLINE void cp_async_if(bool wanted, T* tile, I place, const T* array, int row, J pitch, K index) {
  cp_async(tile, place, array, static_cast<long long>(row) * pitch + index, wanted ? 16 : 0);
}

DF_INLINE void cp_async_commit() { emulator::cp_async_commit(); }

template <int PENDING> DF_INLINE void cp_async_wait() {
  static_assert(PENDING >= 0);
  emulator::cp_async_wait(PENDING);
}

// Clusters and DSMEM.

DF_INLINE void dsmem_mbarrier_init(long long* mbarriers, int count) {
  for (int which = 0; which < count; ++which) emulator::mbarrier_init(mbarriers, which, 1);
}

DF_INLINE void cluster_arrive() { emulator::cluster_arrive(); }
DF_INLINE void cluster_wait() { emulator::cluster_wait(); }

template <class T, class I>
DF_INLINE void dsmem_store(T* array, I index, T x, long long* mbarriers, int which, int rank) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  emulator::dsmem_store(array, index, &x, sizeof x, mbarriers, which, rank);
}

DF_INLINE void mbarrier_arrive_expect_tx(long long* mbarriers, int which, int bytes) {
  emulator::mbarrier_arrive(mbarriers, which, emulator::running_rank(), bytes);
}

DF_INLINE void dsmem_mbarrier_wait(long long* mbarriers, int which, int parity) {
  emulator::mbarrier_wait(mbarriers, which, parity);
}

DF_INLINE void pdl_wait() {}
DF_INLINE void pdl_trigger() {}

// Threads.

DF_INLINE void assume(bool) {}

// The caller's line tells apart barriers on the two sides of a branch.
DF_INLINE void block_barrier(int line = __builtin_LINE()) { emulator::wait_at_barrier(line); }

DF_INLINE void scheduling_fence() {}

DF_INLINE unsigned shuffle_xor_word(unsigned word, int lanes) {
  return emulator::shuffle_xor(word, lanes);
}

DF_INLINE unsigned lanes_with_equal_word(unsigned word) {
  const unsigned lane = (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
  unsigned lanes = 1u << lane;
  for (int distance = 1; distance < 32; ++distance)
    lanes |= unsigned(emulator::shuffle_xor(word, distance) == word) << (lane ^ distance);
  return lanes;
}

DF_INLINE int count_bits(unsigned word) { return __builtin_popcount(word); }

// Conversions.

DF_INLINE unsigned round_to_bf16x2(float low, float high) {
  return emulator::narrow_to_bf16(high) << 16 | emulator::narrow_to_bf16(low);
}

DF_INLINE unsigned round_to_f16x2(float low, float high) {
  return emulator::narrow_to_f16(high) << 16 | emulator::narrow_to_f16(low);
}

DF_INLINE float widen_f16(unsigned short bits) { return emulator::widen_from_f16(bits); }

// Arithmetic.

DF_INLINE unsigned funnel_shift(unsigned low, unsigned high, int bits) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> (bits & 31);
}

DF_INLINE float flush_subnormal(float x) { return ::fabsf(x) < 0x1p-126f ? ::copysignf(0, x) : x; }

DF_INLINE float exp2_approx(float x) { return flush_subnormal(::exp2f(x)); }

DF_INLINE float reciprocal_approx(float x) { return flush_subnormal(1 / flush_subnormal(x)); }

// Rounds to 11 bits, so that results here are no better than on a GPU.
DF_INLINE float tanh_approx(float x) {
  float exact = ::tanhf(x), large = exact * (0x1p13f + 1);
  return large - (large - exact);
}

// The GPU orders -0 before +0.
DF_INLINE float max_or_nan(float a, float b) {
  if (a != a || b != b) return __builtin_nanf("");
  return a > b || (a == b && __builtin_signbit(b)) ? a : b;
}

DF_INLINE float min_or_nan(float a, float b) {
  if (a != a || b != b) return __builtin_nanf("");
  return a < b || (a == b && __builtin_signbit(a)) ? a : b;
}

}  // namespace df
