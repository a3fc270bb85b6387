// Checks every access: its bounds and alignment and, in shared memory, who else touched its bytes.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "launch.h"

namespace df::emulator {
namespace {

constexpr int max_arrays = 1 << 13;

struct Array {
  void* handle;
  char* data;
  long long bytes;
  int parameter;  // -1 in shared memory
};

// An epoch is the time between two barriers. Epochs only grow, so shadows are never cleared.
struct Shadow {
  uint64_t write_epoch, read_epoch;
  int writer;
  int first_reader, other_reader;  // a writer differs from one of them if from any reader
};

Array arrays[max_arrays];  // the parameters, then the shared arrays
int array_count, first_shared_array;

char* shared_memory;
Shadow* shadows;  // one per byte
int shared_bytes, shared_capacity;
uint64_t epoch, first_epoch_of_block;

// A handle is a tag that no address has, the array's number, and the low bits of its address.
constexpr uintptr_t handle_tag = uintptr_t(0xdf) << 48;

void* add_array(char* data, long long bytes, int parameter) {
  uintptr_t bits = handle_tag | uintptr_t(array_count) << 32 | (uintptr_t(data) & 0xfff);
  arrays[array_count] = {reinterpret_cast<void*>(bits), data, bytes, parameter};
  return arrays[array_count++].handle;
}

bool reserve_shared_memory(int bytes) {
  if (bytes <= shared_capacity) return true;
  free(shared_memory);
  free(shadows);
  shared_memory = static_cast<char*>(aligned_alloc(1024, (bytes + 1023) / 1024 * 1024));
  shadows = static_cast<Shadow*>(calloc(bytes, sizeof(Shadow)));
  shared_capacity = shared_memory && shadows ? bytes : 0;
  return shared_capacity > 0;
}

struct Request {
  const Array& array;
  long long index;
  int item_bytes, bytes;
  Access access;
};

[[noreturn]] void refuse(const Request& request, const char* fault, const char* detail = "") {
  const Array& array = request.array;
  Name name;
  if (array.parameter >= 0) snprintf(name.text, sizeof name.text, "parameter %d", array.parameter);
  else snprintf(name.text, sizeof name.text, "the shared array at offset %td",
                array.data - shared_memory);
  fail("%s %s of %d bytes at index %lld of %s, which has %lld elements%s", fault,
       request.access == Access::read ? "read" : "write", request.bytes, request.index, name.text,
       array.bytes / request.item_bytes, detail);
}

[[noreturn]] void refuse_race(const Request& request, int rival, const char* deed) {
  char detail[128];
  snprintf(detail, sizeof detail, ": %s %s there, with no barrier between",
           thread_name(rival).text, deed);
  refuse(request, "race on a", detail);
}

void track_shared(const Request& request, const char* address) {
  int thread = running_thread();
  Shadow* first = shadows + (address - shared_memory);
  for (Shadow* byte = first; byte < first + request.bytes; ++byte) {
    if (byte->write_epoch == epoch && byte->writer != thread)
      refuse_race(request, byte->writer, "wrote");

    if (request.access == Access::write) {
      if (byte->read_epoch == epoch) {
        int reader = byte->first_reader != thread ? byte->first_reader : byte->other_reader;
        if (reader != thread) refuse_race(request, reader, "read");
      }
      byte->write_epoch = epoch;
      byte->writer = thread;
    } else if (byte->write_epoch < first_epoch_of_block) {
      refuse(request, "uninitialised", ": nothing wrote there, or a barrier is missing");
    } else if (byte->read_epoch != epoch) {
      byte->read_epoch = epoch;
      byte->first_reader = byte->other_reader = thread;
    } else if (byte->first_reader != thread) {
      byte->other_reader = thread;
    }
  }
}

}  // namespace

bool bind_arrays(const Launch& launch) {
  if (launch.argument_count > max_arrays) return false;
  array_count = 0;
  for (int i = 0; i < launch.argument_count; ++i) {
    if (launch.spans[i] < 0) continue;
    char* data = reinterpret_cast<char*>(launch.arguments[i]);
    launch.arguments[i] = reinterpret_cast<Slot>(add_array(data, launch.spans[i], i));
  }
  first_shared_array = array_count;
  shared_bytes = launch.shared_bytes;
  return reserve_shared_memory(shared_bytes);
}

void forget_shared_memory() {
  array_count = first_shared_array;
  first_epoch_of_block = ++epoch;
}

void order_shared_memory() { ++epoch; }

void* declare_shared(long long offset, long long count, int item_bytes) {
  long long bytes = count * item_bytes;
  if (offset < 0 || count < 0 || offset + bytes > shared_bytes)
    fail("the shared array at offset %lld takes %lld bytes, beyond the kernel's shared_bytes of %d",
         offset, bytes, shared_bytes);
  char* data = shared_memory + offset;
  for (int i = first_shared_array; i < array_count; ++i)
    if (arrays[i].data == data && arrays[i].bytes == bytes) return arrays[i].handle;
  if (array_count == max_arrays) fail("the emulator tracks at most %d arrays", max_arrays);
  return add_array(data, bytes, -1);
}

void* locate(const void* handle, long long index, int item_bytes, int bytes, Access access) {
  uintptr_t number = (uintptr_t(handle) ^ handle_tag) >> 32;
  if (number >= uintptr_t(array_count) || arrays[number].handle != handle)
    fail("access at index %lld of a pointer that is neither a parameter nor a shared array", index);

  const Array& array = arrays[number];
  Request request{array, index, item_bytes, bytes, access};
  // The second test keeps the product in the third from overflowing.
  if (index < 0 || index > array.bytes || index * item_bytes + bytes > array.bytes)
    refuse(request, "out-of-bounds");
  char* address = array.data + index * item_bytes;
  if (uintptr_t(address) & (bytes - 1)) refuse(request, "misaligned");
  if (array.parameter < 0) track_shared(request, address);
  return address;
}

}  // namespace df::emulator
