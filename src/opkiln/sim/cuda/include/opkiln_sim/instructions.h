// The instructions behind the library's tensor_core.cuh: mma.sync and ldmatrix, with the register
// layouts that PTX defines. cp.async is in abi.h.
#pragma once
#include "device.h"

namespace oksim {

// tf32 is a float whose 13 lowest bits are ignored.
inline float as_tf32(unsigned bits) { return __uint_as_float(bits & 0xffffe000); }
inline float round_to_tf32(float x) {
  return isfinite(x) ? as_tf32(__float_as_uint(x) + 0x1000) : x;
}

template <int kCount>
OKSIM_INLINE void accumulate(Layout layout, int m, int n, int k, const double* a, const double* b,
                             float (&c)[kCount]) {
  double sums[kCount];
  for (int i = 0; i < kCount; ++i) sums[i] = c[i];
  multiply(layout, m, n, k, a, b, sums);
  for (int i = 0; i < kCount; ++i) c[i] = sums[i];
}

OKSIM_INLINE void mma_m16n8k16(int exponent_bits, float (&c)[4], const unsigned (&a)[4],
                               const unsigned (&b)[2]) {
  double wide_a[8], wide_b[4];
  for (int i = 0; i < 8; ++i) wide_a[i] = widen(a[i / 2] >> i % 2 * 16, exponent_bits);
  for (int i = 0; i < 4; ++i) wide_b[i] = widen(b[i / 2] >> i % 2 * 16, exponent_bits);
  accumulate(Layout::kMma16, 16, 8, 16, wide_a, wide_b, c);
}

OKSIM_INLINE void mma_m16n8k8_tf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  double wide_a[] = {as_tf32(a[0]), as_tf32(a[1]), as_tf32(a[2]), as_tf32(a[3])},
         wide_b[] = {as_tf32(b[0]), as_tf32(b[1])};
  accumulate(Layout::kMma32, 16, 8, 8, wide_a, wide_b, c);
}

template <int kMatrices>
OKSIM_INLINE void ldmatrix(unsigned (&registers)[kMatrices], const void* row, bool transposed) {
  struct alignas(16) Row {
    unsigned short at[8];
  } mine = {}, rows[32];
  if (lane() < 8 * kMatrices) mine = *static_cast<const Row*>(row);
  gather(&mine, sizeof mine, rows);
  int line = lane() / 4, pair = lane() % 4 * 2;
  for (int i = 0; i < kMatrices; ++i) {
    const Row* matrix = rows + 8 * i;
    registers[i] = transposed ? matrix[pair].at[line] | unsigned(matrix[pair + 1].at[line]) << 16
                              : matrix[line].at[pair] | unsigned(matrix[line].at[pair + 1]) << 16;
  }
}

}  // namespace oksim
