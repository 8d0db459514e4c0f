// The device's math library. A function's name ends with its type, and a count comes first.
#pragma once
#include "elementwise.h"

// clang-format off
#define OKSIM_MATH_1(name, suffix, T)                                                           \
  OKSIM_INLINE T __cn_scalar_##name##_##suffix(T a) { return name(double(a)); }                 \
  template <class = void>                                                                       \
  OKSIM_INLINE void __cn_vector_##name##_##suffix(size_t n, T* dst, const T* src) {             \
    oksim::map({"__cn_vector_" #name "_" #suffix}, OKSIM_FORMULA(name(a)), {nullptr, "", true}, \
               oksim::vector(dst), n, oksim::vector(src), {}, {});                              \
  }
#define OKSIM_MATH_2(name, suffix, T)                                                           \
  OKSIM_INLINE T __cn_scalar_##name##_##suffix(T a, T b) { return name(double(a), double(b)); } \
  template <class = void>                                                                       \
  OKSIM_INLINE void __cn_vector_##name##_##suffix(size_t n, T* dst, const T* x, const T* y) {   \
    oksim::map({"__cn_vector_" #name "_" #suffix}, OKSIM_FORMULA(name(a, b)),                   \
               {nullptr, "", true}, oksim::vector(dst), n, oksim::vector(x), oksim::vector(y),  \
               {});                                                                             \
  }
#define OKSIM_MATH(operands, name)                                                              \
  OKSIM_MATH_##operands(name, f32, float) OKSIM_MATH_##operands(name, f16, half)
OKSIM_MATH(1, sin)  OKSIM_MATH(1, cos) OKSIM_MATH(1, tanh) OKSIM_MATH(1, exp) OKSIM_MATH(1, log)
OKSIM_MATH(1, sqrt) OKSIM_MATH(1, erf) OKSIM_MATH(2, pow)  OKSIM_MATH(2, hypot)
    // clang-format on
