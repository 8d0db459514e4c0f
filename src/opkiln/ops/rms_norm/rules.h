// rms_norm and its gradient as rules for the row kernels; see row_rule.h.
#pragma once
#include "row_rule.h"

namespace ok {

template <class W>
struct RmsNorm : SumRule<W> {
  W eps;

  template <class Part, class Row>
  OK_INLINE W summarize(Part part, const Row&) const {
    return part.sum([](W x, W) { return x * x; });
  }

  template <class Row>
  OK_INLINE auto map(W squares, const Row& row) const {
    W r = inverse_root(squares / row.length + eps);
    return [=](W& y, W x, W w) { y = x * r * w; };
  }
};

// The summary is the two sums of x^2 and of x g w. The weight's gradient is the one column sum.
template <class W>
struct RmsNormGrad : SumRule<Array<W, 2>> {
  static constexpr int kColumnSums = 1;
  W eps;

  template <class Part, class Row>
  OK_INLINE Array<W, 2> summarize(Part part, const Row&) const {
    return part.sum([](W x, W w, W g) { return Array<W, 2>{x * x, x * (g * w)}; });
  }

  template <class Row>
  OK_INLINE auto map(Array<W, 2> sums, const Row& row) const {
    W share = W(1) / row.length;
    W r = inverse_root(sums[0] * share + eps), mean = sums[1] * r * share;
    return [=](W& dx, W x, W w, W g, Array<W, 1>& dw) {
      W u = x * r;
      dw[0] += g * u;
      dx = r * (g * w - u * mean);
    };
  }
};

}  // namespace ok
