// What the parts of the runtime share. It runs one launch at a time: the caller holds a lock.
#pragma once

#include "runtime.h"

namespace df::emulator {

constexpr int max_threads = 1024;

// emulator.py mirrors this record.
struct Launch {
  void (*kernel)(const Slot* arguments);
  Slot* arguments;
  const long long* spans;  // per argument: the bytes that a tensor reaches, or -1 for a number
  int argument_count;
  int shared_bytes;
  Dim3 grid, block;
  bool reverse;
};

// fibers.cpp. Fiber i runs thread i of the current block.
bool reserve_fibers(int count);
void start_fiber(int fiber, void (*body)());  // returns when the body yields, which it must
void resume_fiber(int fiber);
void yield_fiber();

// memory.cpp.
bool bind_arrays(const Launch& launch);  // replaces the tensors' addresses with handles
void forget_shared_memory();
void order_shared_memory();  // earlier accesses can no longer race with later ones

// threads.cpp.
struct Name { char text[64]; };
int running_thread();
Name thread_name(int thread);
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace df::emulator
