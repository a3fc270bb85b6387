// The steps of a matrix product. A warpgroup, of four warps, multiplies 64 rows.
//
// An operand's tile covers 64 steps of the summed axis. It lies in panels whose rows are 64 elements
// along its fastest axis: one panel if that is the summed one, and otherwise one for each 64 of the
// other. Vector `v` of row `r` lies at `v ^ r % 8`, so that a column's vectors are in different banks.
#pragma once

#include <memory.cuh>
#include <pipelines.cuh>
#include <tensor_cores.cuh>

namespace df {

// The same in all lanes, and known to the compiler to be so.
DF_INLINE int uniform(int x) { return shuffle_word(x, 0); }

DF_INLINE int lane() { return threadIdx.x % 32; }
DF_INLINE int first_row() { return threadIdx.x / 32 % 4 * 16; }  // of this warp's sums

DF_INLINE int swizzled(int row, int column) { return row * 64 + (column ^ row % 8 * 8); }

// What `load_box` does, by one warp. `rows` and `columns` count what the matrix has from `index` on.
template <int ROWS, class T, class I, class J, class K, class L>
DF_INLINE void copy_panel(T* tile, int place, const T* array, I index, J pitch, K rows, L columns) {
  int column = threadIdx.x % 8 * 8;
  bool is_ragged = column < columns && columns < column + 8;
#pragma unroll 4
  for (int row = lane() / 8; row < ROWS; row += 4) {
    int at = place + swizzled(row, column);
    i64 first = index + i64(row) * pitch + column;
    if (is_ragged && row < rows)  // a vector would reach past the array's end
      for (int k = 0; k < 8; ++k) store(tile, at + k, column + k < columns ? load(array, first + k) : T{});
    else
      copy_pack<8>(column < columns && row < rows, tile, at, array, first);
  }
}

// Of the 8 x 8 matrix at this place of the kept and the summed axis, the row that a lane names.
template <bool TRANSPOSED> DF_INLINE int matrix_row(int kept, int summed) {
  int row = threadIdx.x % 8;
  return TRANSPOSED ? kept / 64 * 4096 + swizzled(summed + row, kept % 64) : swizzled(kept + row, summed);
}

// Adds the product of two tiles, of which the left has 64 rows, to the sums.
template <bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED, class T, int COUNT>
DF_INLINE void multiply_by_warps(f32 (&sums)[COUNT], const T* lefts, int left, const T* rights, int right) {
  int row = first_row(), odd = threadIdx.x / 8 % 2 * 8, late = threadIdx.x / 16 % 2 * 8;
#pragma unroll 1
  for (int step = 0; step < 64; step += 16) {
    u32 a[4], b[4];
    load_matrices<LEFT_TRANSPOSED>(a, lefts, left + matrix_row<LEFT_TRANSPOSED>(row + odd, step + late));
#pragma unroll
    for (int at = 0; at < COUNT; at += 8) {
      load_matrices<RIGHT_TRANSPOSED>(b, rights, right + matrix_row<RIGHT_TRANSPOSED>(2 * at + late, step + odd));
      warp_multiply<T>(sums + at, a, b[0], b[1]);
      warp_multiply<T>(sums + at + 4, a, b[2], b[3]);
    }
  }
}

// Stores the sums of COLUMNS columns, from column FIRST on, in 64 rows of a tile, rounded to its type.
template <int FIRST, int COLUMNS, int PITCH, class T, int COUNT>
DF_INLINE void keep_by_lanes(const f32 (&sums)[COUNT], T* tile, int place) {
  place += (first_row() + lane() / 4) * PITCH + threadIdx.x % 4 * 2;
#pragma unroll
  for (int pair = 0; pair < COLUMNS / 4; ++pair) {
    const f32* own = sums + FIRST / 2 + 2 * pair;
    int at = place + pair % 2 * 8 * PITCH + pair / 2 * 8;
    if constexpr (same<T, f32>) {
      store_bytes<8>(tile, at, own);
    } else {
      u32 word = round_pair<T>(own[0], own[1]);
      store_bytes<4>(tile, at, &word);
    }
  }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// As `multiply_by_warps`, but it only starts the product, and the first of a tile replaces the sums.
template <bool LEFT_TRANSPOSED, bool RIGHT_TRANSPOSED, class T, int COUNT>
DF_INLINE void start_multiplying(f32 (&sums)[COUNT], const T* lefts, int left, const T* rights, int right, int earlier) {
  begin_products();
#pragma unroll
  for (int step = 0; step < 64; step += 16)
    warpgroup_multiply<LEFT_TRANSPOSED, RIGHT_TRANSPOSED>(
        sums, lefts, left + step * (LEFT_TRANSPOSED ? 64 : 1), rights,
        right + step * (RIGHT_TRANSPOSED ? 64 : 1), step > 0 || earlier > 0);
  commit_products();
}

template <int FIRST, int COLUMNS, int PITCH, class T, int COUNT>
DF_INLINE void keep_by_matrices(const f32 (&sums)[COUNT], T* tile, int place) {
  place += (first_row() + threadIdx.x % 16) * PITCH + threadIdx.x / 16 % 2 * 8;
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 16) {
    const f32* own = sums + (FIRST + column) / 2;
    u32 words[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) words[k] = round_pair<T>(own[2 * k], own[2 * k + 1]);
    store_matrices(tile, place + column, words);
  }
}

#endif

// A bias waits out the product spread over a warp's lanes: two of each 64 columns in each.
template <class T, int COUNT, class I, class J>
DF_INLINE void load_bias(T (&held)[COUNT], const T* array, I index, J columns) {
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    int column = k / 2 * 64 + lane() * 2 + k % 2;
    held[k] = column < columns ? load(array, index + column) : T{};
  }
}

template <int FIRST, int COLUMNS, class T, int COUNT, int HELD>
DF_INLINE void add_bias(f32 (&sums)[COUNT], const T (&held)[HELD]) {
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 8) {
    u32 word = held[column / 64 * 2].bits | u32(held[column / 64 * 2 + 1].bits) << 16;
    Pack<T, 2> pair{{shuffle_word(word, column % 64 / 2 + threadIdx.x % 4)}};
#pragma unroll
    for (int k = 0; k < 4; ++k) sums[(FIRST + column) / 2 + k] += cast<f32>(pair[k % 2]);
  }
}

template <class I> DF_INLINE void draw_ticket(i32* ticket, i32* counters, I index) {
  if (threadIdx.x == 0) store(ticket, 0, take_ticket(counters, index));
}

// Adds the sums of the parts before this one, and leaves the total to the next if there is one.
// Each warp of a tile has its own `relay`: a counter and a place for its sums.
template <int PARTS, int COUNT, class I>
DF_INLINE void relay_sums(f32 (&sums)[COUNT], f32* partials, i32* counters, I relay, int part) {
  I first = (relay * (COUNT / 4) * 32 + lane()) * 4;
  if (part > 0) {
    await_count(counters, relay, part);
#pragma unroll
    for (int at = 0; at < COUNT; at += 4) {
      f32 earlier[4];
      load_bytes<16>(earlier, partials, first + at * 32);
#pragma unroll
      for (int k = 0; k < 4; ++k) sums[at + k] += earlier[k];
    }
  }
  if (part < PARTS - 1) {
#pragma unroll
    for (int at = 0; at < COUNT; at += 4) store_bytes<16>(partials, first + at * 32, sums + at);
    warp_barrier();
    if (lane() == 0) publish_count(counters, relay, part + 1);
  }
}

}  // namespace df
