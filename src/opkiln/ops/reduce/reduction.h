// A reduction over any set of dimensions, and the ways to combine. reduction.py builds it.
#pragma once
#include "elementary.h"
#include "indexing.h"

namespace ok {

template <class A>
struct Sum {
  using Value = A;
  static OK_INLINE A identity() { return {}; }
  template <class V> static OK_INLINE V combine(V a, V b) { return a + b; }
};

// Too few results to fill the device are first reduced in parts. A part's result goes `part_step`
// after the one before, and a second launch of the same kernel reduces over the parts.
template <class Combiner, class Out, class In, class Kept, class Reduced>
struct Reduction : Combiner {
  using Value = typename Combiner::Value;
  using Index = typename Kept::Index;
  using Input = In;

  Out* y;
  const In* x;
  Kept kept;        // a position for each result: strides of y, then of x
  Reduced reduced;  // a position for each term: strides of x
  Index part_step;

  static OK_INLINE Wide<In> neutral_term() { return Wide<In>(Combiner::identity()); }
  static OK_INLINE Value lift(Wide<In> x) { return Value(x); }
  OK_INLINE void store(Index offset, Index part, Value value) const {
    y[offset + part * part_step] = narrow<Out>(Wide<Out>(value));
  }
};

}  // namespace ok
