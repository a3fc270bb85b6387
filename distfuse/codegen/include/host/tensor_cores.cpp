// The tensor cores. A warpgroup's product reads its operands both as early as it may and as late:
// when it starts, and at the wait. Only then do the sums change.

#include <string.h>

#include "launch.h"

namespace df::emulator {
namespace {

constexpr int depth = 16;  // of the summed axis in one instruction
constexpr int half_bytes = 2, per_vector = vector_bytes / half_bytes;

struct Product {
  float* sums;
  int count;
  Operand left, right;
  bool is_bf16, adds;
  long long group;
  Time started;
};

struct Products {
  std::vector<Product> started;  // the oldest first
  long long groups;              // committed so far
  bool has_begun;                // the next group
};

Products products[max_cluster * max_threads];

Products& own_products() { return products[running_agent()]; }

int own_lane() { return running_thread() % warp_size; }
int first_row() { return running_thread() / warp_size % 4 * 16; }

float widen(unsigned short bits, bool is_bf16) {
  if (!is_bf16) return widen_from_f16(bits);
  unsigned word = unsigned(bits) << 16;
  float x;
  memcpy(&x, &word, sizeof x);
  return x;
}

unsigned short half_of(unsigned word, int which) { return word >> which * 16; }

Request check_vector(const void* tile, int place, Access access) {
  return check_shared(tile, place, half_bytes, vector_bytes, running_rank(), vector_bytes, access);
}

// An operand as its descriptor has it. The swizzle is one of addresses, not of places.
struct Panels : Operand {
  Request start = check_vector(tile, place, Access::read);

  int distance(int kept, int summed) const {  // from the start, in bytes
    int at = transposed ? kept / 64 * 4096 + summed * 64 + kept % 64 : kept * 64 + summed;
    return swizzle(start.offset + at * half_bytes) - start.offset;
  }

  // The lanes share out the vectors that their warp reads.
  void track(int first, int count, Time started) const {
    if (start.offset % 1024 >= 128)
      refuse(start, "misaligned", ": an operand starts in the first of 8 swizzled rows");
    for (int k = own_lane(); k < count * depth / per_vector; k += warp_size) {
      int bytes = transposed ? distance(first + k / depth * per_vector, k % depth)
                             : distance(first + k / 2, k % 2 * per_vector);
      track_read(check_vector(tile, place + bytes / half_bytes, Access::read), started);
    }
  }

  void read(float (&line)[depth], int kept, bool is_bf16) const {
    auto* halves = reinterpret_cast<const unsigned short*>(start.address);
    for (int k = 0; k < depth; ++k) line[k] = widen(halves[distance(kept, k) >> 1], is_bf16);
  }
};

void track_operands(const Product& product) {
  Panels{product.left}.track(first_row(), 16, product.started);
  Panels{product.right}.track(0, 2 * product.count, product.started);
}

float dot(const float (&left)[depth], const float (&right)[depth]) {
  float sum = 0;
  for (int k = 0; k < depth; ++k) sum += left[k] * right[k];
  return sum;
}

void finish(const Product& product) {
  track_operands(product);
  Panels left{product.left}, right{product.right};
  float rows[2][depth], column[depth];
  for (int n = 0; n < 2; ++n)
    left.read(rows[n], first_row() + own_lane() / 4 + 8 * n, product.is_bf16);
  for (int k = 0; k < product.count / 2; ++k) {
    right.read(column, k / 2 * 8 + own_lane() % 4 * 2 + k % 2, product.is_bf16);
    for (int n = 0; n < 2; ++n) {
      float& sum = product.sums[k / 2 * 4 + 2 * n + k % 2];
      sum = (product.adds ? sum : 0) + dot(rows[n], column);
    }
  }
}

}  // namespace

void load_matrices(unsigned* words, const void* tile, int place, bool transposed) {
  Request row = check_vector(tile, place, Access::read);
  track_read(row);
  const Offer* rows = gather_in_warp("load_matrices", row.address, vector_bytes);
  int line = own_lane() / 4, pair = own_lane() % 4;
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    auto element = [&](int k) -> unsigned { return half_of(rows[k][line / 2], line % 2); };
    words[matrix] = transposed ? element(2 * pair) | element(2 * pair + 1) << 16 : rows[line][pair];
  }
}

void store_matrices(void* tile, int place, const unsigned* words) {
  const Offer* lanes = gather_in_warp("store_matrices", words, vector_bytes);
  Request row = check_vector(tile, place, Access::write);
  track_write(row, Content::data, running_agent());
  for (int pair = 0; pair < 4; ++pair)
    memcpy(row.address + 4 * pair, &lanes[own_lane() % 8 * 4 + pair][own_lane() / 8], 4);
}

void warp_multiply(float* sums, const unsigned* left, unsigned right0, unsigned right1,
                   bool is_bf16) {
  Offer own = {left[0], left[2], left[1], left[3], right0, right1};
  const Offer* lanes = gather_in_warp("warp_multiply", own, sizeof own);
  // Four lanes hold a row or a column, in two words each.
  auto read = [&](float (&line)[depth], int which, int word) {
    for (int k = 0; k < depth; ++k)
      line[k] = widen(half_of(lanes[which * 4 + k % 8 / 2][word + k / 8], k % 2), is_bf16);
  };
  float rows[2][depth], columns[2][depth];
  for (int n = 0; n < 2; ++n) {
    read(rows[n], own_lane() / 4, 2 * n);
    read(columns[n], own_lane() % 4 * 2 + n, 4);
  }
  for (int k = 0; k < 4; ++k) sums[k] += dot(rows[k / 2], columns[k % 2]);
}

void forget_products() { own_products() = {}; }

void begin_products() { own_products().has_begun = true; }

void start_product(float* sums, int count, Operand left, Operand right, bool is_bf16, bool adds) {
  auto& [started, groups, has_begun] = own_products();
  if (!has_begun) fail("a product with no begin_products before it");
  started.push_back({sums, count, left, right, is_bf16, adds, groups, current_time()});
  track_operands(started.back());
}

void commit_products() {
  ++own_products().groups;
  own_products().has_begun = false;
}

void wait_products(int pending) {
  gather_in_warp("wait_products", &pending, sizeof pending);  // each lane has checked its bounds
  auto& [started, groups, has_begun] = own_products();
  auto product = started.begin();
  for (; product != started.end() && product->group < groups - pending; ++product) finish(*product);
  started.erase(started.begin(), product);
  warp_barrier();  // any lane can now free the operands
}

}  // namespace df::emulator
