// What the parts of the runtime share. It runs one launch at a time: the caller holds a lock.
#pragma once

#include <stdint.h>

#include "runtime.h"

namespace df::emulator {

constexpr int max_threads = 1024;  // in a block
constexpr int max_cluster = 8;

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
struct Name { char text[64]; };
int cluster_size();
int running_rank();
int running_thread();  // within its block
Name thread_name(int thread);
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
void forget_shared_arrays();
Request check_global(const void* array, long long index, int item_bytes, int bytes, int alignment);
Request check_shared(const void* array, long long index, int item_bytes, int bytes, int rank);
[[noreturn]] void refuse(const Request& request, const char* fault, const char* detail = "");

// races.cpp. An epoch is the time between two barriers of a block.
using Epoch = uint64_t;
struct Round { int mailbox; unsigned number; };
bool reserve_shadows(int bytes);
void forget_accesses();
void start_epoch();  // earlier accesses of the running block can no longer race with its later ones
Epoch current_epoch();
void track_access(const Request& request);
void track_copy(const Request& request);
void track_landing(int offset, int bytes);
void track_opening(const Request& request);
void track_mail(const Request& request, int rank, Round round, Epoch seen);

// copies.cpp.
void forget_copies();  // of the running thread

// cluster_barrier.cpp. The counts are the running thread's.
void reset_cluster_barrier(int threads);
void join_cluster_barrier();
void leave_cluster_barrier();
unsigned cluster_arrivals();
unsigned cluster_waits();

// mailboxes.cpp.
void forget_mailboxes();
void share_mail();  // at a barrier: what one thread has awaited, all have
void close_mailboxes();
bool has_awaited(Round round);  // the running thread
bool anyone_has_awaited(int rank, Round round);

}  // namespace df::emulator
