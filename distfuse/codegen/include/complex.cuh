// Arithmetic on complex numbers.
#pragma once

#include <math.cuh>

namespace df {

#define DF_COMPLEX template <class T> DF_INLINE Complex<T>

template <class T> DF_INLINE bool operator==(Complex<T> a, Complex<T> b) {
  return a.re == b.re && a.im == b.im;
}
template <class T> DF_INLINE bool operator!=(Complex<T> a, Complex<T> b) { return !(a == b); }

DF_COMPLEX complex(T re, T im) { return {re, im}; }
DF_COMPLEX operator-(Complex<T> z) { return {-z.re, -z.im}; }
DF_COMPLEX operator+(Complex<T> a, Complex<T> b) { return {a.re + b.re, a.im + b.im}; }
DF_COMPLEX operator-(Complex<T> a, Complex<T> b) { return {a.re - b.re, a.im - b.im}; }
DF_COMPLEX operator*(Complex<T> a, Complex<T> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// Smith's method, which squares nothing and so overflows only where it must.
DF_COMPLEX operator/(Complex<T> a, Complex<T> b) {
  if (b.re == 0 && b.im == 0) return {a.re / T(0), a.im / T(0)};
  if (abs(b.re) >= abs(b.im)) {
    T ratio = b.im / b.re, scale = 1 / (b.re + b.im * ratio);
    return {(a.re + a.im * ratio) * scale, (a.im - a.re * ratio) * scale};
  }
  T ratio = b.re / b.im, scale = 1 / (b.im + b.re * ratio);
  return {(a.re * ratio + a.im) * scale, (a.im * ratio - a.re) * scale};
}
DF_COMPLEX div(Complex<T> a, Complex<T> b) { return a / b; }

#undef DF_COMPLEX

}  // namespace df
