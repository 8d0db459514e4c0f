// Softmax and its gradient as rules for the row kernels; see rows/rule.cuh.
#pragma once
#include "elementary.h"
#include "rows/rule.cuh"

namespace ok {

template <class W>
struct Softmax {
  // `sum` adds up e^(x - max). To move it to a larger maximum, scale it by e^(old - new).
  struct Summary {
    W max, sum;
  };

  // A finite start keeps -inf - (-inf) from making NaN of a part that is all masked. A whole row
  // of -inf ends with sum = 0 and so gives NaN, as in PyTorch; a NaN input spoils the sum.
  static OK_INLINE Summary empty() { return {-kLargest<W>, 0}; }

  template <class Each>
  static OK_INLINE Summary merge(Each each) {
    Summary s = empty();
    each([&](Summary part) { s.max = quick_max(s.max, part.max); });
    each([&](Summary part) { s.sum += part.sum * quick_exp(part.max - s.max); });
    return s;
  }

  template <int kLanes>
  static OK_INLINE Summary across(Summary own) {
    if (kLanes == 1) return own;
    W max = warp_reduce<kLanes>(own.max, [](W a, W b) { return quick_max(a, b); });
    return {max, Combining<Plus>::across<kLanes>(own.sum * quick_exp(own.max - max))};
  }

  template <class Each, class Row>
  OK_INLINE Summary summarize(Each each, const Row&) const {
    Summary s = empty();
    each([&](W x) { s.max = quick_max(s.max, x); });
    each([&](W x) { s.sum += quick_exp(x - s.max); });
    return s;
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
  template <class Each, class Row>
  OK_INLINE W summarize(Each each, const Row&) const {
    W dot = 0;
    each([&](W dy, W y) { dot += dy * y; });
    return dot;
  }

  template <class Row>
  OK_INLINE auto map(W dot, const Row&) const {
    return [=](W& dx, W dy, W y) { dx = y * (dy - dot); };
  }
};

}  // namespace ok
