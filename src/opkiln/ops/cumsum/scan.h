// The rows of a scan along any dimension. A backward scan runs from a row's end to its start.
#pragma once
#include "indexing.h"

namespace ok {

template <bool kFromTheEnd, class Out, class In, class Space>
struct Scan {
  using Output = Out;
  using Input = In;
  using Value = Wide<Out>;
  using Index = typename Space::Index;
  static constexpr bool kBackwards = kFromTheEnd;

  Out* y;
  const In* x;
  Space space;  // one position for each row: strides of y, then of x
  Index length, y_step, x_step;

  // Its elements are numbered in the order of the scan.
  struct Row {
    Out* y;
    const In* x;
    Index y_step, x_step;
    OK_INLINE Value get(Index i) const { return Value(widen(x[i * x_step])); }
    OK_INLINE void set(Index i, Value value) const { y[i * y_step] = narrow<Out>(value); }
  };

  OK_INLINE Row operator[](Index position) const {
    auto offsets = space.offsets(position);
    Index first = kBackwards ? length - 1 : 0, sign = kBackwards ? -1 : 1;
    return {y + offsets[0] + first * y_step, x + offsets[1] + first * x_step, sign * y_step,
            sign * x_step};
  }
};

}  // namespace ok
