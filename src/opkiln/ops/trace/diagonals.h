// Where the diagonals of a batch of matrices lie: the index functor of every trace kernel.
#pragma once
#include "indexing.h"

namespace ok {

// Forward, `sums` is written from `matrices`; backward, `matrices` is written from `sums`.
template <class Sum, class Element, class Batch>
struct Diagonals {
  using Value = Wide<Sum>;
  using Index = typename Batch::Index;

  Sum* sums;
  Element* matrices;
  Batch batch;  // strides of sums, then of matrices
  Index length, start, step;

  struct One {
    Sum* sum;
    Element* first;
    Index step;
    OK_INLINE Value get(Index i) const { return Value(widen(first[i * step])); }
    OK_INLINE void set_sum(Value value) const { *sum = narrow<Sum>(value); }
    OK_INLINE void spread_to(Index i) const { first[i * step] = *sum; }
  };

  OK_INLINE One operator[](Index position) const {
    auto offsets = batch.offsets(position);
    return {sums + offsets[0], matrices + offsets[1] + start, step};
  }
};

}  // namespace ok
