// half and bfloat16_t. To cncc they are arithmetic types, so half + half is a half.
#pragma once
#include <math.h>

#include <type_traits>

#include "opkiln_sim/sixteen_bits.h"

// Only a built-in type can do all that cncc's does, such as `flag ? 0 : value`.
#if defined(__FLT16_MAX__) && (defined(__x86_64__) || defined(__clang__) || __GNUC__ >= 13)
using half = _Float16;

// The C++ library has no overloads for it, and three that fit equally well.
#define OKSIM_HALF_MATH(name)                                     \
  template <class T>                                              \
  std::enable_if_t<std::is_same_v<T, half>, half> name(T value) { \
    return name(float(value));                                    \
  }
#define OKSIM_HALF_TEST(name)                                     \
  template <class T>                                              \
  std::enable_if_t<std::is_same_v<T, half>, bool> name(T value) { \
    return name(float(value));                                    \
  }
// clang-format off
namespace std {
OKSIM_HALF_MATH(abs)   OKSIM_HALF_MATH(fabs) OKSIM_HALF_MATH(floor) OKSIM_HALF_MATH(ceil)
OKSIM_HALF_MATH(round) OKSIM_HALF_MATH(sqrt) OKSIM_HALF_MATH(exp)   OKSIM_HALF_MATH(log)
OKSIM_HALF_MATH(sin)   OKSIM_HALF_MATH(cos)  OKSIM_HALF_TEST(isnan) OKSIM_HALF_TEST(isinf)
}  // namespace std
using std::abs, std::fabs, std::floor, std::ceil, std::round, std::sqrt, std::exp, std::log;
using std::sin, std::cos, std::isnan, std::isinf;
// clang-format on
#else
using half = oksim::Narrow<5>;
#endif

using bfloat16_t = oksim::Narrow<8>;

// The GNU library declares these only outside its namespace, where cncc's has both.
namespace std {
using ::ceilf, ::floorf, ::fabsf, ::sqrtf, ::expf, ::logf, ::powf, ::sinf, ::cosf, ::fmodf;
}

namespace oksim {

// The type of `a + b`, where one is of 16 bits and the other is the same or an integer.
template <class A, class B, class = void>
struct NarrowResult {};
template <int kBits>
struct NarrowResult<Narrow<kBits>, Narrow<kBits>> {
  using Type = Narrow<kBits>;
};
template <int kBits, class I>
struct NarrowResult<Narrow<kBits>, I, std::enable_if_t<std::is_integral_v<I>>>
    : NarrowResult<Narrow<kBits>, Narrow<kBits>> {};
template <int kBits, class I>
struct NarrowResult<I, Narrow<kBits>, std::enable_if_t<std::is_integral_v<I>>>
    : NarrowResult<Narrow<kBits>, Narrow<kBits>> {};

#define OKSIM_OPERATOR(symbol, update)                                     \
  template <class A, class B, class T = typename NarrowResult<A, B>::Type> \
  OKSIM_INLINE T operator symbol(A a, B b) {                               \
    return float(T(a)) symbol float(T(b));                                 \
  }                                                                        \
  template <int kBits>                                                     \
  OKSIM_INLINE Narrow<kBits>& operator update(Narrow<kBits>& a, float b) { \
    return a = float(a) symbol b;                                          \
  }
OKSIM_OPERATOR(+, +=)
OKSIM_OPERATOR(-, -=)
OKSIM_OPERATOR(*, *=)
OKSIM_OPERATOR(/, /=)

template <int kBits>
OKSIM_INLINE Narrow<kBits> operator-(Narrow<kBits> a) {
  return -float(a);
}

template <class T, class... Others>
constexpr bool is_one_of = (std::is_same_v<T, Others> || ...);

}  // namespace oksim
