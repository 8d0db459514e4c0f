// The innermost loop of every matrix product on the CPU: as many sums as the registers hold.
//
// Each step loads a row of b as vectors, and multiplies it by one value from each line of a. That
// is 8 loads for 12 multiply-adds, so the arithmetic units never wait.
#pragma once
#include "simd.h"

namespace ok {

constexpr int kPanelRows = 6, kPanelVectors = kSimdBytes == 64 ? 4 : 2;
template <class W> constexpr int kPanelColumns = kPanelVectors * kSimdBytes / sizeof(W);

// Calls finish(i, j, sums) with the sums over k of a[i kALine + k kAInner] b[k kBPitch + j], for
// i below kRows and kVectors vectors of j, one at a time.
template <int kRows, int kALine, int kAInner, int kBPitch, int kVectors = kPanelVectors, class W,
          class Finish>
OK_INLINE void multiply_panels(const W* a, const W* b, i64 depth, Finish finish) {
  constexpr int kLanes = kSimdBytes / sizeof(W), kSums = kRows * kVectors;
  Simd<W> sums[kSums];
#pragma GCC unroll 24
  for (int e = 0; e < kSums; ++e) sums[e] = Simd<W>{};
#pragma GCC unroll 4
  for (i64 k = 0; k < depth; ++k, a += kAInner, b += kBPitch) {
#pragma GCC unroll 24
    for (int e = 0; e < kSums; ++e)
      sums[e] += load_simd<Simd<W>>(b + e % kVectors * kLanes) * a[e / kVectors * kALine];
  }
#pragma GCC unroll 24
  for (int e = 0; e < kSums; ++e) finish(e / kVectors, e % kVectors * kLanes, sums[e]);
}

}  // namespace ok
