// layer_norm and its gradient as rules for the row kernels; see row_rule.h.
#pragma once
#include "row_rule.h"

namespace ok {

// Turns x into u. Where the mean dwarfs the spread, x - center is exact, and a rounded mean alone
// would not do: the shift carries the digits that the center lacks.
template <class W>
struct Normalizer {
  W center, r, shift;
  OK_INLINE W operator()(W x) const { return (x - center) * r - shift; }
};

template <class W>
struct LayerNorm : RowRule {
  W eps;

  // These are the sums of d and of d^2, where d = x - center. With a center near the mean they are
  // small, so the variance does not cancel as mean(x^2) - mean(x)^2 does.
  struct Summary {
    W count, center, sum, squares;
  };

  static OK_INLINE Summary empty() { return {}; }

  template <class Part, class Row>
  OK_INLINE Summary summarize(Part part, const Row&) const {
    W count = part.count, total = part.sum([](W x, W, W) { return x; });
    W center = rounded_quotient(total, larger<W>(count, 1));
    auto sums = part.sum([=](W x, W, W) {
      W d = x - center;
      return Array<W, 2>{d, d * d};
    });
    return {count, center, sums[0], sums[1]};
  }

  // The parts agree on a center, and each moves its sums there: (d + s)^2 = d^2 + s (d + d + s).
  template <class Parts>
  static OK_INLINE Summary merge(Parts parts) {
    auto all = parts.sum([](Summary p) { return Array<W, 2>{p.count, p.count * p.center}; });
    W center = rounded_quotient(all[1], larger<W>(all[0], 1));
    auto sums = parts.sum([=](Summary p) {
      W s = p.center - center, moved = p.sum + p.count * s;
      return Array<W, 2>{moved, p.squares + s * (p.sum + moved)};
    });
    return {all[0], center, sums[0], sums[1]};
  }

  OK_INLINE Normalizer<W> normalizer(Summary s) const {
    W share = reciprocal(s.count), offset = s.sum * share;
    W r = inverse_root(larger<W>(s.squares * share - offset * offset, 0) + eps);
    return {s.center, r, offset * r};
  }

  template <class Row>
  OK_INLINE void conclude(Summary s, const Row& row) const {
    Normalizer<W> u = normalizer(s);
    row.store(RowOutput<0>{}, u.center, u.r, u.shift);
  }

  template <class Row>
  OK_INLINE auto map(Summary s, const Row&) const {
    return [u = normalizer(s)](W& y, W x, W w, W b) { y = u(x) * w + b; };
  }
};

// The summary is the two sums of g w and of g w u.
template <class W>
struct LayerNormGrad : SumRule<Array<W, 2>> {
  template <class Row>
  static OK_INLINE Normalizer<W> saved(const Row& row) {
    constexpr RowInput<0> kStats;
    return {row.value(kStats, 0), row.value(kStats, 1), row.value(kStats, 2)};
  }

  template <class Part, class Row>
  OK_INLINE Array<W, 2> summarize(Part part, const Row& row) const {
    return part.sum([u = saved(row)](W x, W w, W g) { return Array<W, 2>{g * w, g * w * u(x)}; });
  }

  template <class Row>
  OK_INLINE auto map(Array<W, 2> sums, const Row& row) const {
    W share = W(1) / row.length, mean = sums[0] * share, slope = sums[1] * share;
    return [=, u = saved(row)](W& dx, W x, W w, W g) { dx = u.r * (g * w - mean - u(x) * slope); };
  }
};

// The gradients of the weight and the bias are the two column sums.
template <class W>
struct LayerNormAffineGrad : LayerNormGrad<W> {
  static constexpr int kColumnSums = 2;

  template <class Row>
  OK_INLINE auto map(Array<W, 2> sums, const Row& row) const {
    auto of_x = LayerNormGrad<W>::map(sums, row);
    return [=, u = this->saved(row)](W& dx, W x, W w, W g, Array<W, 2>& of_parameters) {
      of_x(dx, x, w, g);
      of_parameters = of_parameters + Array<W, 2>{g * u(x), g};
    };
  }
};

}  // namespace ok
