// Merges the summaries that the threads of a warp or a block hold, by a rule's own `merge`.
#pragma once
#include "collective.cuh"
#include "row_rule.h"

namespace ok {

// These additions are never fused with a product, so all lanes end with the same bits.
OK_INLINE float add_rounded(float a, float b) { return __fadd_rn(a, b); }
OK_INLINE double add_rounded(double a, double b) { return __dadd_rn(a, b); }
OK_INLINE i64 add_rounded(i64 a, i64 b) { return a + b; }

template <class W, int N>
OK_INLINE Array<W, N> add_rounded(Array<W, N> a, Array<W, N> b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] = add_rounded(a[i], b[i]);
  return a;
}

// The kind of Part in which each of kLanes neighbouring lanes holds one summary.
template <int kLanes, class Summary>
struct Lanes {
  Summary own;

  template <class F>
  OK_INLINE auto sum(F f) const {
    return warp_reduce<kLanes>(f(own), [](auto a, auto b) { return add_rounded(a, b); });
  }
  template <class F>
  OK_INLINE auto max(F f) const {
    return warp_reduce<kLanes>(f(own), [](auto a, auto b) { return quick_max(a, b); });
  }
};

// Adapts a row rule to `group_reduce`.
template <class Rule>
struct Merging {
  template <int kLanes, class Summary>
  static OK_INLINE Summary across(Summary own) {
    return kLanes == 1 ? own : Rule::merge(Lanes<kLanes, Summary>{own});
  }
};

}  // namespace ok
