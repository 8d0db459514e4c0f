// Conversions between number types. BANG C has a function for each pair of types and each way to
// round, such as __bang_float2int32_rd and __half2float. conversions.py turns each into one of
// these.
#pragma once
#include "kernel.h"

namespace oksim {

template <class To, class From, Round kHow>
struct VectorConversion {
  const char* name;

  // An integer stands for itself times 2^position. Two integers have a position each.
  OKSIM_INLINE void operator()(To* dst, const From* src, unsigned n) const {
    scaled(dst, src, n, 0);
  }
  OKSIM_INLINE void operator()(To* dst, const From* src, unsigned n, int position) const {
    static_assert(std::is_integral_v<To> || std::is_integral_v<From>,
                  "a conversion between floats takes (dst, src, n), with no position");
    scaled(dst, src, n, std::is_integral_v<To> ? -position : position);
  }
  OKSIM_INLINE void operator()(To* dst, const From* src, unsigned n, int dst_position,
                               int src_position) const {
    static_assert(std::is_integral_v<To> && std::is_integral_v<From>,
                  "only a conversion between integers takes two positions");
    scaled(dst, src, n, src_position - dst_position);
  }
  // The math library puts the count first.
  OKSIM_INLINE void operator()(size_t n, To* dst, const From* src) const { scaled(dst, src, n, 0); }

 private:
  OKSIM_INLINE void scaled(To* dst, const From* src, unsigned n, int shift) const {
    convert({name}, vector(dst), vector(src), n, shift, kHow);
  }
};

template <class To, class From, Round kHow>
OKSIM_INLINE To converted(From value) {
  return To(rounded(double(value), type_of<To>(), kHow));
}

}  // namespace oksim
