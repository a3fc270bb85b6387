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

int running_rank();
void cluster_arrive();
void cluster_wait();

void open_gate(void* gates, int gate, int arrivals);
void arrive(void* gates, int gate, int rank, int bytes);
void arrive_after_copies(void* gates, int gate);
void await_gate(void* gates, int gate, int parity);
void send(void* array, long long index, const void* value, int bytes, void* mailboxes, int box,
          int rank);

struct TensorMap { const struct Mapping* mapping; };
void load_box(void* tile, int place, int item_bytes, TensorMap map, void* gates, int gate,
              int blocks, const int* corner, int axes);

void await_count(const int* counters, long long index, int count);
void wait_at_barrier(int line);
void warp_barrier();
unsigned shuffle(unsigned word, int lane);
unsigned shuffle_xor(unsigned word, int lanes);

struct Operand { const void* tile; int place; bool transposed; };
void load_matrices(unsigned* words, const void* tile, int place, bool transposed);
void store_matrices(void* tile, int place, const unsigned* words);
void warp_multiply(float* sums, const unsigned* left, unsigned right0, unsigned right1,
                   bool is_bf16);
void begin_products();
void start_product(float* sums, int count, Operand left, Operand right, bool is_bf16, bool adds);
void commit_products();
void wait_products(int pending);

unsigned narrow_to_bf16(float x);
unsigned narrow_to_f16(float x);
float widen_from_f16(unsigned short bits);
double inverse_erf(double y);
double inverse_erfc(double y);

// A kernel argument, packed by its `struct` code at the start of eight bytes.
using Slot = unsigned long long;

template <class T> constexpr char code_of = 0;
template <class T> constexpr char code_of<T*> = 'P';
template <> constexpr char code_of<TensorMap> = 'T';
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
