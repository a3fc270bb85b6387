// Scans, top-k and counting sorts of contiguous tensors, without atomics. A group of LANES threads
// along the block's x works together, and lane l holds the elements l, l + LANES, ... of its part.
// A group past the end of the tensor touches no memory, but still takes part in its warp's shuffles.
#pragma once

#include <kernels.cuh>
#include <pipelines.cuh>

namespace df {

// Loads an element if it is `wanted`, and otherwise the first. Given a branch instead, the compiler
// may wait for each load before it issues the next.
template <class T> DF_INLINE T load_if(bool wanted, const T* array, i64 index) { return load(array, wanted ? index : 0); }

// Scans.

// Returns the running total up to this lane's `x`, starting from `carry`, which then takes in all.
template <int LANES, class T, class F> DF_INLINE T scan_lanes(T x, T& carry, F combine) {
  T prefix = x, total = x;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const T other = shuffle_xor(total, distance);
    if (threadIdx.x & distance) prefix = combine(other, prefix);
    total = combine(total, other);
  }
  prefix = combine(carry, prefix);
  carry = combine(carry, total);
  return prefix;
}

// Scans one chunk of the middle axis of [outer, length, inner], or stores only its total. `carries`
// has the running total at the end of each chunk, and is needed if there are several.
template <int LANES, int ITEMS, bool ONLY_TOTAL, class Wide, class In, class Out, class F>
DF_INLINE void scan_chunk(const In* in, const exactly<Wide>* carries, Out* out, i64 group, i64 outer, i64 length, i64 inner,
                          i64 chunk_length, exactly<Wide> identity, F combine) {
  const i64 chunks = (length + chunk_length - 1) / chunk_length;
  const i64 chunk = group / inner % chunks, row = group / inner / chunks;
  const i64 start = (row * length + chunk * chunk_length) * inner + group % inner;
  const i64 count = row < outer ? minimum<i64>(chunk_length, length - chunk * chunk_length) : 0;
  Wide carry = identity;
  if (!ONLY_TOTAL && count > 0 && chunk > 0) carry = load(carries, group - inner);
#pragma unroll 1
  for (i64 step = 0; step < chunk_length; step += LANES * ITEMS) {
    const i64 first = step + threadIdx.x;
    const int left = minimum<i64>(count - first, LANES * ITEMS);
    In items[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) items[k] = load_if(k * LANES < left, in, start + (first + k * LANES) * inner);
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const Wide total = scan_lanes<LANES>(k * LANES < left ? cast<Wide>(items[k]) : identity, carry, combine);
      if (!ONLY_TOTAL && k * LANES < left) store(out, start + (first + k * LANES) * inner, cast<Out>(total));
    }
  }
  if (ONLY_TOTAL && count > 0 && threadIdx.x == 0) store(out, group, cast<Out>(carry));
}

// Top-k.

// Maps numbers to unsigned integers of the same order. Both zeros are equal, and any NaN is the greatest.
template <class Key, class T> DF_INLINE Key ordered_bits(T x) {
  constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (same<T, f16> || same<T, bf16>) {
    return ordered_bits<Key>(cast<f32>(x));
  } else if constexpr (is_float<T>) {
    const Key bits = x == 0 ? 0 : bit_cast<Key>(x);
    return x != x ? ~Key(0) : bits & SIGN ? ~bits : bits | SIGN;
  } else {
    return Key(x) ^ SIGN;
  }
}

template <int BYTES> struct KeyOf { using type = u32; };
template <> struct KeyOf<8> { using type = u64; };

// Finds the best `count` elements of a row, one in each round. The earlier of two equal ones wins.
template <int LANES, int ITEMS, bool LARGEST, class T>
DF_INLINE void top_k_of_row(const T* in, T* values, i64* indices, i64 row, i64 rows, int width, int count) {
  static_assert(ITEMS <= 32);
  using Key = typename KeyOf<sizeof(T)>::type;
  constexpr int NONE = LANES * ITEMS;
  const int lane = threadIdx.x;
  T items[ITEMS];
  u32 untaken = 0;  // a bit for each item
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const bool exists = row < rows && k * LANES + lane < width;
    items[k] = load_if(exists, in, row * width + k * LANES + lane);
    untaken |= u32(exists) << k;
  }
  Key keys[ITEMS];
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) keys[k] = LARGEST ? ordered_bits<Key>(items[k]) : ~ordered_bits<Key>(items[k]);
#pragma unroll 1
  for (int round = 0; round < count; ++round) {
    Key best = 0;
    int column = NONE;
#pragma unroll
    for (int k = ITEMS - 1; k >= 0; --k)
      if (untaken >> k & 1 && keys[k] >= best) best = keys[k], column = k * LANES + lane;
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
      const Key other = shuffle_xor(best, distance);
      const int other_column = shuffle_xor(column, distance);
      if (other > best || (other == best && other_column < column)) best = other, column = other_column;
    }
    if (row < rows && column % LANES == lane) {
      untaken &= ~(1u << column / LANES);
      store(values, row * count + round, load(in, row * width + column));
      store(indices, row * count + round, column);
    }
  }
}

// Counting sorts. A block takes one chunk of a row, and each warp a run of 32 * ITEMS of its keys.

// A thread's keys, each with the number of equal ones that come before it in the warp's run. Warp w
// counts its run in `counts[w * BINS + key]`.
template <int WARPS, int ITEMS, int BINS> struct RankedKeys {
  static constexpr int CHUNK = WARPS * 32 * ITEMS, THREADS = WARPS * 32;
  i64 chunks, row, chunk, first;
  int thread, keys[ITEMS], ranks[ITEMS];  // A key that is in no bin, or past the row's end, is -1.

  template <class T> DF_INLINE RankedKeys(const T* in, i32* counts, i64 block, i64 length) {
    const int lane = threadIdx.x, warp = threadIdx.y;
    chunks = (length + CHUNK - 1) / CHUNK, row = block / chunks, chunk = block % chunks;
    first = chunk * CHUNK + warp * 32 * ITEMS + lane, thread = warp * 32 + lane;
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const bool exists = first + 32 * k < length;
      const i64 key = load_if(exists, in, row * length + first + 32 * k);
      keys[k] = exists && key >= 0 && key < BINS ? key : -1;
    }
    for (int bin = lane; bin < BINS; bin += 32) store(counts, warp * BINS + bin, 0);
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      if (first - lane + 32 * k >= length) continue;
      const u32 equals = lanes_with_equal_word(keys[k]);
      warp_barrier();
      const int before = keys[k] < 0 ? 0 : load(counts, warp * BINS + keys[k]);
      ranks[k] = before + count_bits(equals & ((1u << lane) - 1));
      warp_barrier();
      if (keys[k] >= 0 && equals >> lane == 1) store(counts, warp * BINS + keys[k], ranks[k] + 1);
    }
    block_barrier();
  }
};

// Stores the histogram of the block's chunk.
template <int WARPS, int ITEMS, int BINS, class T>
DF_INLINE void count_chunk(const T* in, i32* histograms, i32* counts, i64 block, i64 length) {
  const RankedKeys<WARPS, ITEMS, BINS> own(in, counts, block, length);
  for (int bin = own.thread; bin < BINS; bin += own.THREADS) {
    int total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += load(counts, warp * BINS + bin);
    store(histograms, block * BINS + bin, total);
  }
}

// Places the keys of the block's chunk: after the smaller keys, and after the equal ones of earlier
// chunks, warps and lanes. `histograms` is needed if there are several chunks.
template <int WARPS, int ITEMS, int BINS, class T>
DF_INLINE void sort_chunk(const T* in, const i32* histograms, i64* order, i64* inverse, i32* ends, i32* counts,
                          i64 block, i64 length) {
  constexpr int STARTS = WARPS * BINS;  // where `counts` has each bin's total, and then its start
  const RankedKeys<WARPS, ITEMS, BINS> own(in, counts, block, length);
  for (int bin = own.thread; bin < BINS; bin += own.THREADS) {
    int before = 0, after = 0;
    if (own.chunks > 1)
#pragma unroll 16
      for (int chunk = 0; chunk < own.chunks; ++chunk) {
        const int count = load(histograms, (own.row * own.chunks + chunk) * BINS + bin);
        before += chunk < own.chunk ? count : 0;
        after += chunk > own.chunk ? count : 0;
      }
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const int count = load(counts, warp * BINS + bin);
      store(counts, warp * BINS + bin, before);
      before += count;
    }
    store(counts, STARTS + bin, before + after);
  }
  block_barrier();
  if (threadIdx.y == 0) {
    int carry = 0;
    for (int first = 0; first < BINS; first += 32) {
      const int bin = first + threadIdx.x, total = bin < BINS ? load(counts, STARTS + bin) : 0;
      const int end = scan_lanes<32>(total, carry, [](int a, int b) { return a + b; });
      if (bin < BINS) store(counts, STARTS + bin, end - total);
      if (bin < BINS && own.chunk == 0) store(ends, own.row * BINS + bin, end);
    }
  }
  block_barrier();
#pragma unroll
  for (int k = 0; k < ITEMS; ++k)
    if (const int key = own.keys[k]; key >= 0) {
      const int place = load(counts, STARTS + key) + load(counts, threadIdx.y * BINS + key) + own.ranks[k];
      store(order, own.row * length + place, own.first + 32 * k);
      store(inverse, own.row * length + own.first + 32 * k, place);
    }
}

}  // namespace df
