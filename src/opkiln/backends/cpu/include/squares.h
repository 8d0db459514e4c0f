// Transposes a small square of integers in SIMD registers.
#pragma once
#include "simd.h"

namespace ok {

template <int... I> struct Lanes {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> : Lanes<I...> {};

// a0 b0 a1 b1 ..., from the low (kHalf = 0) or high (1) halves of a and b.
template <int kHalf, class V, int... I>
OK_INLINE V zip(V a, V b, Lanes<I...>) {
  constexpr int N = sizeof...(I);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kHalf * N / 2 + I / 2 + I % 2 * N)...);
#else
  return __builtin_shuffle(a, b, V{(kHalf * N / 2 + I / 2 + I % 2 * N)...});
#endif
}

// Zipping row i with row i + N/2, log2(N) times over, transposes a square of N vectors.
template <class T, int N = 16 / sizeof(T)>
OK_INLINE void transpose_square(T* to, i64 to_stride, const T* from, i64 from_stride) {
  if constexpr (N == 1) {
    *to = *from;
  } else {
    Array<Simd<T, N>, N> rows, zipped;
    for (int i = 0; i < N; ++i) rows[i] = load_simd<Simd<T, N>>(from + i * from_stride);
#pragma GCC unroll 4
    for (int pass = 1; pass < N; pass *= 2) {
      for (int i = 0; i < N / 2; ++i) {
        zipped[2 * i] = zip<0>(rows[i], rows[i + N / 2], CountTo<N>());
        zipped[2 * i + 1] = zip<1>(rows[i], rows[i + N / 2], CountTo<N>());
      }
      rows = zipped;
    }
    for (int i = 0; i < N; ++i) store_simd(to + i * to_stride, rows[i]);
  }
}

}  // namespace ok
