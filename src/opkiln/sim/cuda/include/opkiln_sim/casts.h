// Casts and shifts as a GPU does them, where C++ leaves the result undefined. arithmetic.py puts
// these into device code.
#pragma once
#include <type_traits>

#include "ptx.h"

namespace oksim {

template <class Value>
constexpr bool kIsObject = std::is_class_v<std::remove_reference_t<Value>> ||
                           std::is_union_v<std::remove_reference_t<Value>>;

// Wraps a value that is about to become a `To`. A float that does not fit an integer saturates. One
// narrower than int is first made an int, and then loses its upper bits.
template <class To, class From, std::enable_if_t<!kIsObject<From>, int> = 0>
OKSIM_INLINE constexpr auto becoming(From x) {
  using Plain = std::remove_cv_t<std::remove_reference_t<To>>;
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<Plain> &&
                !std::is_same_v<Plain, bool>) {
    using Whole = std::conditional_t<(sizeof(Plain) >= 4), Plain,
                                     std::conditional_t<std::is_signed_v<Plain>, int, unsigned>>;
    constexpr Whole top = Whole(1) << (8 * sizeof(Whole) - 1),
                    least = std::is_signed_v<Whole> ? top : 0;
    if (x != x) return Plain(sizeof(From) == 8 || sizeof(Whole) == 8 ? top : 0);
    return Plain(x >= From(~least) ? ~least : x <= From(least) ? least : Whole(x));
  } else {
    return x;
  }
}
template <class To, class From, std::enable_if_t<kIsObject<From>, int> = 0>
OKSIM_INLINE constexpr From&& becoming(From&& x) {
  return static_cast<From&&>(x);
}

// `a << b` is rewritten as `a << Shift() << b`, which needs no knowledge of where a and b end.
struct Shift {};

template <class Value>
struct Shifted {
  Value value;

  template <class Count> static constexpr bool kClamps =
      std::is_integral_v<Value> && std::is_integral_v<Count>;

  template <class Count>
  OKSIM_INLINE constexpr decltype(auto) operator<<(Count count) && {
    if constexpr (kClamps<Count>) {
      return unsigned(count) < 8 * sizeof(+value) ? value << unsigned(count) : 0;
    } else {
      return static_cast<Value&&>(value) << count;
    }
  }
  template <class Count>
  OKSIM_INLINE constexpr decltype(auto) operator>>(Count count) && {
    if constexpr (kClamps<Count>) {
      return unsigned(count) < 8 * sizeof(+value) ? value >> unsigned(count)
                                                  : -decltype(+value)(value < 0);
    } else {
      return static_cast<Value&&>(value) >> count;
    }
  }
};

template <class Value, std::enable_if_t<!kIsObject<Value>, int> = 0>
OKSIM_INLINE constexpr Shifted<Value> operator<<(Value value, Shift) {
  return {value};
}
template <class Value, std::enable_if_t<kIsObject<Value>, int> = 0>
OKSIM_INLINE constexpr Shifted<Value&&> operator<<(Value&& value, Shift) {
  return {static_cast<Value&&>(value)};
}

}  // namespace oksim
