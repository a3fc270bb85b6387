// Bulk copies. emulator.py has checked that each mapped tensor lies inside its argument.

#include <string.h>

#include "launch.h"

namespace df::emulator {

// emulator.py mirrors this record.
struct Mapping {
  const char* data;
  int axes, item_bytes;
  bool swizzled;
  long long box[5], extents[5], strides[5];  // in elements
};

namespace {

// The box, dense, with zeros for what lies outside the tensor.
void read_box(const Mapping& map, const int* corner, char* to, int bytes) {
  memset(to, 0, bytes);
  long long first = std::max(corner[0], 0), end = std::min(corner[0] + map.box[0], map.extents[0]);
  int row_bytes = map.box[0] * map.item_bytes;
  for (int row = 0; row < bytes / row_bytes; ++row) {
    long long index = first, rest = row;
    bool inside = first < end;
    for (int axis = 1; axis < map.axes; rest /= map.box[axis++]) {
      long long at = corner[axis] + rest % map.box[axis];
      inside &= 0 <= at && at < map.extents[axis];
      index += at * map.strides[axis];
    }
    if (inside)
      memcpy(to + row * row_bytes + (first - corner[0]) * map.item_bytes,
             map.data + index * map.item_bytes, (end - first) * map.item_bytes);
  }
}

}  // namespace

void load_box(void* tile, int place, int item_bytes, TensorMap tensor, void* gates, int gate,
              int blocks, const int* corner, int axes) {
  const Mapping& map = *tensor.mapping;
  if (axes != map.axes) fail("a box of %d axes gets %d coordinates", map.axes, axes);
  if (corner[0] * map.item_bytes % vector_bytes)
    fail("misaligned box: it starts at element %d of a row, not at a multiple of %d bytes",
         corner[0], vector_bytes);
  int bytes = map.item_bytes, alignment = map.swizzled ? 1024 : 128;
  for (int axis = 0; axis < axes; ++axis) bytes *= map.box[axis];

  static std::vector<char> box;
  box.resize(bytes);
  read_box(map, corner, box.data(), bytes);
  for (int at = 0; map.swizzled && at < bytes; at += vector_bytes)
    if (at < swizzle(at)) std::swap_ranges(&box[at], &box[at + vector_bytes], &box[swizzle(at)]);
  for (int block = 0; block < blocks; ++block) {
    int rank = blocks == 1 ? running_rank() : block;
    Gate& counting = find_gate(gates, gate, rank, "sends to");
    deliver(counting, check_shared(tile, place, item_bytes, bytes, rank, alignment), box.data());
  }
}

}  // namespace df::emulator
