// Atomic updates of GDRAM, by a vector in NRAM or by one number.
#pragma once
#include "elementwise.h"

// The `reduce` forms return nothing. The others leave the old values in NRAM.
#define OKSIM_ATOMIC(name, ...)                                                             \
  template <class T, class V>                                                               \
  OKSIM_INLINE void __bang_atomic_reduce_##name(T* dst, V value, unsigned n = 1) {          \
    oksim::atomic({"__bang_atomic_reduce_" #name}, OKSIM_FORMULA(__VA_ARGS__), {},          \
                  oksim::vector(dst), oksim::vector_or_number<T>(value), n);                \
  }                                                                                         \
  template <class T, class V>                                                               \
  OKSIM_INLINE void __bang_atomic_##name(T* old, T* dst, V value, unsigned n = 1) {         \
    oksim::atomic({"__bang_atomic_" #name}, OKSIM_FORMULA(__VA_ARGS__), oksim::vector(old), \
                  oksim::vector(dst), oksim::vector_or_number<T>(value), n);                \
  }
OKSIM_ATOMIC(add, a + b)
OKSIM_ATOMIC(max, b > a ? b : a)
OKSIM_ATOMIC(min, b < a ? b : a)

template <class T>
OKSIM_INLINE void __bang_atomic_reduce_add(T* dst, const T* src, unsigned n, unsigned segnum1,
                                           unsigned segnum2, int dst_stride0, int dst_stride1,
                                           int src_stride0, int src_stride1) {
  for (long long j = 0; j <= segnum2; ++j)
    for (long long i = 0; i <= segnum1; ++i)
      __bang_atomic_reduce_add((T*)((char*)dst + i * dst_stride0 + j * dst_stride1),
                               (const T*)((char*)src + i * src_stride0 + j * src_stride1), n);
}
