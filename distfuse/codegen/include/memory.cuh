// Scalar and vector loads and stores, cp.async copies and shuffles, built on hardware.cuh.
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

// A Pack holds N elements in the words that they were loaded as. They are unpacked only where they
// are used, so that nothing waits for a load before the next load is issued.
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

// Loads a pack in accesses of BYTES bytes each.
template <int BYTES, class T, int N, class I>
DF_INLINE void load_pack(Pack<T, N>& pack, const T* array, I index) {
#pragma unroll
  for (int at = 0; at < N * int(sizeof(T)); at += BYTES)
    load_bytes<BYTES>(reinterpret_cast<char*>(pack.words) + at, array, index + at / int(sizeof(T)));
}

// Splits the `left` bytes at `index` into powers of two, largest first, and loads the piece of
// BYTES bytes if there is one.
template <int BYTES, class T, class I>
DF_INLINE void load_piece(u32* words, const T* array, I index, int left) {
  if constexpr (BYTES >= sizeof(T))
    if (left & BYTES) load_bytes<BYTES>(words, array, index + (left & -2 * BYTES) / int(sizeof(T)));
}

// Loads the last `left` bytes of an array, fewer than 16. This is too rare to be worth inlining.
template <class T, class I> DF_NOINLINE Pack<u32, 4> load_tail(const T* array, I index, int left) {
  u32 eight[2] = {}, four = 0, two = 0, one = 0;
  load_piece<8>(eight, array, index, left);
  load_piece<4>(&four, array, index, left);
  load_piece<2>(&two, array, index, left);
  load_piece<1>(&one, array, index, left);
  // The pieces are selected, not shifted, into place: ptxas 13.0 can miscompile a predicated 64-bit
  // shift.
  u32 last = left & 2 ? two | one << 16 : one, low = left & 4 ? four : last;
  return {{left & 8 ? eight[0] : low, left & 8 ? eight[1] : last, low, last}};
}

// Loads an aligned vector that starts inside an array of `size` elements, or lies wholly outside
// it. Nothing past the end is read.
template <class T, class I, class J>
DF_INLINE void load_clipped(bool wanted, u32* words, const T* array, I index, J size) {
  bool starts_inside = wanted && index >= 0 && index < size;
  bool is_whole = starts_inside && index <= size - 16 / int(sizeof(T));
  if (starts_inside && !is_whole) {
    Pack<u32, 4> tail = load_tail(array, index, (size - index) * sizeof(T));
#pragma unroll
    for (int k = 0; k < 4; ++k) words[k] = tail.words[k];
  }
  load_vector_if(is_whole, words, array, index);
}

// Loads a pack that may overlap either end of an array of `size` elements.
template <int BYTES, class T, int N, class I, class J>
DF_INLINE void load_pack(bool wanted, Pack<T, N>& pack, const T* array, I index, J size) {
  if constexpr (BYTES == 16) {
#pragma unroll
    for (int at = 0; at < N * int(sizeof(T)); at += 16)
      load_clipped(wanted, pack.words + at / 4, array, index + at / int(sizeof(T)), size);
  } else if (wanted && index >= 0 && index <= size - N) {
    load_pack<BYTES>(pack, array, index);
  } else if (wanted) {
    T elements[N] = {};
#pragma unroll
    for (int lane = 0; lane < N; ++lane)
      if (index + lane >= 0 && index + lane < size) elements[lane] = load(array, index + lane);
    memcpy(pack.words, elements, sizeof elements);
  }
}

// Returns a bit for each of N lanes, set from `start` to before `end`.
template <int N, class I, class J> DF_INLINE u32 lanes_between(I start, J end) {
  int low = start < 0 ? 0 : start > N ? N : start, high = end < 0 ? 0 : end > N ? N : end;
  return ~0u << low & ~(~0u << high);
}

// A RealignedPack holds N misaligned elements as the aligned vectors around them, and shifts them
// into place when they are read.
template <class T, int N> struct RealignedPack {
  static constexpr int WORDS = N * sizeof(T) / 4, PER_VECTOR = 16 / sizeof(T);
  Pack<T, N + PER_VECTOR> around;
  int skew;  // in bytes

  DF_INLINE T operator[](int lane) const { return in_place()[lane]; }

  DF_INLINE Pack<T, N> in_place() const {
    u32 halved[WORDS + 2], quartered[WORDS + 1];
    Pack<T, N> pack;
#pragma unroll
    for (int k = 0; k < WORDS + 2; ++k) halved[k] = skew & 8 ? around.words[k + 2] : around.words[k];
#pragma unroll
    for (int k = 0; k < WORDS + 1; ++k) quartered[k] = skew & 4 ? halved[k + 1] : halved[k];
#pragma unroll
    for (int k = 0; k < WORDS; ++k)
      pack.words[k] = sizeof(T) < 4 ? funnel_shift(quartered[k], quartered[k + 1], skew % 4 * 8) : quartered[k];
    return pack;
  }
};

// ALIGNMENT is that of the array. Below 16, the array starts inside its first vector.
template <int ALIGNMENT, class T, int N, class I, class J>
DF_INLINE void load_realigned(bool wanted, RealignedPack<T, N>& pack, const T* array, I index, J size) {
  constexpr int SIZE = sizeof(T), PER_VECTOR = 16 / SIZE;
  pack.skew = ((ALIGNMENT < 16 ? misalignment(array) : 0) + u32(index) * SIZE) % 16;
#pragma unroll
  for (int at = 0; at <= N; at += PER_VECTOR) {
    I first = index - pack.skew / SIZE + at;
    u32* words = pack.around.words + at * SIZE / 4;
    if (ALIGNMENT < 16 && wanted && first < 0 && first > -PER_VECTOR) {
#pragma unroll 1
      for (int lane = 0; lane < PER_VECTOR; ++lane) {  // each enters at the top, and moves down
        u32 element = 0;
        if (first + lane >= 0 && first + lane < size) load_bytes<SIZE>(&element, array, first + lane);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          u32 next = k < 3 ? words[k + 1] : element;
          words[k] = SIZE < 4 ? funnel_shift(words[k], next, 8 * SIZE) : next;
        }
      }
    }
    load_clipped(wanted, words, array, first, size);
  }
}

// The same, shifted into place at once. That waits for the load, but takes half the registers.
template <int ALIGNMENT, class T, int N, class I, class J>
DF_INLINE void load_realigned(bool wanted, Pack<T, N>& pack, const T* array, I index, J size) {
  RealignedPack<T, N> loaded = {};
  load_realigned<ALIGNMENT>(wanted, loaded, array, index, size);
  pack = loaded.in_place();
}

// Copies N elements from global to shared memory, or zeros unless `wanted`. They can be read after
// `cp_async_wait`.
template <int N, class T, class I, class J>
DF_INLINE void cp_async_pack(bool wanted, T* tile, I place, const T* array, J index) {
#pragma unroll
  for (int at = 0; at < N; at += 16 / sizeof(T))
    cp_async(tile, place + at, array, wanted ? index + at : 0, wanted ? 16 : 0);
}

// The same, for a pack that may overlap the end of an array of `size` elements.
template <int N, class T, class I, class J, class K>
DF_INLINE void cp_async_pack(bool wanted, T* tile, I place, const T* array, J index, K size) {
  constexpr int PER_VECTOR = 16 / sizeof(T);
#pragma unroll
  for (int at = 0; at < N; at += PER_VECTOR) {
    J first = index + at;
    bool starts_inside = wanted && first >= 0 && first < size;
    if (starts_inside && first > size - PER_VECTOR) {
      Pack<u32, 4> tail = load_tail(array, first, (size - first) * sizeof(T));
      store_bytes<16>(tile, place + at, tail.words);
    } else {
      cp_async_pack<PER_VECTOR>(starts_inside, tile, place + at, array, first);
    }
  }
}

template <int BYTES, class From, int N, class T, class I>
DF_INLINE void store_pack(const From (&elements)[N], T* array, I index) {
  Pack<T, N> pack;
  if constexpr (same<From, f32> && (same<T, bf16> || same<T, f16>) && N % 2 == 0) {
#pragma unroll
    for (int k = 0; k < N / 2; ++k) pack.words[k] = round_pair<T>(elements[2 * k], elements[2 * k + 1]);
  } else {
    bool is_rounded = false;
    if constexpr (same<From, f32> && (same<T, f8e4m3> || same<T, f8e5m2>) && N % 4 == 0)
      is_rounded = round_to_f8_quickly<T>(pack.words, elements);
    if (!is_rounded) {
      T converted[N];
#pragma unroll
      for (int lane = 0; lane < N; ++lane) converted[lane] = cast<T>(elements[lane]);
      memcpy(pack.words, converted, sizeof converted);
    }
  }
#pragma unroll
  for (int at = 0; at < N * int(sizeof(T)); at += BYTES)
    store_bytes<BYTES>(array, index + at / int(sizeof(T)), reinterpret_cast<char*>(pack.words) + at);
}

// Stores only the lanes from `start` to before `end`.
template <int BYTES, class From, int N, class T, class I, class J, class K>
DF_INLINE void store_pack(const From (&elements)[N], T* array, I index, J start, K end) {
  if (start <= 0 && end >= N) return store_pack<BYTES>(elements, array, index);
  u32 wanted = lanes_between<N>(start, end);
#pragma unroll
  for (int lane = 0; lane < N; ++lane)
    if (wanted >> lane & 1) store(array, index + lane, cast<T>(elements[lane]));
}

// Returns `x` from the lane whose number differs in the bits of `lanes`.
template <class T> DF_INLINE T shuffle_xor(T x, int lanes) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &x, sizeof x);
#pragma unroll
  for (u32& word : words) word = shuffle_xor_word(word, lanes);
  memcpy(&x, words, sizeof x);
  return x;
}

}  // namespace df
