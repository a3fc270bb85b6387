// What kernels call in the emulator's runtime, which is the .cpp files here, built as one library.
// Every kernel's build reads this file, so it includes nothing.
#pragma once

namespace df::emulator {

struct Dim3 { unsigned x, y, z; };
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

// A kernel's pointers are handles that only `locate` can follow. Bounds are therefore exact even
// where two arrays start at one address. A handle is aligned as its array is.
enum class Access { read, write };
void* locate(const void* array, long long index, int item_bytes, int bytes, Access access);
void* declare_shared(long long offset, long long count, int item_bytes);

void start_copy(void* tile, long long place, const void* array, long long index, int item_bytes,
                int bytes);
void commit_copies();
void wait_copies(int pending);

void cluster_arrive();
void cluster_wait();
void open_mailbox(void* mailboxes, int box);
void send(void* array, long long index, const void* value, int bytes, void* mailboxes, int box,
          int rank);
void expect_mail(void* mailboxes, int box, int bytes);
void await_mail(void* mailboxes, int box, int parity);

void wait_at_barrier(int line);
unsigned exchange_in_warp(unsigned word, int lanes);

unsigned narrow_to_bf16(float x);
unsigned narrow_to_f16(float x);
float widen_from_f16(unsigned short bits);
double inverse_erf(double y);
double inverse_erfc(double y);

// A kernel argument, packed by its `struct` code at the start of eight bytes.
using Slot = unsigned long long;

template <class T> constexpr char code_of = 0;
template <class T> constexpr char code_of<T*> = 'P';
template <> constexpr char code_of<int> = 'i';
template <> constexpr char code_of<long> = 'q';
template <> constexpr char code_of<long long> = 'q';
template <> constexpr char code_of<float> = 'f';
template <> constexpr char code_of<double> = 'd';
template <> constexpr char code_of<bool> = '?';

// Becomes the parameter that it is passed to, and like a GPU launch converts nothing.
template <char CODE> struct Argument {
  const Slot* slot;

  template <class T> __attribute__((always_inline)) operator T() const {
    static_assert(code_of<T> == CODE, "the signature does not match the kernel's parameters");
    return *reinterpret_cast<const T*>(slot);
  }
};

}  // namespace df::emulator
