// The basic GPU instructions: memory accesses, cp.async, clusters, barriers and conversions. The
// emulator replaces this file with host/hardware.cuh.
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

// Makes one access of BYTES bytes, which must be aligned to BYTES, to global or shared memory.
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

// Replaces four words with 16 aligned bytes of global memory, if `wanted`. Given a branch instead,
// the compiler unpacks the words inside it, and so waits for each load before it issues the next.
template <class T, class I>
DF_INLINE void load_vector_if(bool wanted, unsigned* words, const T* array, I index) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(array + index), "r"(unsigned(wanted)) : "memory");
}

// Adds to an element of global memory that other threads may add to as well. T has 4 or 8 bytes.
template <class T, class I> DF_INLINE void atomic_add(T* array, I index, T x) {
  atomicAdd(array + index, x);
}
template <class I> DF_INLINE void atomic_add(long long* array, I index, long long x) {
  atomicAdd(reinterpret_cast<unsigned long long*>(array + index), x);
}

// Returns an array of `count` elements, `offset` bytes into the block's dynamic shared memory.
template <class T> DF_INLINE T* shared_array(int offset, int count) {
  extern __shared__ __align__(1024) uint4 shared_memory[];
  return reinterpret_cast<T*>(reinterpret_cast<char*>(shared_memory) + offset);
}

// Returns how many bytes the array starts after a multiple of 16.
template <class T> DF_INLINE unsigned misalignment(const T* array) {
  return reinterpret_cast<unsigned long long>(array) % 16;
}

template <class T> DF_INLINE unsigned shared_address(T* element) {
  return static_cast<unsigned>(__cvta_generic_to_shared(element));
}

// cp.async. Until the thread has waited for a copy, the content of its destination is undefined.

// Fills 16 aligned bytes of shared memory: the first `bytes` from global memory, the rest with 0.
template <class T, class I, class J>
DF_INLINE void cp_async(T* tile, I place, const T* array, J index, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(tile + place)), "l"(array + index), "r"(bytes) : "memory");
}

// Fills them from `index` in a row of global memory if `wanted`, and otherwise with 0, whatever the
// row. Its address takes one instruction if the copies share their `index`.
template <class T, class I, class J, class K>
DF_INLINE void cp_async_if(bool wanted, T* tile, I place, const T* array, int row, J pitch, K index) {
  const char* from = reinterpret_cast<const char*>(array + index);
  asm("" : "+l"(from));
  from += row * (pitch * static_cast<long long>(sizeof(T)));
  asm volatile("{ .reg .pred ignored; setp.eq.u32 ignored, %2, 0;"
               "cp.async.cg.shared.global [%0], [%1], 16, ignored; }"
               :: "r"(shared_address(tile + place)), "l"(from), "r"(unsigned(wanted)) : "memory");
}

// Commits, as a group, the copies that this thread has started since its last commit.
DF_INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest PENDING.
template <int PENDING> DF_INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Clusters and distributed shared memory (DSMEM), from sm_90 on. A block stores into another's
// shared memory asynchronously, and an mbarrier in the receiving block counts the bytes. A phase of
// it completes once the bytes that `mbarrier_arrive_expect_tx` announced have all arrived.

#if __CUDA_ARCH__ >= 900

// Initialises mbarriers with an arrival count of 1. One thread calls it, before `cluster_arrive`.
DF_INLINE void dsmem_mbarrier_init(long long* mbarriers, int count) {
  for (int which = 0; which < count; ++which)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(shared_address(mbarriers + which)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// These are the two halves of a barrier among all threads of the cluster.
DF_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DF_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores `x`, of 4 or 8 bytes, in block `rank` of the cluster, and signals that block's mbarrier.
template <class T, class I>
DF_INLINE void dsmem_store(T* array, I index, T x, long long* mbarriers, int which, int rank) {
  unsigned place, mbarrier;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(place) : "r"(shared_address(array + index)), "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mbarrier) : "r"(shared_address(mbarriers + which)), "r"(rank));
  unsigned long long bits = 0;
  memcpy(&bits, &x, sizeof x);
  if constexpr (sizeof(T) == 4)
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 :: "r"(place), "r"(unsigned(bits)), "r"(mbarrier) : "memory");
  else
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                 :: "r"(place), "l"(bits), "r"(mbarrier) : "memory");
}

// Arrives, and adds `bytes` to what the phase expects. Those bytes may come before or after.
DF_INLINE void mbarrier_arrive_expect_tx(long long* mbarriers, int which, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(mbarriers + which)), "r"(bytes) : "memory");
}

// Waits for the phase of this parity, the first being even. Its DSMEM stores are then visible.
DF_INLINE void dsmem_mbarrier_wait(long long* mbarriers, int which, int parity) {
  unsigned ended;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended) : "r"(shared_address(mbarriers + which)), "r"(parity) : "memory");
  } while (!ended);
}

// Programmatic dependent launch (PDL): waits until the stream's previous kernel has ended, and its
// stores are visible.
DF_INLINE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Once all blocks have called this, the stream's next kernel may start, and run up to `pdl_wait`.
DF_INLINE void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;"); }

#endif

// Threads.

// Tells the compiler a fact about the launch, so that it can drop checks that cannot fail.
DF_INLINE void assume(bool fact) { __builtin_assume(fact); }

DF_INLINE void block_barrier() { __syncthreads(); }

// The compiler moves no memory access across this. It waits for nothing.
DF_INLINE void scheduling_fence() { __syncwarp(__activemask()); }

// All 32 lanes must call it.
DF_INLINE unsigned shuffle_xor_word(unsigned word, int lanes) {
  return __shfl_xor_sync(0xffffffffu, word, lanes);
}

// Returns a bit for each lane that passes the same word. All 32 lanes must call it.
DF_INLINE unsigned lanes_with_equal_word(unsigned word) { return __match_any_sync(0xffffffffu, word); }

DF_INLINE int count_bits(unsigned word) { return __popc(word); }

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

#if __CUDA_ARCH__ >= 890
// What is too large, even an infinity, becomes the largest finite number, and NaN loses its sign.
template <bool IS_E4M3> DF_INLINE unsigned saturate_to_f8x2(float low, float high) {
  unsigned short bits;
  if constexpr (IS_E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}
#endif

DF_INLINE float widen_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Arithmetic. The approximations are within 2 ulp, and flush subnormal numbers to zero.

// Returns the word that starts `bits` bits into `low` and continues in `high`.
DF_INLINE unsigned funnel_shift(unsigned low, unsigned high, int bits) {
  return __funnelshift_r(low, high, bits);
}

DF_INLINE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DF_INLINE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// This one is coarser: its relative error is at most 2^-11.
DF_INLINE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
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
