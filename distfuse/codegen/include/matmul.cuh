// The building blocks of the matmul mainloop that lowering/matmul/ emits. A warpgroup, of four
// warps, computes 64 rows of the output tile.
//
// An operand's tile spans 64 elements of K. In shared memory it is made of panels, whose rows are
// 64 elements (128 bytes) along the operand's contiguous axis. A K-major tile is one panel; a
// transposed one has a panel for each 64 of M or N. Panels have the 128-byte swizzle: 16-byte
// vector `v` of row `r` is stored at `v ^ r % 8`, so that a column's vectors fall in different
// banks. A float8 tile is always K-major, and has 128 elements of K in its 128 bytes.
#pragma once

#include <memory.cuh>
#include <pipelines.cuh>
#include <tensor_cores.cuh>

namespace df {

// Returns lane 0's `x`, so that the compiler knows the value to be warp-uniform.
DF_INLINE int warp_uniform(int x) { return shuffle_word(x, 0); }

DF_INLINE int lane() { return threadIdx.x % 32; }
DF_INLINE int first_row() { return threadIdx.x / 32 % 4 * 16; }  // of this warp's accumulators

DF_INLINE int swizzled(int row, int column) { return row * 64 + (column ^ row % 8 * 8); }

// The same for any type, of a row's vectors.
template <class T> DF_INLINE int swizzled_vector(int row, int vector) {
  return (row * 8 + (vector ^ (row & 7))) * int(16 / sizeof(T));
}

// Loads a panel without TMA, with each STEP-th row from `own` on. Counted from `index`, the rows from
// `top` to `rows` and the columns from `left` to `columns` are read, and the rest is filled with zeros.
template <int ROWS, int STEP, class T, class I, class J>
DF_INLINE void cp_async_panel(T* tile, int place, int own, const T* array, I index, J pitch, int top,
                              int rows, int left, int columns) {
  constexpr int VECTOR = 16 / sizeof(T);
  const int vector = threadIdx.x % 8, column = vector * VECTOR;
  const bool is_whole = left <= column && column + VECTOR <= columns;
  const bool is_ragged = !is_whole && left < column + VECTOR && column < columns;
#pragma unroll 4
  for (int row = own; row < ROWS; row += STEP) {
    const int at = place + swizzled_vector<T>(row, vector);
    const i64 first = index + i64(row) * pitch + column;
    const bool exists = top <= row && row < rows;
    if (is_ragged && exists)
      for (int k = 0; k < VECTOR; ++k)
        store(tile, at + k, left <= column + k && column + k < columns ? load(array, first + k) : T{});
    else
      cp_async_if(is_whole && exists, tile, at, array, row, pitch, i64(index) + column);
  }
}

// Returns the offset of the row that this lane passes to `ldmatrix`, for the 8 x 8 matrix at `mn`
// along M or N and `k` along K.
template <bool TRANSPOSED> DF_INLINE int matrix_row(int mn, int k) {
  int row = threadIdx.x % 8;
  return TRANSPOSED ? mn / 64 * 4096 + swizzled(k + row, mn % 64) : swizzled(mn + row, k);
}

// Accumulates one K tile with `mma.sync`, for 64 rows of A.
template <bool A_TRANSPOSED, bool B_TRANSPOSED, class T, int COUNT>
DF_INLINE void mma_tile(f32 (&acc)[COUNT], const T* a_smem, int a_offset, const T* b_smem, int b_offset) {
  int row = first_row(), odd = threadIdx.x / 8 % 2 * 8, late = threadIdx.x / 16 % 2 * 8;
#pragma unroll 1
  for (int step = 0; step < 64; step += 16) {
    u32 a[4], b[4];
    ldmatrix<A_TRANSPOSED>(a, a_smem, a_offset + matrix_row<A_TRANSPOSED>(row + odd, step + late));
#pragma unroll
    for (int at = 0; at < COUNT; at += 8) {
      ldmatrix<B_TRANSPOSED>(b, b_smem, b_offset + matrix_row<B_TRANSPOSED>(2 * at + late, step + odd));
      mma_sync<T>(acc + at, a, b[0], b[1]);
      mma_sync<T>(acc + at + 4, a, b[2], b[3]);
    }
  }
}

// Rounds the accumulators of COLUMNS columns, from FIRST on, and stores them in 64 rows of a tile.
template <int FIRST, int COLUMNS, int PITCH, class T, int COUNT>
DF_INLINE void store_accumulators(const f32 (&acc)[COUNT], T* tile, int place) {
  place += (first_row() + lane() / 4) * PITCH + threadIdx.x % 4 * 2;
#pragma unroll
  for (int pair = 0; pair < COLUMNS / 4; ++pair) {
    const f32* own = acc + FIRST / 2 + 2 * pair;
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

// Like `mma_tile`, but only issues the asynchronous wgmmas. The first K tile overwrites the
// accumulators, so they need no zeroing.
template <bool A_TRANSPOSED, bool B_TRANSPOSED, class A, class B, int COUNT>
DF_INLINE void wgmma_tile(f32 (&acc)[COUNT], const A* a_smem, int a_offset, const B* b_smem, int b_offset,
                          int k_tile) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 64; step += 16)
    if constexpr (sizeof(A) == 1)
      wgmma_f8(acc, a_smem, a_offset, b_smem, b_offset, step > 0 || k_tile > 0, 2 * step);
    else
      wgmma<A_TRANSPOSED, B_TRANSPOSED>(
          acc, a_smem, a_offset + step * (A_TRANSPOSED ? 64 : 1), b_smem,
          b_offset + step * (B_TRANSPOSED ? 64 : 1), step > 0 || k_tile > 0);
  wgmma_commit();
}

// Adds one K tile's float8 sums to the accumulators, with all the bits of float32.
template <int COUNT> DF_INLINE void promote(f32 (&acc)[COUNT], const f32 (&part)[COUNT]) {
#pragma unroll
  for (int k = 0; k < COUNT; ++k) acc[k] += part[k];
  pin(acc);
}

// Like `store_accumulators`, but with `stmatrix`, for 16-bit types.
template <int FIRST, int COLUMNS, int PITCH, class T, int COUNT>
DF_INLINE void stmatrix_accumulators(const f32 (&acc)[COUNT], T* tile, int place) {
  place += (first_row() + threadIdx.x % 16) * PITCH + threadIdx.x / 16 % 2 * 8;
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 16) {
    const f32* own = acc + (FIRST + column) / 2;
    u32 words[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) words[k] = round_pair<T>(own[2 * k], own[2 * k + 1]);
    stmatrix(tile, place + column, words);
  }
}

#endif

// A bias or the columns' scales are loaded before the mainloop, spread over the warp: each lane
// holds 2 of every 64 columns.
template <class T, int COUNT, class I, class J>
DF_INLINE void load_columns(T (&own)[COUNT], const T* array, I index, J columns) {
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    int column = k / 2 * 64 + lane() * 2 + k % 2;
    own[k] = column < columns ? load(array, index + column) : T{};
  }
}

template <int FIRST, int COLUMNS, class T, int COUNT, int BIAS_COUNT>
DF_INLINE void add_bias(f32 (&acc)[COUNT], const T (&bias)[BIAS_COUNT]) {
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 8) {
    u32 word = bias[column / 64 * 2].bits | u32(bias[column / 64 * 2 + 1].bits) << 16;
    Pack<T, 2> pair{{shuffle_word(word, column % 64 / 2 + threadIdx.x % 4)}};
#pragma unroll
    for (int k = 0; k < 4; ++k) acc[(FIRST + column) / 2 + k] += cast<f32>(pair[k % 2]);
  }
}

// Loads the scales of this lane's two rows, of the `rows` that are left from `index` on.
template <class I, class J> DF_INLINE void load_rows(f32 (&own)[2], const f32* array, I index, J rows) {
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    int row = first_row() + lane() / 4 + 8 * k;
    own[k] = row < rows ? load(array, index + row) : 0;
  }
}

// The same, where each operand has one scale.
DF_INLINE void load_scales(f32 (&own)[2], const f32* a_scale, const f32* b_scale) {
  own[0] = own[1] = load(a_scale, 0) * load(b_scale, 0);
}

template <int FIRST, int COLUMNS, int COUNT>
DF_INLINE void scale_accumulators(f32 (&acc)[COUNT], const f32 (&rows)[2]) {
#pragma unroll
  for (int k = 0; k < COLUMNS / 2; ++k) acc[FIRST / 2 + k] *= rows[k / 2 % 2];
}

template <int FIRST, int COLUMNS, int COUNT, int SCALES>
DF_INLINE void scale_accumulators(f32 (&acc)[COUNT], const f32 (&rows)[2], const f32 (&columns)[SCALES]) {
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 8)
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      u32 word = bit_cast<u32>(columns[column / 64 * 2 + k]);
      f32 scale = bit_cast<f32>(shuffle_word(word, column % 64 / 2 + threadIdx.x % 4));
      acc[(FIRST + column) / 2 + k] *= rows[0] * scale;
      acc[(FIRST + column) / 2 + 2 + k] *= rows[1] * scale;
    }
}

// Adds a thread's `n`-th value, counted from 1, to the sum of their squared deviations from their
// mean. `sum` includes it. This is Youngs and Cramer's update.
DF_INLINE f32 with_deviation(f32 squares, f32 x, f32 sum, f32 n, f32 weight) {
  const f32 gap = x * n - sum;
  return squares + gap * (gap * weight);
}

DF_INLINE f32 deviation_weight(f32 n) { return n > 1 ? reciprocal_approx(n * (n - 1)) : 0.0f; }

// Combines those of the THREADS threads that took a tile's `rows` in turn, for one column.
template <int THREADS, int WIDTH>
DF_INLINE f32 all_deviations(const f32* squares, const f32* sums, int column, int rows) {
  f32 sum = 0, total = 0;
#pragma unroll
  for (int k = 0; k < THREADS; ++k) sum += load(sums, k * WIDTH + column);
  const f32 mean = sum / f32(rows);
#pragma unroll
  for (int k = 0; k < THREADS; ++k) {
    const f32 n = f32((rows - k + THREADS - 1) / THREADS);
    const f32 gap = load(sums, k * WIDTH + column) - n * mean;
    total += load(squares, k * WIDTH + column) + gap * (gap * (k < rows ? 1 / n : 0.0f));
  }
  return total;
}

// For a whole tile, the counts are constants. `rows` are those that are left of the matrix.
template <int THREADS, int ROWS, int WIDTH, class I>
DF_INLINE void combine_deviations(f32* total, const f32* squares, const f32* sums, int column, I rows) {
  if (rows >= ROWS) *total = all_deviations<THREADS, WIDTH>(squares, sums, column, ROWS);
  else *total = all_deviations<THREADS, WIDTH>(squares, sums, column, rows);
}

// Paces an epilogue that stores to other GPUs. All blocks finish their tiles at about the same time.
// If they then stored at once, the link's queues would back up into the GPU's own network, and hold
// up the mainloops' loads. So a tile's stores are spread over most of the time that the last tile
// took. A pacer has the cycle at which this tile's epilogue began, and the cycles that it may take.
DF_INLINE void pacer_init(i32 (&pacer)[2]) { pacer[0] = cycles(); }

DF_INLINE void pacer_start(i32 (&pacer)[2], bool has_next) {
  const u32 now = cycles();
  pacer[1] = has_next ? (now - u32(pacer[0])) / 8 * 7 : 0;
  pacer[0] = now;
}

// Waits for the time of one of the tile's STEPS stores. Each warp has its own offset within a step.
template <int STEPS> DF_INLINE void pacer_wait(const i32 (&pacer)[2], int step) {
  const u32 interval = u32(pacer[1]) / STEPS, warp = blockIdx.x * 7 + threadIdx.x / 32;
  wait_cycles(pacer[0], interval * step + interval / 64 * (warp * 25 % 64));
}

// Gives the block the next unclaimed K split of its tile, through a word of shared memory.
template <class I> DF_INLINE void claim_k_split(i32* k_split, i32* semaphores, I index) {
  if (threadIdx.x == 0) store(k_split, 0, atomic_increment(semaphores, index));
}

// Serial split-K: adds the earlier splits' total to the accumulators, and passes the sum on to the
// next split, if there is one. Each consumer warp of each tile has its own semaphore and part of
// `partials`, both indexed by `warp_id`.
template <int SPLITS, int COUNT, class I>
DF_INLINE void serial_split_k_reduce(f32 (&acc)[COUNT], f32* partials, i32* semaphores, I warp_id, int k_split) {
  I first = (warp_id * (COUNT / 4) * 32 + lane()) * 4;
  if (k_split > 0) {
    semaphore_wait(semaphores, warp_id, k_split);
#pragma unroll
    for (int at = 0; at < COUNT; at += 4) {
      f32 earlier[4];
      load_bytes<16>(earlier, partials, first + at * 32);
#pragma unroll
      for (int k = 0; k < 4; ++k) acc[at + k] += earlier[k];
    }
  }
  if (k_split < SPLITS - 1) {
#pragma unroll
    for (int at = 0; at < COUNT; at += 4) store_bytes<16>(partials, first + at * 32, acc + at);
    warp_barrier();
    if (lane() == 0) semaphore_release(semaphores, warp_id, k_split + 1);
  }
}

}  // namespace df
