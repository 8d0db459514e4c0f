// residual_norm and its gradient as rules for the row kernels; see row_rule.h. Each hands the
// normalization to the rule of layer_norm or rms_norm, and adds the steps before and after it.
#pragma once
#include "../layer_norm/rules.h"
#include "../rms_norm/rules.h"
#include "dropout.h"

namespace ok {

template <class W, bool kDrops>
struct RowDropout {
  W keep_scale;
  u32 threshold;

  // Returns f(column), which is what dropout multiplies that element by.
  template <class Seed, class Row>
  OK_INLINE auto factors(Seed seed, const Row& row) const {
    return [*this, dropout = Dropout::of(row.value(seed), row.position, threshold)](auto column) {
      return !kDrops ? W(1) : dropout.keeps_in_row(column.first, column.offset) ? keep_scale : W(0);
    };
  }
};

// Shows a part to a norm's own rule: it has three values for each element if kThree, or else two.
template <class W, bool kThree, class Each>
OK_INLINE auto part_for_norm(i64 count, Each each) {
  return If<kThree, Part<Each, Nothing, W, W, W>, Part<Each, Nothing, W, W>>{each, count};
}

// The inputs are x, the branch, the weight and the bias. The sum takes x's place in the registers,
// so dropout is drawn once, and the norm sees the sum as rounded.
template <class W, bool kCentered, bool kDrops, bool kHasBranch>
struct ResidualNorm : If<kCentered, LayerNorm<W>, RmsNorm<W>> {
  using Norm = If<kCentered, LayerNorm<W>, RmsNorm<W>>;
  static constexpr bool kUpdates = kHasBranch;
  RowDropout<W, kDrops> dropout;

  template <class Row>
  OK_INLINE auto update(const Row& row) const {
    auto factor = dropout.factors(RowInput<0>{}, row);
    return [=](W x, W branch, W, W, auto column) { return x + branch * factor(column); };
  }

  template <class Part, class Row>
  OK_INLINE auto summarize(Part part, const Row& row) const {
    auto each = [&](auto visit) {
      part.each([&](auto, W s, W, W w, W b) {
        if constexpr (kCentered) visit(Nothing{}, s, w, b);
        if constexpr (!kCentered) visit(Nothing{}, s, w);
      });
    };
    return Norm::summarize(part_for_norm<W, kCentered>(part.count, each), row);
  }

  template <class Row>
  OK_INLINE auto map(typename Norm::Summary summary, const Row& row) const {
    return [normalize = Norm::map(summary, row)](W& y, W& y_narrow, W& sum, W s, W, W w, W b) {
      if constexpr (kCentered) normalize(y, s, w, b);
      if constexpr (!kCentered) normalize(y, s, w), y += b;
      y_narrow = y, sum = s;
    };
  }
};

// The inputs are the sum, the weight, and the gradients of y, of its narrow copy and of the sum.
// The column sums are the gradients of the weight and of the bias, as far as they are wanted.
template <class W, bool kCentered, bool kDrops, bool kOfWeight, bool kOfBias>
struct ResidualNormGrad : If<kCentered, LayerNormAffineGrad<W>, RmsNormGrad<W>> {
  using Norm = If<kCentered, LayerNormAffineGrad<W>, RmsNormGrad<W>>;
  static constexpr int kColumnSums = kOfWeight + kOfBias;
  RowDropout<W, kDrops> dropout;

  template <class Part, class Row>
  OK_INLINE auto summarize(Part part, const Row& row) const {
    auto each = [&](auto visit) {
      part.each([&](auto, W s, W w, W dy, W dy_narrow, W) {
        visit(Nothing{}, s, w, dy + dy_narrow);
      });
    };
    return Norm::summarize(part_for_norm<W, true>(part.count, each), row);
  }

  template <class Row>
  OK_INLINE auto map(typename Norm::Summary summary, const Row& row) const {
    using Column = Column<typename Row::Index>;
    auto through_norm = Norm::map(summary, row);
    auto factor = dropout.factors(RowInput<1>{}, row);
    auto f = [=](W& dx, W& dbranch, W s, W w, W dy, W dy_narrow, W ds, auto& sums, Column column) {
      // The norm's rule adds the weight's gradient to the first of its own sums.
      Array<W, Norm::kColumnSums> of_norm = {kOfWeight ? sums[0] : 0};
      through_norm(dx, s, w, dy + dy_narrow, of_norm);
      if constexpr (kOfWeight) sums[0] = of_norm[0];
      if constexpr (kOfBias) sums[kOfWeight] += dy + dy_narrow;
      dx += ds;
      dbranch = dx * factor(column);
    };
    if constexpr (kColumnSums > 0) {
      return f;
    } else {
      return [=](W& dx, W& dbranch, W s, W w, W dy, W dy_narrow, W ds, Column column) {
        Array<W, 1> unused = {};
        f(dx, dbranch, s, w, dy, dy_narrow, ds, unused, column);
      };
    }
  }
};

}  // namespace ok
