// Runs a grid, block by block. A warp runs as far ahead of the others as barriers allow.

#include <stdarg.h>
#include <stdio.h>

#include "launch.h"

namespace df::emulator {

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int warp_size = 32;

enum class State { unstarted, ready, at_shuffle, at_barrier, finished };

struct Thread {
  Dim3 index;
  State state;
  int barrier_line;
  int shuffle_lanes;
  unsigned sent, received;
};

Launch launch;
Thread threads[max_threads];
int thread_count;
int running;
char failure[512];  // empty while all is well

template <class T> T in_order(T step, T count) { return launch.reverse ? count - 1 - step : step; }

Dim3 unflatten(unsigned long long flat, Dim3 size) {
  return {unsigned(flat % size.x), unsigned(flat / size.x % size.y),
          unsigned(flat / size.x / size.y)};
}

void record_failure(int thread, const char* what) {
  snprintf(failure, sizeof failure, "block (%u, %u, %u), %s: %s", blockIdx.x, blockIdx.y,
           blockIdx.z, thread_name(thread).text, what);
}

// Always false, for the caller to return.
bool report_absence(int waiting, int absent) {
  const char* meeting = threads[waiting].state == State::at_shuffle ? "shuffle" : "barrier";
  char what[256];
  if (absent >= thread_count) {
    snprintf(what, sizeof what, "a shuffle needs %d lanes, and this warp has %d", warp_size,
             thread_count % warp_size);
  } else {
    bool finished = threads[absent].state == State::finished;
    snprintf(what, sizeof what, "waits at a %s that %s never reaches: it %s", meeting,
             thread_name(absent).text, finished ? "has returned" : "waits at a barrier elsewhere");
  }
  record_failure(waiting, what);
  return false;
}

void pause_as(State state) {
  threads[running].state = state;
  yield_fiber();
}

void run_kernel() {
  launch.kernel(launch.arguments);
  pause_as(State::finished);
}

bool run_thread(int thread) {
  running = thread;
  threadIdx = threads[thread].index;
  if (threads[thread].state == State::unstarted) start_fiber(thread, run_kernel);
  else resume_fiber(thread);
  return !failure[0];
}

// Until each of its threads has returned or waits at a barrier.
bool run_warp(int first) {
  int lanes = thread_count - first < warp_size ? thread_count - first : warp_size;
  while (true) {
    int shuffling = -1;
    for (int step = 0; step < lanes; ++step) {
      int thread = first + in_order(step, lanes);
      if (!run_thread(thread)) return false;
      if (threads[thread].state == State::at_shuffle) shuffling = thread;
    }
    if (shuffling < 0) return true;

    for (int lane = 0; lane < warp_size; ++lane)
      if (lane >= lanes || threads[first + lane].state != State::at_shuffle)
        return report_absence(shuffling, first + lane);

    for (int lane = 0; lane < warp_size; ++lane) {
      Thread& thread = threads[first + lane];
      thread.received = threads[first + ((lane ^ thread.shuffle_lanes) & (warp_size - 1))].sent;
      thread.state = State::ready;
    }
  }
}

bool run_block() {
  forget_shared_memory();
  for (int thread = 0; thread < thread_count; ++thread) threads[thread].state = State::unstarted;
  int warps = (thread_count + warp_size - 1) / warp_size;
  while (true) {
    for (int step = 0; step < warps; ++step)
      if (!run_warp(in_order(step, warps) * warp_size)) return false;

    int waiting = 0;
    while (waiting < thread_count && threads[waiting].state == State::finished) ++waiting;
    if (waiting == thread_count) return true;

    for (int other = 0; other < thread_count; ++other) {
      Thread& thread = threads[other];
      if (thread.state == State::finished || thread.barrier_line != threads[waiting].barrier_line)
        return report_absence(waiting, other);
      thread.state = State::ready;
    }
    order_shared_memory();
  }
}

}  // namespace

int running_thread() { return running; }

Name thread_name(int thread) {
  Name name;
  Dim3 index = threads[thread].index;
  snprintf(name.text, sizeof name.text, "thread (%u, %u, %u)", index.x, index.y, index.z);
  return name;
}

void fail(const char* format, ...) {
  char what[384];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  record_failure(running, what);
  yield_fiber();  // the launch ends, so nothing resumes this thread
  __builtin_trap();
}

void wait_at_barrier(int line) {
  threads[running].barrier_line = line;
  pause_as(State::at_barrier);
}

unsigned exchange_in_warp(unsigned word, int lanes) {
  Thread& thread = threads[running];
  thread.sent = word;
  thread.shuffle_lanes = lanes;
  pause_as(State::at_shuffle);
  return thread.received;
}

// Called by -fsanitize=integer-divide-by-zero, in place of a signal that would end the process.
extern "C" void __ubsan_handle_divrem_overflow(void*, void*, void*) {
  fail("integer division by zero");
}

// Returns what went wrong, or null.
extern "C" const char* df_emulator_launch(const Launch* request) {
  launch = *request;
  gridDim = launch.grid;
  blockDim = launch.block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  if (!reserve_fibers(thread_count) || !bind_arrays(launch)) return "the emulator is out of memory";
  for (int thread = 0; thread < thread_count; ++thread)
    threads[thread].index = unflatten(thread, blockDim);

  failure[0] = 0;
  unsigned long long blocks = 1ull * gridDim.x * gridDim.y * gridDim.z;
  for (unsigned long long step = 0; step < blocks; ++step) {
    blockIdx = unflatten(in_order(step, blocks), gridDim);
    if (!run_block()) return failure;
  }
  return nullptr;
}

}  // namespace df::emulator
