// Emulates cp.async. To expose races, each copy completes as late as it may: at its thread's wait,
// where it counts as that thread's store, or in the phase of an mbarrier.

#include <string.h>

#include "launch.h"

namespace df::emulator {
namespace {

constexpr int poison = 0xff;  // NaN in every floating-point type

struct Copy {
  char* to;
  const char* from;
  int offset;  // of `to`
  int bytes;   // of `from`
  long long group;
};

struct Queue {
  std::vector<Copy> copies;  // the oldest first
  long long groups;          // committed so far, the empty ones included
};

Queue queues[max_cluster][max_threads];

Queue& own_queue() { return queues[running_rank()][running_thread()]; }

void complete(const Copy& copy, int agent) {
  memset(copy.to, 0, vector_bytes);
  if (copy.bytes > 0) memcpy(copy.to, copy.from, copy.bytes);
  track_cp_async_write(copy.offset, vector_bytes, agent);
}

}  // namespace

void reset_cp_async() { own_queue().copies.clear(); }

void cp_async(void* tile, long long place, const void* array, long long index, int item_bytes,
              int bytes) {
  if (bytes < 0 || bytes > vector_bytes)
    fail("a cp.async reads 0 to %d bytes, not %d", vector_bytes, bytes);
  const char* from = nullptr;
  if (bytes > 0) from = check_global(array, index, item_bytes, bytes, vector_bytes).address;
  Request to = check_shared(tile, place, item_bytes, vector_bytes, running_rank());
  track_write(to, Content::copy_in_flight, running_agent());
  memset(to.address, poison, vector_bytes);
  Queue& queue = own_queue();
  queue.copies.push_back({to.address, from, to.offset, bytes, queue.groups});
}

void complete_all_cp_async(int agent) {
  for (const Copy& copy : own_queue().copies) complete(copy, agent);
  reset_cp_async();
}

void cp_async_commit() { ++own_queue().groups; }

void cp_async_wait(int pending) {
  auto& [copies, groups] = own_queue();
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < groups - pending; ++copy)
    complete(*copy, running_agent());
  copies.erase(copies.begin(), copy);
}

}  // namespace df::emulator
