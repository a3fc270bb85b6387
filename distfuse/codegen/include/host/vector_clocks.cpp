// Vector clocks, which track the happens-before order that barriers and mbarriers establish.
//
// A clock has an entry for each block, which that block's barriers advance. Threads and mbarriers
// get entries only once they release something, so a kernel with barriers alone pays almost
// nothing.

#include <string.h>

#include "launch.h"

namespace df::emulator {
namespace {

Time now;
short entries[max_agents];  // 0 for none yet
int entry_count;
// A thread is ordered after whatever its own clock or its block's has reached.
Clock block_clocks[max_cluster], thread_clocks[first_mbarrier];

Time time_at(const Clock& clock, size_t entry) { return entry < clock.size() ? clock[entry] : 0; }

bool has_reached(int entry, Time time) {
  return time < time_at(block_clocks[running_rank()], entry) ||
         time < time_at(thread_clocks[running_agent()], entry);
}

void tick(Clock& clock, size_t entry) {
  if (clock.size() <= entry) clock.resize(entry + 1);
  clock[entry] = ++now;
}

void merge(Clock& clock, const Clock& other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t entry = 0; entry < other.size(); ++entry)
    clock[entry] = clock[entry] < other[entry] ? other[entry] : clock[entry];
}

}  // namespace

void reset_clocks() {
  now = 1;
  memset(entries, 0, sizeof entries);
  entry_count = max_cluster;
  for (Clock& clock : block_clocks) clock.clear();
}

void reset_thread_clock() { thread_clocks[running_agent()].clear(); }

Time current_time() { return now; }

Stamp stamp_of(int agent) { return {agent, now}; }

bool is_ordered_after(Stamp stamp) {
  auto [agent, time] = stamp;
  if (agent == running_agent()) return true;
  if (agent < first_mbarrier && has_reached(agent / max_threads, time)) return true;
  return entries[agent] && has_reached(entries[agent], time);
}

void release_accesses(Clock& clock, int agent) {
  if (!entries[agent]) entries[agent] = entry_count++;
  tick(clock, entries[agent]);
}

void release_clock(Clock& clock) {
  merge(clock, block_clocks[running_rank()]);
  merge(clock, thread_clocks[running_agent()]);
}

void acquire_clock(const Clock& clock) { merge(thread_clocks[running_agent()], clock); }

void sync_warp_clocks(int first) {
  first += running_rank() * max_threads;
  for (int agent = first; agent < first + warp_size; ++agent) {
    merge(thread_clocks[first], thread_clocks[agent]);
    release_accesses(thread_clocks[first], agent);
  }
  for (int lane = 1; lane < warp_size; ++lane) thread_clocks[first + lane] = thread_clocks[first];
}

void sync_block_clocks(int threads) {
  int rank = running_rank();
  for (int agent = rank * max_threads; agent < rank * max_threads + threads; ++agent) {
    merge(block_clocks[rank], thread_clocks[agent]);
    thread_clocks[agent].clear();
  }
  tick(block_clocks[rank], rank);
}

}  // namespace df::emulator
