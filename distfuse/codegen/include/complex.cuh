// Functions of complex numbers. Branch cuts, infinities and NaN are as in C99's Annex G, except
// that products and quotients, like PyTorch's, do not recover an infinity from NaN.
#pragma once

#include <math.cuh>

namespace df {

#define DF_COMPLEX template <class T> DF_INLINE Complex<T>
// A call costs little beside these, and inlining them into unrolled loops is slow to compile.
#define DF_COMPLEX_CALL template <class T> DF_NOINLINE Complex<T>

constexpr f64 HALF_PI = 1.5707963267948966, LN_2 = 0.6931471805599453, LN_10 = 2.302585092994046;

template <class T> DF_INLINE bool operator==(Complex<T> a, Complex<T> b) {
  return a.re == b.re && a.im == b.im;
}
template <class T> DF_INLINE bool operator!=(Complex<T> a, Complex<T> b) { return !(a == b); }

// CUDA's hypot can round the largest number up to infinity.
template <class T> DF_INLINE T abs(Complex<T> z) {
  T x = abs(z.re), y = abs(z.im);
  return y < x * T(0x1p-30) ? x : x < y * T(0x1p-30) ? y : hypot(x, y);
}
template <class T> DF_INLINE bool isinf(Complex<T> z) { return isinf(z.re) || isinf(z.im); }
template <class T> DF_INLINE bool isfinite(Complex<T> z) {
  return isfinite(z.re) && isfinite(z.im);
}

// Arithmetic.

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

DF_COMPLEX times_i(Complex<T> z) { return {-z.im, z.re}; }
DF_COMPLEX over_i(Complex<T> z) { return {z.im, -z.re}; }
DF_COMPLEX swapped(Complex<T> z) { return {z.im, z.re}; }
DF_COMPLEX scaled(Complex<T> z, exactly<T> factor) { return {z.re * factor, z.im * factor}; }

// Roots, exponentials and logarithms.

DF_COMPLEX_CALL sqrt(Complex<T> z) {
  if (isinf(z.im)) return {infinity<T>(), z.im};
  if (z.re == 0 && z.im == 0) return {0, z.im};
  T scale = abs(z.re) > 1 || abs(z.im) > 1 ? 0.5 : 0x1p27;  // away from both ends of the range
  Complex<T> w = scaled(z, scale * scale);
  T larger = sqrt((abs(w.re) + abs(w)) / 2) / scale, smaller = abs(z.im) / (2 * larger);
  if (z.re < 0) return {smaller, copysign(larger, z.im)};
  return {larger, copysign(smaller, z.im)};
}
DF_COMPLEX rsqrt(Complex<T> z) { return reciprocal(sqrt(z)); }

// Computes factor * exp(z), which may be finite though exp(z.re) is not.
DF_COMPLEX_CALL scaled_exp(Complex<T> z, exactly<T> factor) {
  if (isinf(z.re) && !isfinite(z.im)) return z.re < 0 ? 0 : complex(z.re, z.im - z.im);
  bool in_halves = z.re > 80;
  T size = exp(in_halves ? z.re / 2 : z.re), rest = in_halves ? size * factor : factor;
  return {size * cos(z.im) * rest, z.im == 0 ? z.im : size * sin(z.im) * rest};
}
DF_COMPLEX exp(Complex<T> z) { return scaled_exp(z, 1); }
DF_COMPLEX exp2(Complex<T> z) { return exp(scaled(z, LN_2)); }
DF_COMPLEX sigmoid(Complex<T> z) { return reciprocal(Complex<T>(1) + exp(-z)); }

DF_COMPLEX_CALL expm1(Complex<T> z) {
  Complex<T> w = exp(z);
  T half = sin(z.im / 2);
  return {abs(z.re) < 1 ? expm1(z.re) * cos(z.im) - 2 * half * half : w.re - 1, w.im};
}

DF_COMPLEX_CALL log(Complex<T> z) {
  T size = abs(z), angle = atan2(z.im, z.re);
  if (isinf(size)) return {log(abs(scaled(z, 0.5))) + T(LN_2), angle};
  if (!(size > T(0.7) && size < T(1.4))) return {log(size), angle};
  T larger = maximum(abs(z.re), abs(z.im)), smaller = minimum(abs(z.re), abs(z.im));
  return {log1p((larger - 1) * (larger + 1) + smaller * smaller) / 2, angle};
}
DF_COMPLEX log2(Complex<T> z) { return scaled(log(z), 1 / LN_2); }
DF_COMPLEX log10(Complex<T> z) { return scaled(log(z), 1 / LN_10); }

DF_COMPLEX_CALL log1p(Complex<T> z) {
  Complex<T> w = log(complex(1 + z.re, z.im));
  return {abs(z) < T(0.5) ? log1p(z.re * (2 + z.re) + z.im * z.im) / 2 : w.re, w.im};
}

DF_COMPLEX_CALL pow(Complex<T> base, Complex<T> exponent) {
  if (exponent == Complex<T>(0)) return 1;
  if (base == Complex<T>(0) && exponent.re > 0) return 0;
  return exp(exponent * log(base));
}

// Hyperbolic and circular functions. Beyond FAR, exp(-x) is lost beside exp(x).

constexpr int FAR = 20;

// Multiplies, but lets zero win over infinity and NaN.
template <class T> DF_INLINE T zero_wins(T a, T b) {
  return (a == 0 || b == 0) && !isfinite(a + b) ? 0 : a * b;
}

DF_COMPLEX_CALL sinh(Complex<T> z) {
  if (abs(z.re) > FAR) return z.re > 0 ? scaled_exp(z, 0.5) : -scaled_exp(-z, 0.5);
  return {zero_wins(sinh(z.re), cos(z.im)), zero_wins(cosh(z.re), sin(z.im))};
}

DF_COMPLEX_CALL cosh(Complex<T> z) {
  if (abs(z.re) > FAR) return scaled_exp(z.re > 0 ? z : -z, 0.5);
  return {cosh(z.re) * cos(z.im), zero_wins(sinh(z.re), sin(z.im))};
}

// This and the inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions".
DF_COMPLEX_CALL tanh(Complex<T> z) {
  if (!isfinite(z.im) && !isinf(z.re)) return {z.re == 0 ? z.re : z.im - z.im, z.im - z.im};
  if (abs(z.re) > FAR) {
    T wave = 4 * sin(z.im) * cos(z.im);
    return {sign(z.re), zero_wins(wave, exp(-2 * abs(z.re)))};
  }
  T t = tan(z.im), s = sinh(z.re), beta = 1 + t * t, divisor = 1 + beta * s * s;
  return {beta * sqrt(1 + s * s) * s / divisor, t == 0 ? t : t / divisor};
}

DF_COMPLEX sin(Complex<T> z) { return over_i(sinh(times_i(z))); }
DF_COMPLEX cos(Complex<T> z) { return cosh(times_i(z)); }
DF_COMPLEX tan(Complex<T> z) { return over_i(tanh(times_i(z))); }

// Their inverses.

// Whether z is so large that adding 1 does not change it.
template <class T> DF_INLINE bool is_huge(Complex<T> z) { return abs(z) > T(1e17); }

DF_COMPLEX_CALL asinh(Complex<T> z) {
  if (z.re != z.re) return isinf(z.im) ? swapped(z) : complex(z.re, z.im == 0 ? z.im : z.re);
  if (is_huge(z)) return {copysign(log(z).re + T(LN_2), z.re), atan2(z.im, abs(z.re))};
  Complex<T> a = sqrt(complex(1 + z.im, -z.re)), b = sqrt(complex(1 - z.im, z.re));
  return {asinh(a.re * b.im - b.re * a.im), atan2(z.im, a.re * b.re - a.im * b.im)};
}

DF_COMPLEX_CALL acos(Complex<T> z) {
  if (z.re == 0 && z.im != z.im) return {T(HALF_PI), z.im};
  if (is_huge(z)) return {atan2(abs(z.im), z.re), -copysign(log(z).re + T(LN_2), z.im)};
  Complex<T> a = sqrt(complex(1 - z.re, -z.im)), b = sqrt(complex(1 + z.re, z.im));
  return {2 * atan2(a.re, b.re), asinh(b.re * a.im - b.im * a.re)};
}

DF_COMPLEX_CALL atanh(Complex<T> z) {
  T x = abs(z.re), y = z.im;
  if (is_huge(z) || (x == 0 && y != y)) {
    T re = isfinite(z) ? reciprocal(scaled(z, 0.25)).re / 4 : 0;
    return {copysign(re, z.re), y != y ? y : copysign(T(HALF_PI), y)};
  }
  T gap = hypot(1 - x, y);  // to the pole, next to which its square underflows
  T re = gap < T(0.5) ? log(hypot(1 + x, y)) - log(gap) : log1p(4 * x / gap / gap) / 2;
  return {copysign(re / 2, z.re), atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2};
}

DF_COMPLEX acosh(Complex<T> z) {
  Complex<T> w = acos(z);
  return {abs(w.im), copysign(w.re, z.im)};
}
DF_COMPLEX asin(Complex<T> z) { return swapped(asinh(swapped(z))); }
DF_COMPLEX atan(Complex<T> z) { return swapped(atanh(swapped(z))); }

#undef DF_COMPLEX
#undef DF_COMPLEX_CALL

}  // namespace df
