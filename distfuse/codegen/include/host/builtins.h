// Declares, for the host compiler, what NVRTC has built in: CUDA's keywords, thread indices and
// math functions. Including <cmath> instead would cost more than the rest of a kernel's build.
#pragma once

#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)  // the launch gives the cluster size
#define __align__(bytes) __attribute__((aligned(bytes)))

using df::emulator::blockDim;
using df::emulator::blockIdx;
using df::emulator::gridDim;
using df::emulator::threadIdx;

using size_t = decltype(sizeof 0);
extern "C" void* memcpy(void*, const void*, size_t) noexcept;
extern "C" void* memset(void*, int, size_t) noexcept;

#define DF_LIBM_1(name)                      \
  extern "C" float name##f(float) noexcept;  \
  extern "C" double name(double) noexcept;   \
  inline float name(float x) { return name##f(x); }

#define DF_LIBM_2(name)                             \
  extern "C" float name##f(float, float) noexcept;  \
  extern "C" double name(double, double) noexcept;  \
  inline float name(float x, float y) { return name##f(x, y); }

#define DF_FROM_DOUBLE(name, expression)                     \
  inline double name(double x) { return expression; }        \
  inline float name##f(float x) { return name(double(x)); }  \
  inline float name(float x) { return name##f(x); }

DF_LIBM_1(exp) DF_LIBM_1(exp2) DF_LIBM_1(exp10) DF_LIBM_1(expm1)
DF_LIBM_1(log) DF_LIBM_1(log2) DF_LIBM_1(log10) DF_LIBM_1(log1p)
DF_LIBM_1(sin) DF_LIBM_1(cos) DF_LIBM_1(tan) DF_LIBM_1(asin) DF_LIBM_1(acos) DF_LIBM_1(atan)
DF_LIBM_1(sinh) DF_LIBM_1(cosh) DF_LIBM_1(tanh) DF_LIBM_1(asinh) DF_LIBM_1(acosh) DF_LIBM_1(atanh)
DF_LIBM_1(erf) DF_LIBM_1(erfc) DF_LIBM_1(lgamma) DF_LIBM_1(tgamma)
DF_LIBM_1(ceil) DF_LIBM_1(floor) DF_LIBM_1(trunc) DF_LIBM_1(round) DF_LIBM_1(rint)
DF_LIBM_1(nearbyint) DF_LIBM_1(fabs) DF_LIBM_1(sqrt) DF_LIBM_1(cbrt)
DF_LIBM_2(pow) DF_LIBM_2(atan2) DF_LIBM_2(hypot) DF_LIBM_2(fmod) DF_LIBM_2(remainder)
DF_LIBM_2(fmax) DF_LIBM_2(fmin) DF_LIBM_2(copysign) DF_LIBM_2(nextafter)

DF_FROM_DOUBLE(rsqrt, 1 / sqrt(x))
DF_FROM_DOUBLE(erfinv, df::emulator::inverse_erf(x))
DF_FROM_DOUBLE(erfcinv, df::emulator::inverse_erfc(x))

#undef DF_LIBM_1
#undef DF_LIBM_2
#undef DF_FROM_DOUBLE

extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }

template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
