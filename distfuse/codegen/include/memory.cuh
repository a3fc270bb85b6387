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

template <class Word, class T, class I> DF_INLINE u64 load_word(const T* array, I index, int at) {
  Word word = 0;
  if constexpr (sizeof word >= sizeof(T)) load_bytes<sizeof word>(&word, array, index + at / int(sizeof(T)));
  return word;
}

// One access that starts inside an array of `size` elements or lies wholly outside it. What is
// past the end is not read. Both branches make whole words, or the compiler would unpack the wide
// load at once, and so wait for it.
template <int BYTES, class T, class I, class J>
DF_INLINE void load_clipped(void* registers, const T* array, I index, J size) {
  if (index >= 0 && index <= size - BYTES / int(sizeof(T))) return load_bytes<BYTES>(registers, array, index);
  int left = index >= 0 && index < size ? (size - index) * sizeof(T) : 0;
  u64 words[2] = {};
  if (BYTES > 1 && left & 1) words[0] = load_word<u8>(array, index, left & 14);
  if (BYTES > 2 && left & 2) words[0] = words[0] << 16 | load_word<u16>(array, index, left & 12);
  if (BYTES > 4 && left & 4) words[0] = words[0] << 32 | load_word<u32>(array, index, left & 8);
  if (BYTES > 8 && left & 8) words[1] = words[0], words[0] = load_word<u64>(array, index, 0);
  memcpy(registers, words, BYTES);
}

// Near the ends of an array of `size` elements.
template <int BYTES, class T, int N, class I, class J>
DF_INLINE void load_pack(Pack<T, N>& pack, const T* array, I index, J size) {
#pragma unroll
  for (int at = 0; at < N * int(sizeof(T)); at += BYTES)
    load_clipped<BYTES>(reinterpret_cast<char*>(pack.words) + at, array, index + at / int(sizeof(T)), size);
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

// ALIGNMENT is that of the array. Below 16, the array starts inside its first vector.
template <int ALIGNMENT, class T, int N, class I, class J>
DF_INLINE void load_skewed(SkewedPack<T, N>& pack, const T* array, I index, J size) {
  constexpr int SIZE = sizeof(T), PER_VECTOR = 16 / SIZE;
  pack.skew = ((ALIGNMENT < 16 ? misalignment(array) : 0) + u32(index) * SIZE) % 16;
#pragma unroll
  for (int at = 0; at <= N; at += PER_VECTOR) {
    I first = index - pack.skew / SIZE + at;
    u32* words = pack.around.words + at * SIZE / 4;
    load_clipped<16>(words, array, first, size);
    if (ALIGNMENT == 16 || first >= 0 || first <= -PER_VECTOR) continue;
    u64 halves[2] = {};
#pragma unroll 1
    for (int lane = -first; lane < PER_VECTOR && first + lane < size; ++lane) {
      u64 bits = 0;
      load_bytes<SIZE>(&bits, array, first + lane);
      bits <<= lane * SIZE % 8 * 8;
      halves[0] |= lane * SIZE < 8 ? bits : 0, halves[1] |= lane * SIZE < 8 ? 0 : bits;
    }
    memcpy(words, halves, 16);
  }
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
