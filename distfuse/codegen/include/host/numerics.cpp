// The conversions and math functions that a GPU has and libm lacks.

#include <string.h>

#include "runtime.h"

namespace df::emulator {
namespace {

constexpr unsigned half_nan = 0x7fff;  // what the GPU gives, in both 16-bit formats
constexpr unsigned f16_infinity = 0x7c00;
constexpr unsigned f16_rebias = (127 - 15) << 23;
constexpr long double half_root_pi = 0.886226925452758013649083741671L;

template <class To, class From> To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

unsigned shift_to_nearest_even(unsigned bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// Newton's method. It doubles the digits, so the step that falls below 1e-9 gives all of them.
template <class Step> double refine(long double x, Step step_at) {
  long double step;
  do {
    step = step_at(x);
    x -= step;
  } while (__builtin_fabsl(step) > 1e-9L * __builtin_fabsl(x));
  return x;
}

long double erf_slope(long double x) { return __builtin_expl(-x * x) / half_root_pi; }

}  // namespace

unsigned narrow_to_bf16(float x) {
  return x != x ? half_nan : shift_to_nearest_even(bit_cast<unsigned>(x), 16);
}

unsigned narrow_to_f16(float x) {
  if (x != x) return half_nan;
  unsigned sign = bit_cast<unsigned>(x) >> 16 & 0x8000;
  float size = __builtin_fabsf(x);
  if (size >= 0x1p16f) return sign | f16_infinity;
  if (size < 0x1p-14f) return sign | unsigned(__builtin_rintf(size * 0x1p24f));
  return sign | shift_to_nearest_even(bit_cast<unsigned>(size) - f16_rebias, 13);
}

float widen_from_f16(unsigned short bits) {
  unsigned rest = bits & 0x7fff;
  if (rest > f16_infinity) return __builtin_nanf("");
  float size = rest == f16_infinity ? __builtin_inff()
               : rest < 0x400       ? rest * 0x1p-24f
                                    : bit_cast<float>((rest << 13) + f16_rebias);
  return bits & 0x8000 ? -size : size;
}

double inverse_erf(double y) {
  if (y == 0) return y;
  if (y > 0.5) return inverse_erfc(1 - y);
  if (y < -0.5) return -inverse_erfc(1 + y);
  return refine(y * half_root_pi,
                [y](long double x) { return (__builtin_erfl(x) - y) / erf_slope(x); });
}

double inverse_erfc(double y) {
  if (!(y >= 0 && y <= 2)) return __builtin_nan("");
  if (y == 0) return __builtin_inf();
  if (y > 1.5) return -inverse_erfc(2 - y);
  if (y >= 0.5) return inverse_erf(1 - y);
  // log(erfc) is concave and the first guess lies above the root, so no step overshoots.
  return refine(__builtin_sqrt(-__builtin_log(y)), [y](long double x) {
    long double tail = __builtin_erfcl(x);
    return __builtin_logl(y / tail) * tail / erf_slope(x);
  });
}

}  // namespace df::emulator
