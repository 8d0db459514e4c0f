// Combining one value from each thread of a warp or a block. Every thread gets the same result.
#pragma once
#include "numeric.h"

namespace ok {

constexpr int kWarp = 32;

// The value held by the lane whose index differs from ours by the bits of `mask`.
template <class T>
OK_INLINE T exchange(T value, int mask) {
  if constexpr (sizeof(T) < 4) {
    return T(exchange(int(value), mask));
  } else {
    auto words = bit_cast<Array<u32, sizeof(T) / 4>>(value);
#pragma unroll
    for (u32& word : words.at) word = __shfl_xor_sync(0xffffffff, word, mask);
    return bit_cast<T>(words);
  }
}

// Combines over each group of kLanes neighbouring lanes. The whole warp must call it.
template <int kLanes = kWarp, class T, class Combine>
OK_INLINE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value = combine(value, exchange(value, mask));
  return value;
}

// The rule for `group_reduce` of anything with a static `combine`.
template <class Combiner>
struct Combining {
  template <int kLanes, class T>
  static OK_INLINE T across(T own) {
    return warp_reduce<kLanes>(own, [](T a, T b) { return Combiner::combine(a, b); });
  }
};

struct Plus {
  template <class T> static OK_INLINE T combine(T a, T b) { return a + b; }
};

// It may pass over a NaN.
struct Larger {
  template <class T> static OK_INLINE T combine(T a, T b) { return larger(a, b); }
};

// Combines over each group of kThreads neighbouring threads, where Rule::across<kLanes>(value)
// combines lanes. The whole block must call it, and must pass a barrier before calling it again.
template <int kThreads, class Rule, class T>
OK_INLINE T group_reduce(T value) {
  value = Rule::template across<smaller(kThreads, kWarp)>(value);
  if constexpr (kThreads > kWarp) {
    constexpr int kWarps = kThreads / kWarp;
    __shared__ T of_warp[kWarp];
    int warp = threadIdx.x / kWarp;
    if (threadIdx.x % kWarp == 0) of_warp[warp] = value;
    __syncthreads();
    value = Rule::template across<kWarps>(of_warp[warp / kWarps * kWarps + threadIdx.x % kWarps]);
  }
  return value;
}

}  // namespace ok
