// The functions that activations are made of. On the CPU they have no branch and call no library,
// so that loops over them vectorize.
#pragma once
#include "numeric.h"

namespace ok {

template <class T> constexpr T kLargest = sizeof(T) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;

template <class T>
OK_INLINE T infinity() {
  if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(0x7f800000);
  } else {
    return bit_cast<T>(0x7ff0000000000000);
  }
}

template <class T> OK_INLINE T not_a_number() { return bit_cast<float>(0x7fc00000); }

// Horner's rule, with the highest power's coefficient first.
template <class T, class V, class... Coefficients>
OK_INLINE V polynomial(V x, double highest, Coefficients... lower) {
  V result = T(highest) - V{};
  ((result = result * x + T(lower)), ...);
  return result;
}

#ifdef __CUDACC__

OK_INLINE float exp(float x) { return ::expf(x); }
OK_INLINE double exp(double x) { return ::exp(x); }
OK_INLINE float log(float x) { return ::logf(x); }
OK_INLINE double log(double x) { return ::log(x); }
OK_INLINE float inverse_root(float x) { return ::rsqrtf(x); }
OK_INLINE double inverse_root(double x) { return ::rsqrt(x); }
OK_INLINE float magnitude(float x) { return ::fabsf(x); }
OK_INLINE double magnitude(double x) { return ::fabs(x); }
// The larger of the two, where it does not matter what becomes of a NaN.
OK_INLINE float quick_max(float a, float b) { return ::fmaxf(a, b); }
OK_INLINE double quick_max(double a, double b) { return ::fmax(a, b); }

#else

// e^x = 2^n e^r, with n whole and r within ln(2)/2 of zero. Adding a large constant rounds to n and
// leaves it in the low bits. At the clamp 2^n comes out as exactly 0, and NaN passes it.
// V is T, or a SIMD vector of T.
template <class T, class V>
OK_INLINE V exp_without_overflow(V x) {
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr T kRounder = kSingle ? 0x1.8p23 : 0x1.8p52;
  using Bits = If<kSame<T, V>, If<kSingle, u32, u64>, decltype(x < x)>;

  x = larger<V>(x, T(kSingle ? -88 : -709) - V{});
  V shifted = x * T(1.4426950408889634) + kRounder, n = shifted - kRounder;
  if constexpr (kSingle) {
    V r = x - n * 0.693359375f + n * 2.12194440e-4f;
    V near =
        polynomial<T>(r, 1.39262508e-3, 8.36323288e-3, 4.16665542e-2, 1.66665767e-1, 0.5, 1, 1);
    return near * bit_cast<V>((bit_cast<Bits>(shifted) + 127) << 23);
  } else {
    V r = x - n * 6.93147180369123816490e-1 - n * 1.90821492927058770002e-10;
    V near = polynomial<T>(r, 2.5100472505694996e-8, 2.7620201591031547e-7, 2.7557268276905696e-6,
                           2.4801521057868204e-5, 1.9841269863171557e-4, 1.3888888917367081e-3,
                           8.333333333330039e-3, 4.1666666666623824e-2, 0.16666666666666669,
                           0.5000000000000001, 1, 1);
    return near * bit_cast<V>((bit_cast<Bits>(shifted) + 1023) << 52);
  }
}

// At these clamps 2^n comes out as infinity.
OK_INLINE float exp(float x) { return exp_without_overflow<float>(smaller(x, 88.8f)); }
OK_INLINE double exp(double x) { return exp_without_overflow<double>(smaller(x, 709.9)); }

// These are for a value of a whole row, and need not vectorize.
OK_INLINE float log(float x) { return __builtin_logf(x); }
OK_INLINE double log(double x) { return __builtin_log(x); }
OK_INLINE float inverse_root(float x) { return 1 / __builtin_sqrtf(x); }
OK_INLINE double inverse_root(double x) { return 1 / __builtin_sqrt(x); }

OK_INLINE float magnitude(float x) { return __builtin_fabsf(x); }
OK_INLINE double magnitude(double x) { return __builtin_fabs(x); }
template <class T> OK_INLINE T quick_max(T a, T b) { return a > b ? a : b; }

#endif

// The larger of the two, or NaN if either is. V may be a SIMD vector.
template <class V>
OK_INLINE V max_or_nan(V a, V b) {
#if OK_PTX >= 800
  if constexpr (kSame<V, float>) asm("max.NaN.f32 %0, %1, %2;" : "=f"(b) : "f"(a), "f"(b));
  if (kSame<V, float>) return b;
#endif
  V rest = a > b ? a : b;
  return a != a ? a : rest;
}

// 2^x in one instruction on a GPU.
OK_INLINE float quick_exp2(float x) {
#if OK_PTX
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
#else
  return exp(x * 0.693147181f);
#endif
}

// e^x in two instructions on a GPU. Its relative error grows with |x|, by as much as rounding x
// itself would cause, so it suits an x that is already a rounded result.
template <class T>
OK_INLINE T quick_exp(T x) {
  if constexpr (OK_PTX && kSame<T, float>) return quick_exp2(x * 1.44269504f);
  return exp(x);
}

// The same for x <= 0, as when a maximum has been subtracted. The CPU then saves a clamp.
template <class T>
OK_INLINE T exp_of_negative(T x) {
#ifdef __CUDACC__
  return quick_exp(x);
#else
  return exp_without_overflow<T>(x);
#endif
}

// 1 / x, to within one unit in the last place.
template <class T>
OK_INLINE T reciprocal(T x) {
#if OK_PTX
  if constexpr (kSame<T, float>) {
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
  }
#endif
  return 1 / x;
}

// Nearly a / b, as a number that is rounded once and for all. A plain product might be fused with
// some of the subtractions that use it, and not with others.
template <class T>
OK_INLINE T rounded_quotient(T a, T b) {
#if OK_PTX
  if constexpr (kSame<T, float>) return __fmul_rn(a, reciprocal(b));
#endif
  return a / b;
}

// Stored is the type that the result is rounded to. 16 bits leave room for the quick exponential.
// Where e^-x overflows, the result is 1 / infinity = 0, as it should be.
template <class Stored>
OK_INLINE Wide<Stored> sigmoid(Wide<Stored> x) {
  return reciprocal(1 + (sizeof(Stored) == 2 ? quick_exp(-x) : exp(-x)));
}

// The standard normal distribution at x.
template <class T>
struct Normal {
  T density, probability;

  // The tail beyond |x| is e^(-x^2/2) t P(t) with t = 1 / (1 + |x|/4), where P is a Chebyshev fit.
  // Unlike (1 + erf) / 2 this keeps its relative accuracy far to the left.
  OK_INLINE explicit Normal(T x) {
    T bell = quick_exp(T(-0.5) * x * x), tail;
    if constexpr (sizeof(T) == 4) {
      T t = reciprocal(1 + 0.25f * magnitude(x));
      tail = bell * t *
             polynomial<T>(t - 0.5f, 0.028784736, -0.0523691537, -0.058703554, 0.0607671705,
                           0.241730417, 0.373019609, 0.387135055, 0.303948599, 0.18882129);
    } else {
      T t = reciprocal(1 + 0.25 * magnitude(x));
      tail = bell * t *
             polynomial<T>(t - 0.5, 0.0020143056427327478, -0.0017266419827369878,
                           -0.0040303332244513556, 0.0048912076969722688, 0.0040140758514530597,
                           -0.0082967850288184312, -0.0025029887675600635, 0.012111035974017203,
                           0.00072533179621965614, -0.017992611246554855, -0.00048789548192189667,
                           0.029580055831667451, 0.0085340076851796402, -0.052186186984641149,
                           -0.055675077110938297, 0.060321511658733458, 0.24158629955289243,
                           0.37304371592000724, 0.38713740074227554, 0.30394832098594421,
                           0.18882128260393782);
    }
    density = T(0.3989422804014327) * bell;
    probability = x > 0 ? 1 - tail : tail;
  }
};

// Normal's probability alone, for a result that is rounded to Stored. Where arithmetic would set
// the time, it comes from a shorter fit to the tail.
template <class Stored, class W = Wide<Stored>>
OK_INLINE W normal_probability(W x) {
#ifdef __CUDACC__
  if constexpr (sizeof(Stored) == 2) {
    // The fit is to the tail's logarithm, with a relative error of 5e-6 up to |x| = 6.
    W tail = quick_exp2(polynomial<W>(magnitude(x), -1.793769e-6, 6.07259598e-5, -9.23184399e-4,
                                      8.47684309e-3, -5.3890932e-2, -0.458541589, -1.15121437, -1));
    return x > 0 ? 1 - tail : tail;
  }
#else
  if constexpr (sizeof(W) == 4) {
    // The fit is to (2 tail)^(-1/8), which needs no exponential. The tail's error is under 3e-8.
    W root =
        polynomial<W>(magnitude(x), 2.39758401e-6, -1.04625553e-5, 6.81379979e-5, 1.81981578e-4,
                      8.88114541e-4, 8.65680382e-3, 4.47664709e-2, 9.97352742e-2, 1);
    W square = root * root, fourth = square * square, tail = 0.5f / (fourth * fourth);
    return x > 0 ? 1 - tail : tail;
  }
#endif
  return Normal<W>(x).probability;
}

}  // namespace ok
