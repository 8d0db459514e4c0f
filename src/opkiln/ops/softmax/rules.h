// Softmax and its gradient as rules for the row kernels; see row_rule.h.
#pragma once
#include "row_rule.h"

namespace ok {

template <class W>
struct Softmax : RowRule {
  // `sum` adds up e^(x - max). To move it to a larger maximum, scale it by e^(old - new).
  struct Summary {
    W max, sum;
  };

  // A finite start keeps -inf - (-inf) from making NaN of a part that is all masked. A whole row
  // of -inf ends with sum = 0 and so gives NaN, as in PyTorch; a NaN input spoils the sum.
  static OK_INLINE Summary empty() { return {-kLargest<W>, 0}; }

  template <class Parts>
  static OK_INLINE Summary merge(Parts parts) {
    W max = parts.max([](Summary part) { return part.max; });
    return {max, parts.sum([=](Summary part) { return part.sum * quick_exp(part.max - max); })};
  }

  template <class Part, class Row>
  OK_INLINE Summary summarize(Part part, const Row&) const {
    W max = part.max([](W x) { return x; });
    return {max, part.sum([=](W x) { return quick_exp(x - max); })};
  }

  template <class Row>
  OK_INLINE auto map(Summary s, const Row&) const {
    W max = s.max, scale = reciprocal(s.sum);
    return [=](W& y, W x) { y = quick_exp(x - max) * scale; };
  }
};

// dx = y (dy - sum(dy y)).
template <class W>
struct SoftmaxGrad : SumRule<W> {
  template <class Part, class Row>
  OK_INLINE W summarize(Part part, const Row&) const {
    return part.sum([](W dy, W y) { return dy * y; });
  }

  template <class Row>
  OK_INLINE auto map(W dot, const Row&) const {
    return [=](W& dx, W dy, W y) { dx = y * (dy - dot); };
  }
};

}  // namespace ok
