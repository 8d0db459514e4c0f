// half and bfloat16, alone and in pairs. Arithmetic is done in double and rounded once.
#pragma once
#include "device.h"

namespace oksim {

template <int kExponentBits>
struct alignas(4) NarrowPair {
  Narrow<kExponentBits> x, y;

  NarrowPair() = default;
  OKSIM_INLINE NarrowPair(Narrow<kExponentBits> x, Narrow<kExponentBits> y) : x(x), y(y) {}
};

}  // namespace oksim

// Operators stand in the namespace of their types, where lookup always finds them.
#define OKSIM_NARROW_OPERATOR(One, Two, symbol, name)                                         \
  namespace oksim {                                                                           \
  OKSIM_INLINE One operator symbol(One a, One b) { return double(a) symbol double(b); }       \
  OKSIM_INLINE Two operator symbol(Two a, Two b) { return {a.x symbol b.x, a.y symbol b.y}; } \
  OKSIM_INLINE One& operator symbol##=(One& a, One b) { return a = a symbol b; }           \
  OKSIM_INLINE Two& operator symbol##=(Two& a, Two b) { return a = a symbol b; }           \
  }                                                                                           \
  OKSIM_INLINE One __h##name(One a, One b) { return a symbol b; }                             \
  OKSIM_INLINE One __h##name##_rn(One a, One b) { return a symbol b; }                        \
  OKSIM_INLINE One __h##name##_sat(One a, One b) { return __saturatef(a symbol b); }          \
  OKSIM_INLINE Two __h##name##2(Two a, Two b) { return a symbol b; }                          \
  OKSIM_INLINE Two __h##name##2_rn(Two a, Two b) { return a symbol b; }

#define OKSIM_NARROW_COMPARISON(One, Two, symbol, name, ...)                           \
  namespace oksim {                                                                    \
  OKSIM_INLINE bool operator symbol(One a, One b) { return float(a) symbol float(b); } \
  }                                                                                    \
  OKSIM_INLINE bool __h##name(One a, One b) { return a symbol b __VA_ARGS__; }         \
  OKSIM_INLINE Two __h##name##2(Two a, Two b) {                                        \
    return {__h##name(a.x, b.x), __h##name(a.y, b.y)};                                 \
  }                                                                                    \
  OKSIM_INLINE bool __hb##name##2(Two a, Two b) {                                      \
    return __h##name(a.x, b.x) && __h##name(a.y, b.y);                                 \
  }

#define OKSIM_NARROW_UNARY(One, Two, one, two, ...) \
  OKSIM_INLINE One one(One value) {                 \
    double x = value;                               \
    return __VA_ARGS__;                             \
  }                                                 \
  OKSIM_INLINE Two two(Two pair) { return {one(pair.x), one(pair.y)}; }
#define OKSIM_NARROW_MATH(One, Two, name) OKSIM_NARROW_UNARY(One, Two, h##name, h2##name, name(x))

#define OKSIM_NARROW_BINARY(One, Two, one, two, ...) \
  OKSIM_INLINE One one(One first, One second) {      \
    double a = first, b = second;                    \
    return __VA_ARGS__;                              \
  }                                                  \
  OKSIM_INLINE Two two(Two a, Two b) { return {one(a.x, b.x), one(a.y, b.y)}; }

// `one` and `two` are the types as conversions spell them, such as half and half2.
#define OKSIM_NARROW(One, Two, one, two)                                                          \
  OKSIM_NARROW_OPERATOR(One, Two, +, add)                                                         \
  OKSIM_NARROW_OPERATOR(One, Two, -, sub)                                                         \
  OKSIM_NARROW_OPERATOR(One, Two, *, mul)                                                         \
  OKSIM_NARROW_OPERATOR(One, Two, /, div)                                                         \
  OKSIM_NARROW_COMPARISON(One, Two, ==, eq)                                                       \
  OKSIM_NARROW_COMPARISON(One, Two, !=, ne, && a == a && b == b)                                   \
  OKSIM_NARROW_COMPARISON(One, Two, <, lt)                                                        \
  OKSIM_NARROW_COMPARISON(One, Two, <=, le)                                                       \
  OKSIM_NARROW_COMPARISON(One, Two, >, gt)                                                        \
  OKSIM_NARROW_COMPARISON(One, Two, >=, ge)                                                       \
  OKSIM_NARROW_MATH(One, Two, exp)                                                                \
  OKSIM_NARROW_MATH(One, Two, exp2)                                                               \
  OKSIM_NARROW_MATH(One, Two, exp10)                                                              \
  OKSIM_NARROW_MATH(One, Two, log)                                                                \
  OKSIM_NARROW_MATH(One, Two, log2)                                                               \
  OKSIM_NARROW_MATH(One, Two, log10)                                                              \
  OKSIM_NARROW_MATH(One, Two, sqrt)                                                               \
  OKSIM_NARROW_MATH(One, Two, rsqrt)                                                              \
  OKSIM_NARROW_MATH(One, Two, tanh)                                                               \
  OKSIM_NARROW_MATH(One, Two, sin)                                                                \
  OKSIM_NARROW_MATH(One, Two, cos)                                                                \
  OKSIM_NARROW_MATH(One, Two, rint)                                                               \
  OKSIM_NARROW_MATH(One, Two, floor)                                                              \
  OKSIM_NARROW_MATH(One, Two, ceil)                                                               \
  OKSIM_NARROW_MATH(One, Two, trunc)                                                              \
  OKSIM_NARROW_UNARY(One, Two, hrcp, h2rcp, 1 / x)                                                \
  namespace oksim {                                                                               \
  OKSIM_NARROW_UNARY(One, Two, operator-, operator-, -x)                                          \
  }                                                                                               \
  OKSIM_NARROW_UNARY(One, Two, __hneg, __hneg2, -x)                                               \
  OKSIM_NARROW_UNARY(One, Two, __habs, __habs2, fabs(x))                                          \
  OKSIM_NARROW_BINARY(One, Two, __hmax, __hmax2, fmax(a, b))                                      \
  OKSIM_NARROW_BINARY(One, Two, __hmin, __hmin2, fmin(a, b))                                      \
  OKSIM_NARROW_BINARY(One, Two, __hmax_nan, __hmax2_nan, a != a || a > b ? a : b)                 \
  OKSIM_NARROW_BINARY(One, Two, __hmin_nan, __hmin2_nan, a != a || a < b ? a : b)                 \
  OKSIM_INLINE Two __h2div(Two a, Two b) { return a / b; }                                        \
  OKSIM_INLINE One __hfma(One a, One b, One c) { return fma(double(a), double(b), double(c)); }   \
  OKSIM_INLINE Two __hfma2(Two a, Two b, Two c) {                                                 \
    return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};                                        \
  }                                                                                               \
  OKSIM_INLINE bool __hisnan(One x) { return x != x; }                                            \
  OKSIM_INLINE int __hisinf(One x) { return (float(x) == INFINITY) - (float(x) == -INFINITY); }   \
  OKSIM_ATOMIC(atomicAdd, One, kUpdate, old + value)                                              \
  OKSIM_ATOMIC(atomicAdd, Two, kUpdate, old + value)                                              \
                                                                                                  \
  OKSIM_TO_INTEGER(__##one##2int, One, int)                                                       \
  OKSIM_TO_INTEGER(__##one##2uint, One, unsigned)                                                 \
  OKSIM_INLINE float __##one##2float(One x) { return x; }                                         \
  OKSIM_INLINE One __float2##one(float x) { return x; }                                           \
  OKSIM_INLINE One __float2##one##_rn(float x) { return x; }                                      \
  OKSIM_INLINE One __float2##one##_rz(float x) { return {x, oksim::Rounding::kTowardZero}; }      \
  OKSIM_INLINE One __float2##one##_ru(float x) { return {x, oksim::Rounding::kUp}; }              \
  OKSIM_INLINE One __float2##one##_rd(float x) { return {x, oksim::Rounding::kDown}; }            \
  OKSIM_INLINE One __double2##one(double x) { return x; }                                         \
  OKSIM_INLINE One __int2##one##_rn(int x) { return x; }                                          \
  OKSIM_INLINE One __uint2##one##_rn(unsigned x) { return x; }                                    \
  OKSIM_INLINE short __##one##_as_short(One x) { return x.__x; }                                  \
  OKSIM_INLINE unsigned short __##one##_as_ushort(One x) { return x.__x; }                        \
  OKSIM_INLINE One __short_as_##one(short bits) { return oksim::same_bits<One>(bits); }           \
  OKSIM_INLINE One __ushort_as_##one(unsigned short bits) { return oksim::same_bits<One>(bits); } \
  OKSIM_INLINE Two make_##two(One x, One y) { return {x, y}; }                                    \
  OKSIM_INLINE Two __halves2##two(One x, One y) { return {x, y}; }                                \
  OKSIM_INLINE Two __##one##2##two(One x) { return {x, x}; }                                      \
  OKSIM_INLINE Two __float2##two##_rn(float x) { return {x, x}; }                                 \
  OKSIM_INLINE Two __floats2##two##_rn(float x, float y) { return {x, y}; }                       \
  OKSIM_INLINE Two __float22##two##_rn(float2 pair) { return {pair.x, pair.y}; }                  \
  OKSIM_INLINE float2 __##two##2float2(Two pair) { return {pair.x, pair.y}; }                     \
  OKSIM_INLINE float __low2float(Two pair) { return pair.x; }                                     \
  OKSIM_INLINE float __high2float(Two pair) { return pair.y; }                                    \
  OKSIM_INLINE One __low2##one(Two pair) { return pair.x; }                                       \
  OKSIM_INLINE One __high2##one(Two pair) { return pair.y; }                                      \
  OKSIM_INLINE Two __low2##two(Two pair) { return {pair.x, pair.x}; }                             \
  OKSIM_INLINE Two __high2##two(Two pair) { return {pair.y, pair.y}; }                            \
  OKSIM_INLINE Two __lows2##two(Two a, Two b) { return {a.x, b.x}; }                              \
  OKSIM_INLINE Two __highs2##two(Two a, Two b) { return {a.y, b.y}; }                             \
  OKSIM_INLINE Two __lowhigh2highlow(Two pair) { return {pair.y, pair.x}; }
