// The elementwise intrinsics. Each is a formula in double, which the runtime applies and rounds.
#pragma once
#include <math.h>
#include <stdint.h>

#include "kernel.h"

namespace oksim {

template <class F>
__attribute__((no_sanitize("thread", "undefined"), flatten)) void over_floats(
    float* y, const float* a, const float* b, float number, unsigned n) {
  const F& f = *reinterpret_cast<const F*>(y);  // it has no state, and C++17 cannot make one
  for (size_t i = 0; i < n; ++i) y[i] = f(a[i], b ? b[i] : number, 0);
}

template <class F>
OKSIM_INLINE Formula formula_of(F f) {
  return {f, over_floats<F>};
}

// Integers wrap, and a double cannot hold all the digits of their product.
template <class T>
OKSIM_INLINE double product(double a, double b) {
  return std::is_integral_v<T> && sizeof(T) <= 4 ? double(uint32_t(int64_t(a) * int64_t(b)))
                                                 : a * b;
}

}  // namespace oksim

// clang-format off
#define OKSIM_FORMULA(...)                                                                      \
  oksim::formula_of([](double a, double b, double c) __attribute__((always_inline)) -> double { \
    return __VA_ARGS__;                                                                         \
  })
#define OKSIM_ALLOWS(...) [](double a, double b) -> bool { return __VA_ARGS__; }, #__VA_ARGS__
#define OKSIM_MAP(name, arch, limits, x, y, z, ...)                                             \
  oksim::map({"__bang_" #name, oksim::since<T>(arch)}, OKSIM_FORMULA(__VA_ARGS__), limits,      \
             oksim::vector(dst), n, x, y, z)

#define OKSIM_UNARY(name, limits, ...)                                                          \
  template <class T> OKSIM_INLINE void __bang_##name(T* dst, const T* src, unsigned n) {        \
    OKSIM_MAP(name, 372, limits, oksim::vector(src), {}, {}, __VA_ARGS__);                      \
  }
#define OKSIM_BINARY(name, arch, limits, ...)                                                   \
  template <class T>                                                                            \
  OKSIM_INLINE void __bang_##name(T* dst, const T* src0, const T* src1, unsigned n) {           \
    OKSIM_MAP(name, arch, limits, oksim::vector(src0), oksim::vector(src1), {}, __VA_ARGS__);   \
  }
#define OKSIM_SCALAR(name, arch, limits, ...)                                                   \
  template <class T>                                                                            \
  OKSIM_INLINE void __bang_##name(T* dst, const T* src, oksim::Same<T> value, unsigned n) {     \
    OKSIM_MAP(name, arch, limits, oksim::vector(src), oksim::number(value), {}, __VA_ARGS__);   \
  }
#define OKSIM_CYCLE(name, ...)                                                                  \
  template <class T> OKSIM_INLINE void __bang_cycle_##name(                                     \
      T* dst, const T* src, const T* seg, unsigned n, unsigned seg_n) {                         \
    OKSIM_MAP(cycle_##name, 372, {}, oksim::vector(src), oksim::vector(seg, seg_n), {},         \
              __VA_ARGS__);                                                                     \
  }
// The second operand is a vector, a number, or a shorter vector that repeats.
#define OKSIM_FAMILY(name, scalar_name, ...)                                                    \
  OKSIM_BINARY(name, 372, {}, __VA_ARGS__) OKSIM_SCALAR(scalar_name, 372, {}, __VA_ARGS__)      \
  OKSIM_CYCLE(name, __VA_ARGS__)

OKSIM_FAMILY(add, add_scalar, a + b)
OKSIM_FAMILY(sub, sub_scalar, a - b)
OKSIM_FAMILY(mul, mul_scalar, oksim::product<T>(a, b))
OKSIM_BINARY(div, 592, (oksim::Limits{OKSIM_ALLOWS(b != 0), true}), a / b)
OKSIM_SCALAR(div, 592, (oksim::Limits{OKSIM_ALLOWS(b != 0), true}), a / b)
OKSIM_BINARY(rem, 592, (oksim::Limits{OKSIM_ALLOWS(b != 0), true}), fmod(a, b))
OKSIM_SCALAR(rem, 592, (oksim::Limits{OKSIM_ALLOWS(b != 0), true}), fmod(a, b))

#define OKSIM_COMPARISON(name, ...)                                                             \
  OKSIM_FAMILY(name, name##_scalar, __VA_ARGS__)                                                \
  template <class T>                                                                            \
  OKSIM_INLINE void __bang_##name##_bitindex(T* dst, const T* src0, const T* src1, unsigned n) {\
    oksim::compare_into_bits({"__bang_" #name "_bitindex"}, OKSIM_FORMULA(__VA_ARGS__), dst,    \
                             oksim::vector(src0), oksim::vector(src1), n);                      \
  }
OKSIM_COMPARISON(eq, a == b) OKSIM_COMPARISON(ne, a != b)
OKSIM_COMPARISON(lt, a < b)  OKSIM_COMPARISON(le, a <= b)
OKSIM_COMPARISON(gt, a > b)  OKSIM_COMPARISON(ge, a >= b)

OKSIM_FAMILY(and, and_scalar, a && b)
OKSIM_FAMILY(or, or_scalar, a || b)
OKSIM_FAMILY(xor, xor_scalar, !a != !b)
OKSIM_UNARY(not, {}, !a)

OKSIM_FAMILY(maxequal, maxeq_scalar, b > a ? b : a)
OKSIM_FAMILY(minequal, mineq_scalar, b < a ? b : a)
OKSIM_BINARY(maximum, 592, {}, fmax(a, b))
OKSIM_BINARY(minimum, 592, {}, fmin(a, b))
OKSIM_BINARY(nan_maximum, 592, {}, b > a || b != b ? b : a)
OKSIM_BINARY(nan_minimum, 592, {}, b < a || b != b ? b : a)
OKSIM_UNARY(abs, {}, fabs(a))
OKSIM_UNARY(neg, {}, -a)
OKSIM_SCALAR(relun, 372, {}, a < 0 ? 0 : a > b ? b : a)
OKSIM_UNARY(square, {}, a * a)
OKSIM_UNARY(relu, {}, a < 0 ? 0 : a)
OKSIM_UNARY(floor, {}, floor(a))

// These see each element as an unsigned integer.
#define OKSIM_BITS(name, y, ...)                                                                \
  oksim::map({"__bang_" #name}, OKSIM_FORMULA(__VA_ARGS__), {}, oksim::bits(dst), n,            \
             oksim::bits(src), y, {})
#define OKSIM_BITWISE(name, symbol)                                                             \
  template <class T>                                                                            \
  OKSIM_INLINE void __bang_##name(T* dst, const T* src, const T* src1, unsigned n) {            \
    OKSIM_BITS(name, oksim::bits(src1), uint32_t(a) symbol uint32_t(b));                        \
  }                                                                                             \
  template <class T>                                                                            \
  OKSIM_INLINE void __bang_##name##_scalar(T* dst, const T* src, oksim::Same<T> value,          \
                                           unsigned n) {                                        \
    uint32_t mask = 0;                                                                          \
    __builtin_memcpy(&mask, &value, sizeof value);                                              \
    OKSIM_BITS(name##_scalar, oksim::number(mask), uint32_t(a) symbol uint32_t(b));             \
  }                                                                                             \
  template <class T> OKSIM_INLINE void __bang_cycle_##name(                                     \
      T* dst, const T* src, const T* seg, unsigned n, unsigned seg_n) {                         \
    OKSIM_BITS(cycle_##name, oksim::bits(seg, seg_n), uint32_t(a) symbol uint32_t(b));          \
  }
#define OKSIM_SHIFT(name, symbol)                                                               \
  template <class T> OKSIM_INLINE void __bang_##name(T* dst, const T* src, int by, unsigned n) {\
    OKSIM_BITS(name, oksim::number(by), uint32_t(uint64_t(a) symbol int(b)));                   \
  }
OKSIM_BITWISE(band, &) OKSIM_BITWISE(bor, |) OKSIM_BITWISE(bxor, ^)
OKSIM_SHIFT(srl, >>)   OKSIM_SHIFT(sll, <<)
template <class T> OKSIM_INLINE void __bang_bnot(T* dst, const T* src, unsigned n) {
  OKSIM_BITS(bnot, {}, ~uint32_t(a));
}

// The hardware's transcendental unit.
#define OKSIM_UNIT(name, ...)                                                                   \
  template <class T> OKSIM_INLINE void __bang_##name(T* dst, const T* src, unsigned n) {        \
    static_assert(oksim::is_one_of<T, float, bfloat16_t>,                                       \
                  "__bang_" #name " takes no half and no integers; convert to float first");    \
    OKSIM_MAP(name, 372, (oksim::Limits{nullptr, "", true}), oksim::vector(src), {}, {},        \
              __VA_ARGS__);                                                                     \
  }
OKSIM_UNIT(pow2, exp2f(a))   OKSIM_UNIT(log, log2f(a))       OKSIM_UNIT(log2, log2f(a))
OKSIM_UNIT(recip, 1 / a)     OKSIM_UNIT(sqrt, sqrt(a))       OKSIM_UNIT(rsqrt, 1 / sqrt(a))
OKSIM_UNIT(sin, sinf(a))     OKSIM_UNIT(cos, cosf(a))

// Table lookups. The tables are not published, so these are libm with the documented clamps.
#define OKSIM_TABLE(name, hidden, range, ...)                                                   \
  template <class T> OKSIM_INLINE void __bang_active_##name(T* dst, const T* src, unsigned n) { \
    static_assert(!std::is_integral_v<T>, "__bang_active_" #name " takes no integers");         \
    OKSIM_MAP(active_##name, 372, (oksim::Limits{OKSIM_ALLOWS(range), true, hidden}),           \
              oksim::vector(src), {}, {}, __VA_ARGS__);                                         \
  }
OKSIM_TABLE(abs, 0, true, fabs(a))
OKSIM_TABLE(relu, 0, true, a < 0 ? 0 : a)
OKSIM_TABLE(sign, 0, true, a < 0 ? -1 : 1)
OKSIM_TABLE(sin, 0, true, sinf(a))
OKSIM_TABLE(cos, 0, true, cosf(a))
OKSIM_TABLE(exp, 5120, a >= -7.75 && a <= 11, a < -7.75 ? 5.96e-8 : expf(a))
OKSIM_TABLE(exphp, 15360, a >= -15.5 && a <= 16,
            sizeof(T) == 2 && a < -7.75 ? 5.96e-8 : a < -15.5 ? 3e-7 : expf(a))
OKSIM_TABLE(exp_less_0, 0, a >= -15.5 && a <= 0, a < -15.5 ? 5.96e-8 : expf(a))
OKSIM_TABLE(sigmoid, 0, true, a < -7.75 ? 0 : a > 7.75 ? 1 : 1 / (1 + expf(-a)))
OKSIM_TABLE(tanh, 0, true, tanhf(a))
OKSIM_TABLE(gelu, 0, true, a < -3.875 ? -5.96e-8 : a * erfc(-a * M_SQRT1_2) / 2)
OKSIM_TABLE(gelup, 0, true, a < -3.875 ? -5.96e-8 : a * erfc(-a * M_SQRT1_2) / 2)
OKSIM_TABLE(recip, 0, a >= 0.0078125 && a <= 65472, 1 / a)
OKSIM_TABLE(reciphp, 0, a >= 2.2e-16 && a <= 2e6, 1 / a)
OKSIM_TABLE(recip_greater_1, 0, a >= 1, 1 / a)
OKSIM_TABLE(loghp, 0, a > 0, logf(a))
OKSIM_TABLE(sqrthp, 0, a >= 0, sqrt(a))
OKSIM_TABLE(log, 0, a >= 6.1e-5 && a <= 63484, logf(a))
OKSIM_TABLE(sqrt, 0, a >= 0 && a <= 63487, sqrt(a))
OKSIM_TABLE(rsqrt, 0, a >= 0.005 && a <= 63487, 1 / sqrt(a))
    // clang-format on
