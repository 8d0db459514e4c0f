// 32-bit FNV-1a over an element's four bytes, low byte first, applied again and again.
#pragma once
#include "numeric.h"

namespace ok {

// A GPU shifts on the same units that do the XORs, and those set the pace. So two of the bytes are
// picked out by a dot product, on the units that multiply.
OK_INLINE u32 byte_of(u32 x, int byte) {
#if OK_PTX
  if (byte >= 2) {
    asm("dp4a.u32.u32 %0, %0, %1, 0;" : "+r"(x) : "r"(1u << 8 * byte));
    return x;
  }
#endif
  return x >> 8 * byte & 0xff;
}

OK_INLINE u32 fnv1a(u32 x) {
  u32 hash = 2166136261u;
#pragma unroll
  for (int byte = 0; byte < 4; ++byte) hash = (hash ^ byte_of(x, byte)) * 16777619u;
  return hash;
}

struct Fnv1a {
  i32 rounds;
  OK_INLINE void operator()(u32& y, u32 x) const {
    for (i32 round = 0; round < rounds; ++round) x = fnv1a(x);
    y = x;
  }
};

// Where there are several elements, the rounds go outside: on a GPU their hashes then overlap, and
// on the CPU only an innermost loop vectorizes.
#ifdef __CUDACC__
template <int kWidth, class Y, class X>
OK_INLINE void apply_vector(const Fnv1a& f, Y& y, X& x) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) y[i] = x[i];
  for (i32 round = 0; round < f.rounds; ++round) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) y[i] = fnv1a(y[i]);
  }
}
#else
OK_INLINE void apply_run(Fnv1a f, i64 n, u32* y, u32* x) {
  for (i64 i = 0; i < n; ++i) y[i] = x[i];
  for (i32 round = 0; round < f.rounds; ++round) {
    for (i64 i = 0; i < n; ++i) y[i] = fnv1a(y[i]);
  }
}
#endif

}  // namespace ok
