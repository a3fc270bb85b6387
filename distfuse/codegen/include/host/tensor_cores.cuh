// The emulator's twin of ../tensor_cores.cuh, which says what each function means.
#pragma once

#include <types.cuh>

namespace df {

template <bool TRANSPOSED, class T> DF_INLINE void load_matrices(u32 (&words)[4], const T* tile, int place) {
  static_assert(sizeof(T) == 2);
  emulator::load_matrices(words, tile, place, TRANSPOSED);
}

template <class T> DF_INLINE void warp_multiply(f32* sums, const u32 (&left)[4], u32 right0, u32 right1) {
  emulator::warp_multiply(sums, left, right0, right1, same<T, bf16>);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T> DF_INLINE void store_matrices(T* tile, int place, const u32 (&words)[4]) {
  static_assert(sizeof(T) == 2);
  emulator::store_matrices(tile, place, words);
}

template <bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED, class T, int COUNT>
DF_INLINE void warpgroup_multiply(f32 (&sums)[COUNT], const T* lefts, int left_place, const T* rights,
                                  int right_place, int adds) {
  static_assert((same<T, bf16> || same<T, f16>) && COUNT % 16 == 0 && COUNT <= 128);
  emulator::start_product(sums, COUNT, {lefts, left_place, LEFT_TRANSPOSED},
                          {rights, right_place, RIGHT_TRANSPOSED}, same<T, bf16>, adds);
}

DF_INLINE void begin_products() { emulator::begin_products(); }
DF_INLINE void commit_products() { emulator::commit_products(); }

template <int PENDING, int COUNT> DF_INLINE void wait_products(f32 (&)[COUNT]) {
  static_assert(PENDING >= 0);
  emulator::wait_products(PENDING);
}

#endif

}  // namespace df
