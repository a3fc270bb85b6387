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

// Near the ends of an array of `size` elements, past which nothing is read. Both branches make
// whole words, or the compiler would unpack the wide load at once, and so wait for it.
template <int BYTES, class T, int N, class I, class J>
DF_INLINE void load_pack(Pack<T, N>& pack, const T* array, I index, J size) {
  if (index >= 0 && index <= size - N) return load_pack<BYTES>(pack, array, index);
  // Each element enters at the top and moves down: a word chosen by `lane` would be in memory.
  constexpr int SIZE = sizeof(T), WORDS = sizeof pack.words / 4, PARTS = (SIZE + 3) / 4;
  pack = {};
#pragma unroll 1
  for (int lane = 0; lane < WORDS * 4 / SIZE; ++lane) {
    u32 words[WORDS + PARTS] = {};
    memcpy(words, pack.words, sizeof pack.words);
    if (lane < N && index + lane >= 0 && index + lane < size) {
      T x = load(array, index + lane);
      memcpy(words + WORDS, &x, SIZE);
    }
#pragma unroll
    for (int k = 0; k < WORDS; ++k)
      pack.words[k] = SIZE < 4 ? funnel_shift(words[k], words[k + 1], 8 * SIZE) : words[k + PARTS];
  }
}

// A bit for each of N lanes, set from `start` to before `end`.
template <int N, class I, class J> DF_INLINE u32 lanes_between(I start, J end) {
  int low = start < 0 ? 0 : start > N ? N : start, high = end < 0 ? 0 : end > N ? N : end;
  return ~0u << low & ~(~0u << high);
}

// N elements that start anywhere, as the aligned vectors around them.
template <class T, int N> struct SkewedPack {
  static constexpr int WORDS = N * sizeof(T) / 4, PER_VECTOR = 16 / sizeof(T);
  Pack<T, N + PER_VECTOR> around;
  int skew;  // in bytes

  DF_INLINE T operator[](int lane) const {
    u32 halved[WORDS + 2], quartered[WORDS + 1];
    Pack<T, N> pack;
#pragma unroll
    for (int k = 0; k < WORDS + 2; ++k) halved[k] = skew & 8 ? around.words[k + 2] : around.words[k];
#pragma unroll
    for (int k = 0; k < WORDS + 1; ++k) quartered[k] = skew & 4 ? halved[k + 1] : halved[k];
#pragma unroll
    for (int k = 0; k < WORDS; ++k)
      pack.words[k] = sizeof(T) < 4 ? funnel_shift(quartered[k], quartered[k + 1], skew % 4 * 8) : quartered[k];
    return pack[lane];
  }
};

template <class T, int N, class I, class J>
DF_INLINE void load_skewed(SkewedPack<T, N>& pack, const T* array, I index, J size) {
  pack.skew = (misalignment(array) + u32(index) * u32(sizeof(T))) % 16;
  load_pack<16>(pack.around, array, index - pack.skew / int(sizeof(T)), size);
}

// N elements from global to shared memory, or else zeros. They are there after `wait_copies`.
template <int N, class T, class I, class J>
DF_INLINE void copy_pack(bool wanted, T* tile, I place, const T* array, J index) {
#pragma unroll
  for (int at = 0; at < N; at += 16 / sizeof(T))
    copy_async(tile, place + at, array, wanted ? index + at : 0, wanted ? 16 : 0);
}

// At the end of an array of `size` elements, past which nothing is read.
template <int N, class T, class I, class J, class K>
DF_INLINE void copy_pack(bool wanted, T* tile, I place, const T* array, J index, K size) {
  constexpr int PER_VECTOR = 16 / sizeof(T);
#pragma unroll
  for (int at = 0; at < N; at += PER_VECTOR) {
    J left = size - index - at;
    int count = !wanted || index + at < 0 || left < 0 ? 0 : left < PER_VECTOR ? left : PER_VECTOR;
    copy_async(tile, place + at, array, count ? index + at : 0, count * sizeof(T));
  }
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

// Only the lanes from `start` to before `end`.
template <int BYTES, class From, int N, class T, class I, class J, class K>
DF_INLINE void store_pack(const From (&elements)[N], T* array, I index, J start, K end) {
  if (start <= 0 && end >= N) return store_pack<BYTES>(elements, array, index);
  u32 wanted = lanes_between<N>(start, end);
#pragma unroll
  for (int lane = 0; lane < N; ++lane)
    if (wanted >> lane & 1) store(array, index + lane, cast<T>(elements[lane]));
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
