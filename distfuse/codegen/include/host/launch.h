// What the parts of the runtime share. It runs one launch at a time: the caller holds a lock.
#pragma once

#include <limits.h>
#include <stdint.h>

#include <algorithm>
#include <vector>

#include "runtime.h"

namespace df::emulator {

constexpr int warp_size = 32;
constexpr int max_threads = 1024, max_gates = 128;  // in a block
constexpr int max_cluster = 8;
constexpr int vector_bytes = 16;

// Whoever touches shared memory is an agent. The threads of a cluster come first, then its gates.
constexpr int first_gate = max_cluster * max_threads;
constexpr int max_agents = first_gate + max_cluster * max_gates;

// Where the 128-byte swizzle puts a byte of shared memory.
constexpr int swizzle(int offset) { return offset ^ (offset >> 7 & 7) << 4; }

// emulator.py mirrors this record.
struct Launch {
  void (*kernel)(const Slot* arguments);
  Slot* arguments;
  const long long* spans;  // per argument: the bytes that a tensor reaches, or -1 for a number
  int argument_count;
  int shared_bytes;
  Dim3 grid, block;
  int cluster;
  bool reverse;
};

// fibers.cpp. Each thread of the current cluster has a fiber.
bool reserve_fibers(int count);
void start_fiber(int fiber, void (*body)());  // returns when the body yields, which it must
void resume_fiber(int fiber);
void yield_fiber();

// threads.cpp.
struct Name { char text[80]; };
using Offer = unsigned[6];
int cluster_size();
int running_thread();  // within its block
int running_agent();
Name thread_name(int thread);
const Offer* gather_in_warp(const char* meeting, const void* offer, int bytes);  // one per lane
bool wait_for_change(const unsigned& counter);  // false if no thread is left that could change it
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// memory.cpp.
struct Array;
struct Request {
  const Array& array;
  long long index;
  int item_bytes, bytes;
  Access access;
  char* address;
  int offset;  // in the shared memory of the whole cluster; -1 in global memory
};
bool bind_arrays(const Launch& launch);  // replaces the tensors' addresses with handles
void forget_shared_memory();
Request check_global(const void* array, long long index, int item_bytes, int bytes, int alignment);
Request check_shared(const void* array, long long index, int item_bytes, int bytes, int rank,
                     int alignment = 0, Access access = Access::write);
[[noreturn]] void refuse(const Request& request, const char* fault, const char* detail = "");

// clocks.cpp. The knowledge is the running thread's.
using Time = int;
using Clock = std::vector<Time>;
struct Stamp { int agent; Time time; };
void reset_clocks();
void forget_knowledge();
Time current_time();
Stamp stamp_of(int agent);  // for what it does now
bool knows(Stamp stamp);
void record_deeds(Clock& clock, int agent);  // all that it has done so far
void record_knowledge(Clock& clock);
void learn(const Clock& clock);
void share_in_warp(int first);  // at a barrier: each thread learns what all have done and know
void share_in_block(int threads);

// races.cpp. The running thread must know earlier accesses to be over; the write is `agent`'s.
enum class Content { nothing, data, copy_in_flight, gate };
void forget_accesses(int bytes);
void track_read(const Request& request, Time started = INT_MAX);  // if it has gone on since then
void track_write(const Request& request, Content content, int agent);
void track_landing(int offset, int bytes, int agent);

// copies.cpp and tensor_cores.cpp. Of the running thread.
void forget_copies();
void land_all_copies(int agent);
void forget_products();

// cluster_barrier.cpp. The counts are the running thread's.
void reset_cluster_barrier(int threads);
void join_cluster_barrier();
void leave_cluster_barrier();
unsigned cluster_arrivals();
unsigned cluster_waits();

// gates.cpp.
struct Gate;
void forget_gates();
Gate& find_gate(void* gates, int index, int rank, const char* deed);
void deliver(Gate& gate, const Request& request, const void* bytes);
void close_gates();  // of the running block

}  // namespace df::emulator
