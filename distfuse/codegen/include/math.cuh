// The functions that primitives and index expressions call.
// docs/architecture.md states the accuracy of those that are faster than CUDA's.
#pragma once

#include <types.cuh>

namespace df {

// Indices. Divisors are positive; `quot` and `rem` also need x >= 0.

template <class I> DF_INLINE I quot(I x, I d) {
  if constexpr (sizeof(I) == 4) return u32(x) / u32(d);
  else return u64(x) / u64(d);
}
template <class I> DF_INLINE I rem(I x, I d) { return x - quot(x, d) * d; }
template <class I> DF_INLINE I floor_quot(I x, I d) { return x < 0 ? ~quot(~x, d) : quot(x, d); }
template <class I> DF_INLINE I floor_rem(I x, I d) { return x - floor_quot(x, d) * d; }

// Any type. NaN wins every comparison.

template <class T> DF_INLINE T maximum(T a, exactly<T> b) {
  if constexpr (same<T, f32>) return max_or_nan(a, b);
  else return a > b || a != a ? a : b;
}

template <class T> DF_INLINE T minimum(T a, exactly<T> b) {
  if constexpr (same<T, f32>) return min_or_nan(a, b);
  else return a < b || a != a ? a : b;
}

// Integers. Dividing by zero gives zero, and nothing traps.

template <class T> DF_INLINE T abs(T x) { return x < 0 ? -x : x; }
template <class T> DF_INLINE T div(T a, T b) { return b == 0 || i64(b) == -1 ? a * b : a / b; }

template <class T> DF_INLINE T fmod(T a, T b) { return b == 0 || i64(b) == -1 ? 0 : a % b; }

template <class T> DF_INLINE T pow(T base, T exponent) {
  if (exponent < 0 && base != 1 && i64(base) != -1) return 0;
  u64 result = 1, square = base;
  for (u64 bits = exponent; bits; bits >>= 1, square *= square)
    if (bits & 1) result *= square;
  return T(result);
}

// Floating point, as CUDA has it.

#define DF_UNARY(name, cuda)                              \
  DF_INLINE f32 name(f32 x) { return ::cuda##f(x); }      \
  DF_INLINE f64 name(f64 x) { return ::cuda(x); }
#define DF_BINARY(name, cuda)                                      \
  DF_INLINE f32 name(f32 a, f32 b) { return ::cuda##f(a, b); }     \
  DF_INLINE f64 name(f64 a, f64 b) { return ::cuda(a, b); }

DF_UNARY(abs, fabs)
DF_UNARY(cos, cos)
DF_UNARY(erf, erf)
DF_UNARY(log, log)
DF_UNARY(rsqrt, rsqrt)
DF_UNARY(sin, sin)
DF_UNARY(sqrt, sqrt)
DF_BINARY(fmod, fmod)
DF_BINARY(pow, pow)

DF_INLINE f32 div(f32 a, f32 b) { return a / b; }
DF_INLINE f64 div(f64 a, f64 b) { return a / b; }
template <class T> DF_INLINE T reciprocal(T x) { return T(1) / x; }

// Floating point, where CUDA's f32 would keep a kernel from reaching the speed of memory.

constexpr f32 LOG2_E = 1.44269504f;

DF_INLINE f64 exp(f64 x) { return ::exp(x); }
DF_INLINE f32 exp(f32 x) { return exp2_approx(x * LOG2_E); }

DF_INLINE f64 sigmoid(f64 x) { return 1 / (1 + ::exp(-x)); }
DF_INLINE f32 sigmoid(f32 x) { return reciprocal_approx(1 + exp2_approx(x * -LOG2_E)); }

DF_INLINE f64 tanh(f64 x) { return ::tanh(x); }
DF_INLINE f32 tanh(f32 x) {
  // Near zero the first form cancels, and a series takes over.
  f32 far = 1 - 2 * reciprocal_approx(1 + exp2_approx(x * (2 * LOG2_E)));
  f32 square = x * x;
  f32 near = x * (1 + square * (-0.33333f + square * 0.131973f));
  return abs(x) < 0.16f ? near : far;
}

}  // namespace df

#include <complex.cuh>
