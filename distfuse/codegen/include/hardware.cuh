// Everything that only a GPU can do, and all inline PTX. The emulator has a twin of this file.
#pragma once

#define DF_INLINE __device__ __forceinline__
#define DF_NOINLINE __device__ __noinline__

namespace df {

// Memory. An access names its array and an index, so that the emulator can check its bounds.

template <int BYTES> struct Word;
template <> struct Word<1> { using type = unsigned char; };
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// One access of BYTES bytes, which must be aligned to BYTES, from global or shared memory.
template <int BYTES, class T, class I>
DF_INLINE void load_bytes(void* registers, const T* array, I index) {
  auto word = *reinterpret_cast<const typename Word<BYTES>::type*>(array + index);
  memcpy(registers, &word, BYTES);
}

template <int BYTES, class T, class I>
DF_INLINE void store_bytes(T* array, I index, const void* registers) {
  typename Word<BYTES>::type word;
  memcpy(&word, registers, BYTES);
  *reinterpret_cast<decltype(word)*>(array + index) = word;
}

// Adds to an element of global memory that other threads may add to as well. T has 4 or 8 bytes.
template <class T, class I> DF_INLINE void atomic_add(T* array, I index, T x) {
  atomicAdd(array + index, x);
}
template <class I> DF_INLINE void atomic_add(long long* array, I index, long long x) {
  atomicAdd(reinterpret_cast<unsigned long long*>(array + index), x);
}

// `count` elements of the block's shared memory, `offset` bytes in.
template <class T> DF_INLINE T* shared_array(int offset, int count) {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(reinterpret_cast<char*>(shared_memory) + offset);
}

// Threads.

DF_INLINE void block_barrier() { __syncthreads(); }

// All 32 lanes must call it.
DF_INLINE unsigned shuffle_xor_word(unsigned word, int lanes) {
  return __shfl_xor_sync(0xffffffffu, word, lanes);
}

// Conversions, to nearest even.

DF_INLINE unsigned round_to_bf16x2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DF_INLINE unsigned round_to_f16x2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DF_INLINE float widen_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Arithmetic. The approximations are within 2 ulp, and flush subnormal numbers to zero.

DF_INLINE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DF_INLINE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DF_INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DF_INLINE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

}  // namespace df
