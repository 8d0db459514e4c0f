// What CUDA adds to <math.h>. The fast intrinsics are computed at full precision.
#pragma once
#include <math.h>

#include "bits.h"
#include "roundings.h"

// The library's kernels are built without the C++ headers, which would triple their compile time.
#if !__has_include(<cmath>)
#define OKSIM_FOR_FLOAT(name) \
  extern "C++" inline float name(float x) { return name##f(x); }
OKSIM_FOR_FLOAT(exp)
OKSIM_FOR_FLOAT(exp2)
OKSIM_FOR_FLOAT(expm1)
OKSIM_FOR_FLOAT(log)
OKSIM_FOR_FLOAT(log2)
OKSIM_FOR_FLOAT(log1p)
OKSIM_FOR_FLOAT(sqrt)
OKSIM_FOR_FLOAT(sin)
OKSIM_FOR_FLOAT(cos)
OKSIM_FOR_FLOAT(tanh)
OKSIM_FOR_FLOAT(erf)
OKSIM_FOR_FLOAT(erfc)
OKSIM_FOR_FLOAT(fabs)
OKSIM_FOR_FLOAT(floor)
OKSIM_FOR_FLOAT(ceil)
inline float fmax(float a, float b) { return fmaxf(a, b); }
inline float fmin(float a, float b) { return fminf(a, b); }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
#endif

namespace oksim {

// Newton's method on log(erfc(x)), which is concave, so it converges from above.
inline double inverse_of_erfc(double y) {
  if (y > 1) return -inverse_of_erfc(2 - y);
  double x = sqrt(-log(y));
  for (int step = 0; step < 8 && y > 0 && y < 1; ++step)
    x += log(erfc(x) / y) * erfc(x) / (M_2_SQRTPI * exp(-x * x));
  return x;
}

}  // namespace oksim

// The C library declares some of these names itself, so they take its linkage.
#define OKSIM_MATH(signature, ...) \
  extern "C" inline signature noexcept { return __VA_ARGS__; }
OKSIM_MATH(float __expf(float x), expf(x))
OKSIM_MATH(float __exp10f(float x), exp10f(x))
OKSIM_MATH(float __logf(float x), logf(x))
OKSIM_MATH(float __log2f(float x), log2f(x))
OKSIM_MATH(float __log10f(float x), log10f(x))
OKSIM_MATH(float __sinf(float x), sinf(x))
OKSIM_MATH(float __cosf(float x), cosf(x))
OKSIM_MATH(float __tanf(float x), tanf(x))
OKSIM_MATH(float __tanhf(float x), tanhf(x))
OKSIM_MATH(float __powf(float x, float y), exp2f(y* log2f(x)))  // NaN for x < 0, as on a GPU
OKSIM_MATH(void __sincosf(float x, float* sine, float* cosine),
           void((*sine = sinf(x), *cosine = cosf(x))))
OKSIM_MATH(float __fdividef(float a, float b), a / b)
OKSIM_MATH(float fdividef(float a, float b), a / b)
OKSIM_MATH(float __saturatef(float x), fminf(fmaxf(x, 0), 1))
OKSIM_MATH(double rsqrt(double x), 1 / sqrt(x))
OKSIM_MATH(double rcbrt(double x), 1 / cbrt(x))
OKSIM_MATH(double sinpi(double x), x == rint(x) ? 0 * x : sin(M_PI * remainder(x, 2)))
OKSIM_MATH(double cospi(double x), sinpi(0.5 - fabs(remainder(x, 2))))
OKSIM_MATH(double normcdf(double x), 0.5 * erfc(-x * M_SQRT1_2))
OKSIM_MATH(void sincospi(double x, double* sine, double* cosine),
           void((*sine = sinpi(x), *cosine = cospi(x))))
OKSIM_MATH(void sincospif(float x, float* sine, float* cosine),
           void((*sine = sinpi(x), *cosine = cospi(x))))
OKSIM_MATH(double rhypot(double a, double b), 1 / hypot(a, b))
OKSIM_MATH(double norm3d(double a, double b, double c), hypot(hypot(a, b), c))
OKSIM_MATH(double rnorm3d(double a, double b, double c), 1 / norm3d(a, b, c))
OKSIM_MATH(float norm4df(float a, float b, float c, float d), hypot(norm3d(a, b, c), double(d)))
OKSIM_MATH(double erfcx(double x), expl((long double)x* x) * erfcl(x))
OKSIM_MATH(double erfcinv(double y), oksim::inverse_of_erfc(y))
OKSIM_MATH(double erfinv(double y),
           fabs(y) < 1e-5 ? y * (1 + y * y * M_PI / 12) / M_2_SQRTPI : erfcinv(1 - y))
OKSIM_MATH(double normcdfinv(double p), -M_SQRT2* erfcinv(2 * p))
OKSIM_MATH(float rhypotf(float a, float b), 1 / hypot(double(a), double(b)))
OKSIM_MATH(float norm3df(float a, float b, float c), hypot(hypot(double(a), double(b)), double(c)))
OKSIM_MATH(float rnorm3df(float a, float b, float c), 1 / norm3df(a, b, c))

#define OKSIM_VIA_DOUBLE(name)                        \
  OKSIM_MATH(float name##f(float x), name(double(x))) \
  inline float name(float x) { return name##f(x); }
OKSIM_VIA_DOUBLE(rsqrt)
OKSIM_VIA_DOUBLE(rcbrt)
OKSIM_VIA_DOUBLE(sinpi)
OKSIM_VIA_DOUBLE(cospi)
OKSIM_VIA_DOUBLE(normcdf)
OKSIM_VIA_DOUBLE(normcdfinv)
OKSIM_VIA_DOUBLE(erfinv)
OKSIM_VIA_DOUBLE(erfcinv)
OKSIM_VIA_DOUBLE(erfcx)

inline float __frsqrt_rn(float x) { return rsqrtf(x); }

#define OKSIM_MIN_MAX(First, Second, Result)                                     \
  inline Result min(First a, Second b) { return (Result)b < (Result)a ? b : a; } \
  inline Result max(First a, Second b) { return (Result)b > (Result)a ? b : a; }
#define OKSIM_INTEGER_MIN_MAX(Integer)                                \
  OKSIM_MIN_MAX(Integer, Integer, Integer)                            \
  OKSIM_MIN_MAX(unsigned Integer, unsigned Integer, unsigned Integer) \
  OKSIM_MIN_MAX(Integer, unsigned Integer, unsigned Integer)          \
  OKSIM_MIN_MAX(unsigned Integer, Integer, unsigned Integer)
#define OKSIM_REAL_MIN_MAX(First, Second, Result)                             \
  inline Result min(First a, Second b) { return fmin(Result(a), Result(b)); } \
  inline Result max(First a, Second b) { return fmax(Result(a), Result(b)); }
OKSIM_INTEGER_MIN_MAX(int)
OKSIM_INTEGER_MIN_MAX(long)
OKSIM_INTEGER_MIN_MAX(long long)
OKSIM_REAL_MIN_MAX(float, float, float)
OKSIM_REAL_MIN_MAX(double, double, double)
OKSIM_REAL_MIN_MAX(float, double, double)
OKSIM_REAL_MIN_MAX(double, float, double)
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }
inline unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
inline unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }
