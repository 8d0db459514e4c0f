// A reduction over any set of dimensions, and the ways to combine. reduction.py builds it.
#pragma once
#include "elementary.h"
#include "indexing.h"

namespace ok {

// A combiner has an identity and combines two values, SIMD vectors of them, or carries. Its Lift
// turns an element into a value, and `padding` is an element that changes nothing.
template <class A>
struct Sum {
  using Value = A;
  static OK_INLINE A identity() { return {}; }
  static OK_INLINE A padding() { return {}; }
  template <class V> static OK_INLINE V combine(V a, V b) { return a + b; }
  struct Lift {
    template <class V> OK_INLINE V operator()(V x) const { return x; }
  };
};

template <class A>
struct Max : Sum<A> {
  static OK_INLINE A identity() {
    if constexpr (kSame<A, float> || kSame<A, double>) {
      return -infinity<A>();
    } else {
      return A(-1) < A(1) ? A(u64(1) << (8 * sizeof(A) - 1)) : 0;
    }
  }
  static OK_INLINE A padding() { return identity(); }
  template <class V> static OK_INLINE V combine(V a, V b) { return max_or_nan(a, b); }
};

// How many elements equal their result's peak, for the gradient of amax.
template <class A>
struct Ties : Sum<A> {
  static OK_INLINE A padding() { return infinity<A>() - infinity<A>(); }  // NaN equals nothing
  struct Lift {
    A peak;
    template <class V> OK_INLINE V operator()(V x) const { return x == peak ? V{} + 1 : V{}; }
  };
};

template <class T, class W = Wide<T>>
struct AmaxGrad {
  OK_INLINE void operator()(W& dx, W x, W peak, W dy, W ties) const {
    dx = W(x == peak) * (dy * reciprocal(ties));
  }
};

// Too few results to fill the device are first reduced in parts. A part's result goes `part_step`
// after the one before, and a second launch of the same kernel reduces over the parts.
template <class Combiner, class Out, class In, class Kept, class Reduced>
struct Reduction : Combiner {
  using Value = typename Combiner::Value;
  using Lift = typename Combiner::Lift;
  using Index = typename Kept::Index;
  using Offsets = typename Kept::Offsets;
  using Input = In;

  Out* y;
  const In *x, *peaks;
  Kept kept;        // a position for each result: strides of y, x and peaks
  Reduced reduced;  // a position for each term: strides of x
  Index part_step;

  // For the result at `offsets`, or for the i-th one beside it.
  OK_INLINE Lift lifter(Offsets offsets, Offsets steps = {}, Index i = 0) const {
    if constexpr (kSame<Combiner, Ties<Value>>) {
      return {widen(peaks[offsets[2] + i * steps[2]])};
    } else {
      return {};
    }
  }

  OK_INLINE Value term(Offsets offsets, Index i) const {
    return lifter(offsets)(Value(widen(x[offsets[1] + reduced.offsets(i)[0]])));
  }

  OK_INLINE void store(Index offset, Index part, Value value) const {
    y[offset + part * part_step] = narrow<Out>(Wide<Out>(value));
  }
};

}  // namespace ok
