// Moving elements between memory, registers and the lanes of a warp.
#pragma once

#include <types.cuh>

namespace df {

template <class T, class I> DF_INLINE T load(const T* array, I index) {
  T x;
  load_bytes<sizeof(T)>(&x, array, index);
  return x;
}

template <class T, class I> DF_INLINE void store(T* array, I index, exactly<T> x) {
  store_bytes<sizeof(T)>(array, index, &x);
}

// N elements in the words that they were loaded as. Unpacking only at the point of use means
// that nothing waits for a load before the next load is issued.
template <class T, int N> struct Pack {
  u32 words[(N * sizeof(T) + 3) / 4];

  DF_INLINE T operator[](int lane) const {
    T x;
    if constexpr (sizeof(T) < 4) {
      u32 word = words[lane * sizeof(T) / 4] >> (lane * sizeof(T) % 4 * 8);
      memcpy(&x, &word, sizeof x);
    } else {
      memcpy(&x, &words[lane * sizeof(T) / 4], sizeof x);
    }
    return x;
  }
};

// In accesses of BYTES bytes each.
template <int BYTES, class T, int N, class I>
DF_INLINE void load_pack(Pack<T, N>& pack, const T* array, I index) {
#pragma unroll
  for (int at = 0; at < N * int(sizeof(T)); at += BYTES)
    load_bytes<BYTES>(reinterpret_cast<char*>(pack.words) + at, array, index + at / int(sizeof(T)));
}

// At the ragged end of a tensor, where only the first `valid` elements exist.
template <int BYTES, class T, int N, class I, class J>
DF_INLINE void load_pack(Pack<T, N>& pack, const T* array, I index, J valid) {
  if (valid >= N) return load_pack<BYTES>(pack, array, index);
  T elements[N] = {};
#pragma unroll
  for (int lane = 0; lane < N; ++lane)
    if (lane < valid) elements[lane] = load(array, index + lane);
  memcpy(pack.words, elements, sizeof elements);
}

template <int BYTES, class From, int N, class T, class I>
DF_INLINE void store_pack(const From (&elements)[N], T* array, I index) {
  Pack<T, N> pack;
  if constexpr (same<From, f32> && (same<T, bf16> || same<T, f16>) && N % 2 == 0) {
#pragma unroll
    for (int k = 0; k < N / 2; ++k) pack.words[k] = round_pair<T>(elements[2 * k], elements[2 * k + 1]);
  } else {
    T converted[N];
#pragma unroll
    for (int lane = 0; lane < N; ++lane) converted[lane] = cast<T>(elements[lane]);
    memcpy(pack.words, converted, sizeof converted);
  }
#pragma unroll
  for (int at = 0; at < N * int(sizeof(T)); at += BYTES)
    store_bytes<BYTES>(array, index + at / int(sizeof(T)), reinterpret_cast<char*>(pack.words) + at);
}

template <int BYTES, class From, int N, class T, class I, class J>
DF_INLINE void store_pack(const From (&elements)[N], T* array, I index, J valid) {
  if (valid >= N) return store_pack<BYTES>(elements, array, index);
#pragma unroll
  for (int lane = 0; lane < N; ++lane)
    if (lane < valid) store(array, index + lane, cast<T>(elements[lane]));
}

// The value of `x` in the lane whose number differs in the bits of `lanes`.
template <class T> DF_INLINE T shuffle_xor(T x, int lanes) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &x, sizeof x);
#pragma unroll
  for (u32& word : words) word = shuffle_xor_word(word, lanes);
  memcpy(&x, words, sizeof x);
  return x;
}

}  // namespace df
