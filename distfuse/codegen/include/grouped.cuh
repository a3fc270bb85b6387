// The groups of a grouped matmul, and the loads that gather its rows. lowering/matmul/ emits the
// calls.
//
// A block keeps a table in shared memory, with two entries for each of the G groups: where it starts
// on the cut axis, and how many tiles of SPAN rows the groups before it have. What lies past the last
// offset counts as group G, and one more pair of entries ends the table.
#pragma once

#include <matmul.cuh>

namespace df {

// Returns the `x` of the lanes before this one, combined. All are at least 0.
template <bool ADDS> DF_INLINE int before_lane(int x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int other = shuffle_word(x, (lane() - distance) & 31);
    if (lane() >= distance) x = ADDS ? x + other : maximum(x, other);
  }
  x = shuffle_word(x, (lane() - 1) & 31);
  return lane() ? x : 0;
}

// The block's first warp fills the table. It makes the offsets ascend within `extent`, so that no
// later access can be out of bounds.
template <int GROUPS, int SPAN, class I, class J>
DF_INLINE void tabulate_groups(i32* table, const i32* offsets, I index, J extent) {
  if (threadIdx.x >= 32) return;
  constexpr int COUNT = GROUPS / 32 + 1;  // of groups for each lane
  int ends[COUNT + 1], highest = 0, tiles = 0;
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    int group = lane() * COUNT + k;
    ends[k + 1] = group < GROUPS ? minimum(load(offsets, index + group), int(extent)) : int(extent);
    highest = maximum(highest, ends[k + 1]);
  }
  ends[0] = before_lane<false>(highest);
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    ends[k + 1] = maximum(ends[k], ends[k + 1]);
    tiles += (ends[k + 1] - ends[k] + SPAN - 1) / SPAN;
  }
  tiles = before_lane<true>(tiles);
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    int next = lane() * COUNT + k + 1;
    tiles += (ends[k + 1] - ends[k] + SPAN - 1) / SPAN;
    if (next > GROUPS + 1) continue;
    store(table, 2 * next, ends[k + 1]);
    store(table, 2 * next + 1, tiles);
  }
  if (lane() < 2) store(table, lane(), 0);
}

// Finds a tile of a matmul whose M is cut: its group, its first row, the end of the group's rows, and
// its number along N, of `across`. The groups take turns, so that each weight is read once. Within a
// group, equal bands of at most BAND tiles down are swept column by column.
template <int GROUPS, int SPAN, int BAND, class I>
DF_INLINE void locate_tile(i32 (&place)[4], const i32* table, int tile, I across) {
  const u32 down = u32(tile) / u32(across);
  if (down >= load(table, 2 * GROUPS + 3)) return;
  int group = place[0];  // A block's tiles ascend, so the search goes on from the last one's group.
  for (int passed = 8; passed == 8; group += passed) {
    passed = 0;
#pragma unroll
    for (int k = 1; k <= 8; ++k) passed += load(table, 2 * minimum(group + k, GROUPS + 1) + 1) <= down;
  }
  const u32 before = load(table, 2 * group + 1), count = load(table, 2 * group + 3) - before;
  u32 within = tile - before * across, first = 0, width = count;
  if (count > BAND) {
    const u32 bands = (count + BAND - 1) / BAND, widest = (count + bands - 1) / bands;
    first = (down - before) / widest * widest;
    width = minimum(widest, count - first);
    within -= first * across;
  }
  place[0] = group;
  place[1] = load(table, 2 * group) + (first + within % width) * SPAN;
  place[2] = load(table, 2 * group + 2);
  place[3] = within / width;
}

// Stores zeros in a warpgroup's 64 rows of the output tile.
template <int PITCH, class T> DF_INLINE void clear_rows(T* tile, int place) {
  constexpr int VECTOR = 16 / sizeof(T);
  const u32 zeros[4] = {};
#pragma unroll 1
  for (int at = threadIdx.x % 128 * VECTOR; at < 64 * PITCH; at += 128 * VECTOR)
    store_bytes<16>(tile, place + at, zeros);
}

// One warp clears a panel's columns before `left` and from `right` on, for wgmma to read.
template <int ROWS, class T> DF_INLINE void trim_panel(T* tile, int place, int left, int right) {
  constexpr int VECTOR = 16 / sizeof(T);
  const int vector = lane() % 8, column = vector * VECTOR;
  if (left <= column && column + VECTOR <= right) return;
  u32 kept[4] = {};
#pragma unroll
  for (int byte = 0; byte < 16; ++byte) {
    const int at = column + byte / int(sizeof(T));
    kept[byte / 4] |= left <= at && at < right ? 0xffu << byte % 4 * 8 : 0;
  }
#pragma unroll 1
  for (int first = lane() / 8; first < ROWS; first += 32) {
    u32 words[8][4];
#pragma unroll
    for (int k = 0; k < 8; ++k) load_bytes<16>(words[k], tile, place + swizzled_vector<T>(first + 4 * k, vector));
#pragma unroll
    for (int k = 0; k < 8; ++k) {
#pragma unroll
      for (int n = 0; n < 4; ++n) words[k][n] &= kept[n];
      store_bytes<16>(tile, place + swizzled_vector<T>(first + 4 * k, vector), words[k]);
    }
  }
  fence_proxy_async();
}

// Eight threads gather each row of a panel, and a thread has every STEP-th row from `own` on. This
// loads their indices. A row outside `start` to `end` gets -1.
template <int STEP, int COUNT, class T, class I, class J, class K, class L>
DF_INLINE void load_row_indices(T (&rows)[COUNT], const T* indices, I index, J own, K start, L end) {
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    int row = own + k * STEP;
    rows[k] = row >= start && row < end ? load(indices, index + row) : -1;
  }
}

// Gathers those rows into PANELS panels, from a table of `height` rows. `columns`, a whole number of
// vectors, is what is left of a row from `index` on. An index out of range gives zeros.
template <int STEP, int PANELS, class T, int COUNT, class I, class J, class K, class L>
DF_INLINE void gather_panels(T* tile, int place, int own, const i32 (&rows)[COUNT], const T* table,
                             I index, J pitch, K height, L columns) {
  constexpr int VECTOR = 16 / sizeof(T), WIDTH = 8 * VECTOR;
  const int vector = threadIdx.x % 8;
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    const int at = place + swizzled_vector<T>(own + k * STEP % 8, vector) + k * STEP / 8 * 8 * WIDTH;
    const bool exists = u32(rows[k]) < u32(height);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      cp_async_if(exists && vector * VECTOR + panel * WIDTH < columns, tile,
                  at + panel * COUNT * STEP * WIDTH, table, rows[k], pitch,
                  i64(index) + vector * VECTOR + panel * WIDTH);
  }
}

}  // namespace df
