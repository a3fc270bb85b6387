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

// Integers. Nothing traps or is undefined: results wrap around, and dividing by zero gives zero.

template <class T> constexpr u64 BITS = 8 * sizeof(T);
template <class T> DF_INLINE u64 zero_extended(T x) { return u64(x) & ~0ull >> (64 - BITS<T>); }

template <class T> DF_INLINE bool signbit(T x) { return i64(x) < 0; }
template <class T> DF_INLINE T abs(T x) { return signbit(x) ? T(-u64(x)) : x; }
template <class T> DF_INLINE T div(T a, T b) {
  return b == 0 ? 0 : i64(b) == -1 ? T(-u64(a)) : a / b;
}
template <class T> DF_INLINE T fmod(T a, T b) { return b == 0 || i64(b) == -1 ? 0 : a % b; }

template <class T> DF_INLINE T pow(T base, T exponent) {
  if (signbit(exponent) && base != 1 && i64(base) != -1) return 0;
  u64 result = 1, square = base;
  for (u64 bits = exponent; bits; bits >>= 1, square *= square)
    if (bits & 1) result *= square;
  return T(result);
}

template <class T> DF_INLINE T gcd(T a, T b) {
  while (b != 0) {
    T rest = fmod(a, b);
    a = b;
    b = rest;
  }
  return abs(a);
}

// A count that is negative, or as large as the type, shifts every bit out.
template <class T> DF_INLINE T bitwise_left_shift(T x, T count) {
  return u64(count) < BITS<T> ? T(u64(x) << count) : 0;
}
template <class T> DF_INLINE T bitwise_right_shift(T x, T count) {
  return u64(count) < BITS<T> ? x >> count : -signbit(x);
}
template <class T> DF_INLINE T logical_right_shift(T x, T count) {
  return u64(count) < BITS<T> ? T(zero_extended(x) >> count) : 0;
}

// Floating point, from CUDA's math library.

#define DF_UNARY(name, cuda)                              \
  DF_INLINE f32 name(f32 x) { return ::cuda##f(x); }      \
  DF_INLINE f64 name(f64 x) { return ::cuda(x); }
#define DF_BINARY(name)                                            \
  DF_INLINE f32 name(f32 a, f32 b) { return ::name##f(a, b); }     \
  DF_INLINE f64 name(f64 a, f64 b) { return ::name(a, b); }
#define DF_SAME(name) DF_UNARY(name, name)

DF_UNARY(abs, fabs) DF_UNARY(round, rint)
DF_SAME(ceil) DF_SAME(floor) DF_SAME(trunc) DF_SAME(sqrt) DF_SAME(rsqrt)
DF_SAME(exp) DF_SAME(exp2) DF_SAME(expm1) DF_SAME(log) DF_SAME(log2) DF_SAME(log10) DF_SAME(log1p)
DF_SAME(sin) DF_SAME(cos) DF_SAME(tan) DF_SAME(asin) DF_SAME(acos) DF_SAME(atan)
DF_SAME(sinh) DF_SAME(cosh) DF_SAME(asinh) DF_SAME(acosh) DF_SAME(atanh)
DF_SAME(erf) DF_SAME(erfc) DF_SAME(erfinv) DF_SAME(erfcinv) DF_SAME(lgamma)
DF_BINARY(atan2) DF_BINARY(copysign) DF_BINARY(fmod) DF_BINARY(hypot) DF_BINARY(nextafter)
DF_BINARY(pow)

#undef DF_UNARY
#undef DF_BINARY
#undef DF_SAME

DF_INLINE f32 div(f32 a, f32 b) { return a / b; }
DF_INLINE f64 div(f64 a, f64 b) { return a / b; }
DF_INLINE bool signbit(f32 x) { return bit_cast<i32>(x) < 0; }
DF_INLINE bool signbit(f64 x) { return bit_cast<i64>(x) < 0; }
template <class T> DF_INLINE bool isinf(T x) { return abs(x) == infinity<T>(); }
template <class T> DF_INLINE bool isfinite(T x) { return abs(x) < infinity<T>(); }
template <class T> DF_INLINE T reciprocal(T x) { return T(1) / x; }

// Integers and floating point. NaN wins every comparison, and -0 is below 0.

template <class T> DF_INLINE T maximum(T a, exactly<T> b) {
  if constexpr (same<T, f32>) return max_or_nan(a, b);
  else if constexpr (same<T, f64>) return a > b || a != a || (a == b && signbit(b)) ? a : b;
  else return a > b ? a : b;
}

template <class T> DF_INLINE T minimum(T a, exactly<T> b) {
  if constexpr (same<T, f32>) return min_or_nan(a, b);
  else if constexpr (same<T, f64>) return a < b || a != a || (a == b && signbit(a)) ? a : b;
  else return a < b ? a : b;
}

template <class T> DF_INLINE T sign(T x) { return T((x > 0) - (x < 0)); }

template <class T> DF_INLINE T remainder(T a, T b) {
  T rest = fmod(a, b);
  return rest != 0 && signbit(rest) != signbit(b) ? rest + b : rest;
}

// Fast approximations, where CUDA's f32 functions would make a memory-bound kernel compute-bound.

constexpr f32 LOG2_E = 1.44269504f;

DF_INLINE f32 fast_exp(f32 x) { return exp2_approx(x * LOG2_E); }

DF_INLINE f64 sigmoid(f64 x) { return 1 / (1 + ::exp(-x)); }
DF_INLINE f32 sigmoid(f32 x) { return reciprocal_approx(1 + exp2_approx(x * -LOG2_E)); }

DF_INLINE f32 one_plus_tanh(f32 x) { return 2 * reciprocal_approx(1 + exp2_approx(x * (-2 * LOG2_E))); }

// erfc(|x|) is 2 to the power of a polynomial, which is fitted for the absolute error, and keeps falling.
DF_INLINE f32 one_plus_erf(f32 x) {
  const f32 t = abs(x);
  f32 p = -4.53585162e-05f * t + 0.000445507001f;
  p = ((p * t - 0.00148943963f) * t - 0.000774632732f) * t + 0.0282536838f;
  p = ((p * t - 0.148481622f) * t - 0.918416381f) * t - 1.62790859f;
  const f32 tail = exp2_approx(p * t);
  return x < 0 ? tail : 2 - tail;
}

DF_INLINE f64 tanh(f64 x) { return ::tanh(x); }
DF_INLINE f32 tanh(f32 x) {
  // Near zero the first form cancels, and a series takes over.
  f32 far = one_plus_tanh(x) - 1;
  f32 square = x * x;
  f32 near = x * (1 + square * (-0.33333f + square * 0.131973f));
  return abs(x) < 0.16f ? near : far;
}

}  // namespace df

#include <complex.cuh>
