// rms_norm and its gradient as rules for the row kernels; see rows/rule.cuh.
#pragma once
#include "rows/rule.cuh"

namespace ok {

template <class W>
struct RmsNorm : SumRule<W> {
  W eps;

  template <class Each, class Row>
  OK_INLINE W summarize(Each each, const Row&) const {
    W squares = 0;
    each([&](W x, W) { squares += x * x; });
    return squares;
  }

  template <class Row>
  OK_INLINE auto map(W squares, const Row& row) const {
    W r = rsqrt(squares / row.length + eps);
    return [=](W& y, W x, W w) { y = x * r * w; };
  }
};

// The summary is the two sums of x^2 and of x g w. The weight's gradient is the one column sum.
template <class W>
struct RmsNormGrad : SumRule<Array<W, 2>> {
  static constexpr int kColumnSums = 1;
  W eps;

  template <class Each, class Row>
  OK_INLINE Array<W, 2> summarize(Each each, const Row&) const {
    W squares = 0, dot = 0;
    each([&](W x, W w, W g) {
      squares += x * x;
      dot += x * (g * w);
    });
    return {squares, dot};
  }

  template <class Row>
  OK_INLINE auto map(Array<W, 2> sums, const Row& row) const {
    W r = rsqrt(sums[0] / row.length + eps), mean = sums[1] * r / row.length;
    return [=](W& dx, W x, W w, W g, Array<W, 1>& dw) {
      W u = x * r;
      dw[0] += g * u;
      dx = r * (g * w - u * mean);
    };
  }
};

}  // namespace ok
