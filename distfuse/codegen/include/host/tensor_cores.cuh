// The host emulation of ../tensor_cores.cuh, which documents each function.
#pragma once

#include <types.cuh>

namespace df {

template <bool TRANSPOSED, class T> DF_INLINE void ldmatrix(u32 (&words)[4], const T* tile, int place) {
  static_assert(sizeof(T) == 2);
  emulator::ldmatrix(words, tile, place, TRANSPOSED);
}

template <class T> DF_INLINE void mma_sync(f32* acc, const u32 (&a)[4], u32 b0, u32 b1) {
  emulator::mma_sync(acc, a, b0, b1, same<T, bf16>);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class T> DF_INLINE void stmatrix(T* tile, int place, const u32 (&words)[4]) {
  static_assert(sizeof(T) == 2);
  emulator::stmatrix(tile, place, words);
}

template <bool A_TRANSPOSED, bool B_TRANSPOSED, class T, int COUNT>
DF_INLINE void wgmma(f32 (&acc)[COUNT], const T* a_smem, int a_offset, const T* b_smem,
                     int b_offset, int adds) {
  static_assert((same<T, bf16> || same<T, f16>) && COUNT % 16 == 0 && COUNT <= 128);
  emulator::wgmma(acc, COUNT, {a_smem, a_offset, A_TRANSPOSED},
                  {b_smem, b_offset, B_TRANSPOSED}, same<T, bf16>, adds);
}

DF_INLINE void wgmma_fence() { emulator::wgmma_fence(); }
DF_INLINE void wgmma_commit() { emulator::wgmma_commit(); }

template <int PENDING, int COUNT> DF_INLINE void wgmma_wait(f32 (&)[COUNT]) {
  static_assert(PENDING >= 0);
  emulator::wgmma_wait(PENDING);
}

#endif

}  // namespace df
