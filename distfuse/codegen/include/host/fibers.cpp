// Fibers: a stack for each GPU thread, and switching between them. `setcontext` makes a system
// call, so it only enters each stack once; every later switch is a `_longjmp`, which makes none.
// Build this without _FORTIFY_SOURCE, whose `_longjmp` refuses to change stacks.

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "launch.h"

namespace df::emulator {
namespace {

constexpr size_t stack_bytes = 1 << 20;  // above a GPU thread's 512 KiB; touched pages alone cost
constexpr size_t guard_bytes = 1 << 16;

struct Fiber {
  jmp_buf entry;  // starting from here discards whatever the last body left on the stack
  jmp_buf paused;
};

Fiber fibers[max_cluster * max_threads];
int fiber_count;
Fiber* current;
void (*next_body)();
jmp_buf scheduler;

void enter_stack() {
  if (!_setjmp(current->entry)) _longjmp(scheduler, 1);
  next_body();
  __builtin_trap();
}

bool add_fiber() {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  void* stack = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (stack == MAP_FAILED) return false;
  mprotect(stack, guard_bytes, PROT_NONE);

  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = stack_bytes - fiber_count % 256 * 320;  // spread over cache sets
  context.uc_link = nullptr;
  makecontext(&context, enter_stack, 0);
  current = &fibers[fiber_count++];
  if (!_setjmp(scheduler)) setcontext(&context);
  return true;
}

}  // namespace

bool reserve_fibers(int count) {
  while (fiber_count < count)
    if (!add_fiber()) return false;
  return true;
}

void start_fiber(int fiber, void (*body)()) {
  current = &fibers[fiber];
  next_body = body;
  if (!_setjmp(scheduler)) _longjmp(current->entry, 1);
}

void resume_fiber(int fiber) {
  current = &fibers[fiber];
  if (!_setjmp(scheduler)) _longjmp(current->paused, 1);
}

void yield_fiber() {
  if (!_setjmp(current->paused)) _longjmp(scheduler, 1);
}

}  // namespace df::emulator
