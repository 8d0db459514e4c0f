// float32 on the tensor cores of sm_80. Each value is the sum of two tf32 parts, and three of the
// four products of parts are enough. An infinite value has no such parts, and gives NaN.
#pragma once
#include "tensor_core.cuh"

namespace ok {

// A thread's share of an operand, for two instructions of 8 terms each.
template <int N>
struct Tf32Parts {
  u32 high[2][N], low[2][N];

  // Tensor cores drop the 13 lowest bits, so adding half of the last place first rounds to nearest.
  // The low part's own rounding matters only in a sum that is more accurate than usual.
  template <bool kRoundsLow = false>
  OK_INLINE void set(int half, int i, u32 bits) {
    high[half][i] = (bits + 0x1000) & ~0x1fff;
    low[half][i] = bit_cast<u32>(bit_cast<float>(bits) - bit_cast<float>(high[half][i]));
    if (kRoundsLow) low[half][i] = to_tf32(bit_cast<float>(low[half][i]));
  }
};

// sums += a b, over 16 terms. Tensor cores round towards zero, which would build up in a long sum.
// So they sum this step only, with the small products first. kExchanged gives the bits of b^T a^T.
template <bool kExchanged = false>
OK_INLINE void add_product(float (&sums)[4], const Tf32Parts<4>& a, const Tf32Parts<2>& b) {
  float terms[4] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (kExchanged) mma_m16n8k8_tf32(terms, a.high[half], b.low[half]);
    mma_m16n8k8_tf32(terms, a.low[half], b.high[half]);
    if (!kExchanged) mma_m16n8k8_tf32(terms, a.high[half], b.low[half]);
  }
  mma_m16n8k8_tf32(terms, a.high[0], b.high[0]);
  mma_m16n8k8_tf32(terms, a.high[1], b.high[1]);
#pragma unroll
  for (int e = 0; e < 4; ++e) sums[e] += terms[e];
}

}  // namespace ok
