// The element types, and conversions between them.
#pragma once

#include <hardware.cuh>

namespace df {

using b8 = bool;
using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;

// These only store: arithmetic on them happens in f32.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> struct Identity { using type = T; };
template <class T> using exactly = typename Identity<T>::type;  // takes no part in deduction

template <class To, class From> DF_INLINE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof x);
  return result;
}

template <class T> DF_INLINE u32 round_pair(f32 low, f32 high) {
  return same<T, bf16> ? round_to_bf16x2(low, high) : round_to_f16x2(low, high);
}

// As in PyTorch, conversions to and from the narrow floats pass through f32.
template <class To, class From> DF_INLINE To cast(From x) {
  if constexpr (same<To, From>) return x;
  else if constexpr (same<From, bf16>) return cast<To>(bit_cast<f32>(u32(x.bits) << 16));
  else if constexpr (same<From, f16>) return cast<To>(widen_f16(x.bits));
  else if constexpr (same<To, bf16> || same<To, f16>) return To{u16(round_pair<To>(f32(x), 0))};
  else if constexpr (sizeof(To) < 4 && !same<To, b8>) return To(i64(x));  // wraps around
  else return To(x);
}

template <class T> DF_INLINE T infinity() { return T(bit_cast<f32>(0x7f800000u)); }
template <class T> DF_INLINE T not_a_number() { return T(bit_cast<f32>(0x7fc00000u)); }

}  // namespace df
