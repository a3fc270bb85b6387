// Vector clocks: what each thread knows to be over, by way of barriers and gates.
//
// A clock has a place for each block, which its barriers advance. Threads and gates get places only
// once they pass something on, so a kernel with barriers alone pays almost nothing.

#include <string.h>

#include "launch.h"

namespace df::emulator {
namespace {

Time now;
short places[max_agents];  // 0 for none yet
int place_count;
Clock block_clocks[max_cluster], thread_clocks[first_gate];  // a thread knows what either says

Time reading(const Clock& clock, size_t place) { return place < clock.size() ? clock[place] : 0; }

bool has_reached(int place, Time time) {
  return time < reading(block_clocks[running_rank()], place) ||
         time < reading(thread_clocks[running_agent()], place);
}

void tick(Clock& clock, size_t place) {
  if (clock.size() <= place) clock.resize(place + 1);
  clock[place] = ++now;
}

void merge(Clock& clock, const Clock& other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t place = 0; place < other.size(); ++place)
    clock[place] = clock[place] < other[place] ? other[place] : clock[place];
}

}  // namespace

void reset_clocks() {
  now = 1;
  memset(places, 0, sizeof places);
  place_count = max_cluster;
  for (Clock& clock : block_clocks) clock.clear();
}

void forget_knowledge() { thread_clocks[running_agent()].clear(); }

Time current_time() { return now; }

Stamp stamp_of(int agent) { return {agent, now}; }

bool knows(Stamp stamp) {
  auto [agent, time] = stamp;
  if (agent == running_agent()) return true;
  if (agent < first_gate && has_reached(agent / max_threads, time)) return true;
  return places[agent] && has_reached(places[agent], time);
}

void record_deeds(Clock& clock, int agent) {
  if (!places[agent]) places[agent] = place_count++;
  tick(clock, places[agent]);
}

void record_knowledge(Clock& clock) {
  merge(clock, block_clocks[running_rank()]);
  merge(clock, thread_clocks[running_agent()]);
}

void learn(const Clock& clock) { merge(thread_clocks[running_agent()], clock); }

void share_in_warp(int first) {
  first += running_rank() * max_threads;
  for (int agent = first; agent < first + warp_size; ++agent) {
    merge(thread_clocks[first], thread_clocks[agent]);
    record_deeds(thread_clocks[first], agent);
  }
  for (int lane = 1; lane < warp_size; ++lane) thread_clocks[first + lane] = thread_clocks[first];
}

void share_in_block(int threads) {
  int rank = running_rank();
  for (int agent = rank * max_threads; agent < rank * max_threads + threads; ++agent) {
    merge(block_clocks[rank], thread_clocks[agent]);
    thread_clocks[agent].clear();
  }
  tick(block_clocks[rank], rank);
}

}  // namespace df::emulator
