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
#define OKSIM_BOTH(name, ...)                                                                   \
  OKSIM_BINARY(name, 372, {}, __VA_ARGS__) OKSIM_SCALAR(name##_scalar, 372, {}, __VA_ARGS__)
#define OKSIM_ARITHMETIC(name, ...)                                                             \
  OKSIM_BOTH(name, __VA_ARGS__)                                                                 \
  template <class T> OKSIM_INLINE void __bang_cycle_##name(                                     \
      T* dst, const T* src, const T* seg, unsigned n, unsigned seg_n) {                         \
    OKSIM_MAP(cycle_##name, 372, {}, oksim::vector(src), oksim::vector(seg, seg_n), {},         \
              __VA_ARGS__);                                                                     \
  }

OKSIM_ARITHMETIC(add, a + b)
OKSIM_ARITHMETIC(sub, a - b)
OKSIM_ARITHMETIC(mul, std::is_integral_v<T> ? double(uint32_t(int64_t(a) * int64_t(b))) : a * b)
OKSIM_BINARY(div, 592, (oksim::Limits{OKSIM_ALLOWS(b != 0), true}), a / b)
OKSIM_SCALAR(div, 592, (oksim::Limits{OKSIM_ALLOWS(b != 0), true}), a / b)

OKSIM_BOTH(eq, a == b) OKSIM_BOTH(ne, a != b)
OKSIM_BOTH(lt, a < b)  OKSIM_BOTH(le, a <= b)
OKSIM_BOTH(gt, a > b)  OKSIM_BOTH(ge, a >= b)
OKSIM_BINARY(and, 372, {}, a && b)
OKSIM_BINARY(or, 372, {}, a || b)
OKSIM_UNARY(not, {}, !a)

OKSIM_BINARY(maxequal, 372, {}, b > a ? b : a)
OKSIM_BINARY(minequal, 372, {}, b < a ? b : a)
OKSIM_SCALAR(maxeq_scalar, 372, {}, b > a ? b : a)
OKSIM_BINARY(maximum, 592, {}, fmax(a, b))
OKSIM_BINARY(nan_maximum, 592, {}, b > a || b != b ? b : a)
OKSIM_UNARY(abs, {}, fabs(a))
OKSIM_UNARY(square, {}, a * a)
OKSIM_UNARY(relu, {}, a < 0 ? 0 : a)
OKSIM_UNARY(floor, {}, floor(a))

#define OKSIM_BITWISE(name, symbol)                                                             \
  template <class T>                                                                            \
  OKSIM_INLINE void __bang_##name(T* dst, const T* src0, const T* src1, unsigned n) {           \
    oksim::map({"__bang_" #name}, OKSIM_FORMULA(uint32_t(a) symbol uint32_t(b)), {},            \
               oksim::bits(dst), n, oksim::bits(src0), oksim::bits(src1), {});                  \
  }
OKSIM_BITWISE(band, &)
OKSIM_BITWISE(bor, |)

// The hardware's transcendental unit.
#define OKSIM_UNIT(name, ...)                                                                   \
  template <class T> OKSIM_INLINE void __bang_##name(T* dst, const T* src, unsigned n) {        \
    static_assert(!std::is_same_v<T, half>,                                                     \
                  "__bang_" #name " takes no half; widen with __bang_half2float first");        \
    OKSIM_MAP(name, 372, (oksim::Limits{nullptr, "", true}), oksim::vector(src), {}, {},        \
              __VA_ARGS__);                                                                     \
  }
OKSIM_UNIT(pow2, exp2f(a))   OKSIM_UNIT(log, log2f(a))       OKSIM_UNIT(log2, log2f(a))
OKSIM_UNIT(recip, 1 / a)     OKSIM_UNIT(sqrt, sqrt(a))       OKSIM_UNIT(rsqrt, 1 / sqrt(a))
OKSIM_UNIT(sin, sinf(a))     OKSIM_UNIT(cos, cosf(a))

// Table lookups. The tables are not published, so these are libm with the documented clamps.
#define OKSIM_TABLE(name, hidden, range, ...)                                                   \
  OKSIM_UNARY(active_##name, (oksim::Limits{OKSIM_ALLOWS(range), true, hidden}), __VA_ARGS__)
OKSIM_TABLE(exp, 5120, a >= -7.75 && a <= 11, a < -7.75 ? 5.96e-8 : expf(a))
OKSIM_TABLE(exphp, 15360, a >= -15.5 && a <= 16,
            sizeof(T) == 2 && a < -7.75 ? 5.96e-8 : a < -15.5 ? 3e-7 : expf(a))
OKSIM_TABLE(exp_less_0, 0, a >= -15.5 && a <= 0, a < -15.5 ? 5.96e-8 : expf(a))
OKSIM_TABLE(sigmoid, 0, true, a < -7.75 ? 0 : a > 7.75 ? 1 : 1 / (1 + expf(-a)))
OKSIM_TABLE(tanh, 0, true, tanhf(a))
OKSIM_TABLE(gelu, 0, true, a < -3.875 ? -5.96e-8 : a * erfc(-a * M_SQRT1_2) / 2)
OKSIM_TABLE(gelup, 0, true, a < -3.875 ? -5.96e-8 : a * erfc(-a * M_SQRT1_2) / 2)
OKSIM_TABLE(recip, 0, a >= 0.0078125 && a <= 65472, 1 / a)
OKSIM_TABLE(log, 0, a >= 6.1e-5 && a <= 63484, logf(a))
OKSIM_TABLE(sqrt, 0, a >= 0 && a <= 63487, sqrt(a))
OKSIM_TABLE(rsqrt, 0, a >= 0.005 && a <= 63487, 1 / sqrt(a))

typedef enum {
  FUSION_FMA, FUSION_FMS, FUSION_FAM, FUSION_FSM, FUSION_FAA, FUSION_FAS, FUSION_FSS, FUSION_FSA,
} mluFusionOpCode;

namespace oksim {

// It rounds twice. Whether the hardware does is not documented.
template <class T, int kCode>
double fused(double a, double b, double c) {
  const double first[] = {a * b, a * b, a + b, a - b, a + b, a + b, a - b, a - b};
  const double r = T(first[kCode]), second[] = {r + c, r - c, r * c, r * c, r + c, r - c, r - c, r + c};
  return second[kCode];
}

template <class T, class V>
OKSIM_INLINE Operand vector_or_number(V v, long long period) {
  if constexpr (std::is_pointer_v<V>) return vector<T>(v, period);
  else return number(T(v));
}

// The 16-bit float for `x` under each suffix of the conversions.
enum class Suffix { rn, tz, oz, up, dn, rd, rm };
template <class T>
double rounded(double x, Suffix how) {
  double low = T(x, Rounding::kDown), high = T(x, Rounding::kUp), away = x < 0 ? low : high;
  if (how == Suffix::tz) return x < 0 ? high : low;
  if (how == Suffix::oz) return away;
  if (how == Suffix::up || how == Suffix::dn) return how == Suffix::up ? high : low;
  return how == Suffix::rn || x - low != high - x ? x : how == Suffix::rd ? away : high;
}

}  // namespace oksim

template <class T, class B, class C>
OKSIM_INLINE void __bang_fusion(mluFusionOpCode code, T* dst, const T* src, B b, C c, unsigned n,
                                long long seg_n = -1) {
  using oksim::fused;
  const oksim::Formula formulas[] = {{fused<T, 0>}, {fused<T, 1>}, {fused<T, 2>}, {fused<T, 3>},
                                     {fused<T, 4>}, {fused<T, 5>}, {fused<T, 6>}, {fused<T, 7>}};
  oksim::map({"__bang_fusion", oksim::since<T>()}, formulas[code & 7], {}, oksim::vector(dst), n,
             oksim::vector(src), oksim::vector_or_number<T>(b, seg_n),
             oksim::vector_or_number<T>(c, seg_n));
}

#define OKSIM_CONVERT(name, To, From, ...)                                                      \
  template <class T = float>                                                                    \
  OKSIM_INLINE void __bang_##name(To* dst, const From* src, unsigned n) {                       \
    OKSIM_MAP(name, 372, {}, oksim::vector(src), {}, {}, __VA_ARGS__);                          \
  }
#define OKSIM_ROUNDED(name, To, how)                                                            \
  OKSIM_CONVERT(float2##name##_##how, To, float, oksim::rounded<To>(a, oksim::Suffix::how))
#define OKSIM_CONVERSIONS(name, To)                                                             \
  OKSIM_CONVERT(name##2float, float, To, a)                                                     \
  OKSIM_CONVERT(float2##name, To, float, a) OKSIM_CONVERT(float2##name##_rn, To, float, a)      \
  OKSIM_ROUNDED(name, To, tz) OKSIM_ROUNDED(name, To, oz) OKSIM_ROUNDED(name, To, up)           \
  OKSIM_ROUNDED(name, To, dn) OKSIM_ROUNDED(name, To, rd) OKSIM_ROUNDED(name, To, rm)
OKSIM_CONVERSIONS(half, half)
OKSIM_CONVERSIONS(bfloat16, bfloat16_t)

#define OKSIM_FIXED_POINT(name, To, From, ...)                                                  \
  template <class T = float>                                                                    \
  OKSIM_INLINE void __bang_##name(To* dst, const From* src, unsigned n, int pos) {              \
    OKSIM_MAP(name, 372, (oksim::Limits{OKSIM_ALLOWS(b >= -127 && b <= 127)}),                  \
              oksim::vector(src), oksim::number(pos), {}, __VA_ARGS__);                         \
  }
OKSIM_FIXED_POINT(float2int32, int32_t, float, fmin(fmax(ldexp(a, -b), INT32_MIN), INT32_MAX))
OKSIM_FIXED_POINT(int322float, float, int32_t, ldexp(a, b))
// clang-format on
