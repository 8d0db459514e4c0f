// float32 as three bfloat16 parts, and the six products of parts that make up a float32 product.
// An infinite value has no such parts, and gives NaN.
#pragma once
#include "sm90/product.cuh"

namespace ok {

// Calls put(part, its eight values), the largest part first.
template <class Put>
OK_INLINE void split_in_three(Array<float, 8> rest, Put put) {
#pragma unroll
  for (int part = 0; part < 3; ++part) {
    auto rounded = Vector<bf16, 8>::pack(rest);
    put(part, rounded);
#pragma unroll
    for (int e = 0; e < 8; ++e) rest[e] -= rounded.unpack()[e];
  }
}

// The parts of an A operand in registers. fragment(k) returns this thread's floats from step k on.
template <int kDepth>
struct RegisterParts {
  Vector<bf16, 8> at[3][kDepth / 16];

  template <class Fragment>
  OK_INLINE explicit RegisterParts(Fragment fragment) {
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
      split_in_three(fragment(16 * k), [&](int part, Vector<bf16, 8> rounded) {
#pragma unroll
        for (u32& word : rounded.words.at) fence_operand(word);
        at[part][k] = rounded;
      });
    }
  }
};

// Sets `sums` to the six products, each started by start(left part, right part, step, add).
// Tensor cores round towards zero as they add, so the smallest products go first.
template <int kSteps, int kColumns, class Start>
OK_INLINE void multiply_parts(Accumulator<16, kColumns>& sums, Start start) {
  constexpr int kLeft[] = {2, 0, 1, 1, 0, 0}, kRight[] = {0, 2, 1, 0, 1, 0};
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 6 * kSteps; ++i)
    start(kLeft[i / kSteps], kRight[i / kSteps], i % kSteps, i > 0);
  wgmma_commit();
  wgmma_wait<0>();
  fence_operands(sums);
}

}  // namespace ok
