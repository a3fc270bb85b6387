// Random numbers as functions of an element's position. ir/ops/random.py has the same in PyTorch.
#pragma once

#include <math.cuh>
#include <types.cuh>

namespace df {

struct Words { u32 a, b, c, d; };

// Philox4x32-10. The lanes of a vector ask for the same words, which the compiler computes once.
DF_INLINE Words philox(u64 seed, u64 offset, u64 subsequence) {
  Words x{u32(offset), u32(offset >> 32), u32(subsequence), u32(subsequence >> 32)};
  u32 low_key = seed, high_key = seed >> 32;
#pragma unroll
  for (int pass = 0; pass < 10; ++pass) {
    u64 first = u64(0xD2511F53u) * x.a, second = u64(0xCD9E8D57u) * x.c;
    x = {u32(second >> 32) ^ x.b ^ low_key, u32(second),
         u32(first >> 32) ^ x.d ^ high_key, u32(first)};
    low_key += 0x9E3779B9u;
    high_key += 0xBB67AE85u;
  }
  return x;
}

DF_INLINE f32 fraction(u32 word) { return (f32(word) + 0.5f) * 0x1p-32f; }
DF_INLINE f64 fraction(u32 low, u64 high) { return (f64(low ^ (high << 21)) + 0.5) * 0x1p-53; }

template <class T> struct Fractions { T even, odd; };

// Returns two fractions in (0, 1], for the pair of elements that `place` belongs to.
template <class T> DF_INLINE Fractions<T> fractions(Words x, int place) {
  if constexpr (same<T, f64>) return {fraction(x.a, x.b), fraction(x.c, x.d)};
  else return {fraction(place & 2 ? x.c : x.a), fraction(place & 2 ? x.d : x.b)};
}

template <class T> DF_INLINE T uniform(u64 subsequence, int place, u64 seed, u64 offset) {
  Fractions<T> pair = fractions<T>(philox(seed, offset, subsequence), place);
  T x = place & 1 ? pair.odd : pair.even;
  return x == 1 ? 0 : x;
}

template <class T> DF_INLINE T normal(u64 subsequence, int place, u64 seed, u64 offset) {
  Fractions<T> pair = fractions<T>(philox(seed, offset, subsequence), place);
  T angle = pair.odd * T(6.283185307179586);
  return sqrt(-2 * log(pair.even)) * (place & 1 ? cos(angle) : sin(angle));
}

}  // namespace df
