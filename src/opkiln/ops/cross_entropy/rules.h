// cross_entropy and its gradient as rules for the row kernels; see row_rule.h.
//
// A row's loss is (1 - s) (max - x[target]) + s mean(max - x) + log(sum(e^(x - max))), where s is
// the smoothing. No term is negative, so nothing cancels, however far from zero the logits are.
#pragma once
#include "row_rule.h"

namespace ok {

// What the forward pass and the gradient share.
template <class W>
struct Labelled : RowRule {
  i64 ignore_index;
  W smoothing;

  template <class Row> static OK_INLINE i64 target(const Row& row) {
    return row.value(RowInput<0>{});
  }
  template <class Row> static OK_INLINE bool is_in_range(const Row& row) {
    return u64(target(row)) < u64(row.length);
  }
  template <class Row> OK_INLINE bool skips(const Row& row) const {
    return target(row) == ignore_index;
  }

  // Returns the map from a logit to (softmax - smoothed one-hot) * grad / count.
  template <class Row>
  OK_INLINE auto gradient(const Row& row, W max, W inverse_sum) const {
    constexpr RowInput<1> kGrad;
    constexpr RowInput<2> kCount;
    W factor = row.value(kGrad) * reciprocal(W(row.value(kCount)));
    if (!is_in_range(row)) factor = not_a_number<W>();
    if (skips(row)) max = inverse_sum = factor = 0;
    W scale = factor * inverse_sum, floor = factor * smoothing * reciprocal(W(row.length));
    W peak = factor * (1 - smoothing);
    return [=, own = typename Row::Index(target(row))](W& dx, W x, auto column) {
      W smooth = exp_of_negative(x - max) * scale - floor;
      dx = column == own ? smooth - peak : smooth;
    };
  }
};

// With kOverwrites the rule also maps: the gradient takes the place of the logits.
template <class W, bool kSmooths, bool kOverwrites>
struct CrossEntropy : Labelled<W> {
  struct Summary {
    W max, sum;     // as in the online softmax
    W count, gaps;  // of the logits, and the sum of max - x; with kSmooths
    W picked;       // the target's logit, which cannot be read later; with kOverwrites
  };

  static OK_INLINE Summary empty() { return {-kLargest<W>}; }

  template <class Part, class Row>
  OK_INLINE Summary summarize(Part part, const Row& row) const {
    W max = part.max([](W x) { return x; });
    Summary s = {max, part.sum([=](W x) { return exp_of_negative(x - max); })};
    if constexpr (kSmooths) s.count = part.count, s.gaps = part.sum([=](W x) { return max - x; });
    if constexpr (kOverwrites) {
      typename Row::Index own = this->target(row);
      s.picked = part.sum([=](W x, auto column) { return column == own ? x : 0; });
    }
    return s;
  }

  template <class Parts>
  static OK_INLINE Summary merge(Parts parts) {
    W max = parts.max([](Summary p) { return p.max; });
    Summary s = {max, parts.sum([=](Summary p) { return p.sum * exp_of_negative(p.max - max); })};
    if constexpr (kSmooths) {
      s.count = parts.sum([](Summary p) { return p.count; });
      s.gaps = parts.sum([=](Summary p) { return p.count ? p.gaps + p.count * (max - p.max) : 0; });
    }
    if constexpr (kOverwrites) s.picked = parts.sum([](Summary p) { return p.picked; });
    return s;
  }

  template <class Row>
  OK_INLINE void conclude(Summary s, const Row& row) const {
    W loss = not_a_number<W>(), smoothing = this->smoothing;
    if (this->is_in_range(row))
      loss = s.max - (kOverwrites ? s.picked : row.element(this->target(row)));
    if (kSmooths) loss = (1 - smoothing) * loss + smoothing * s.gaps / row.length;
    bool counts = !this->skips(row);
    row.store(RowOutput<0>{}, counts ? loss + log(s.sum) : 0);
    row.store(RowOutput<1>{}, W(counts));
    row.store(RowOutput<2>{}, counts ? s.max : 0, counts ? reciprocal(s.sum) : 0);
  }

  template <class Row>
  OK_INLINE auto map(Summary s, const Row& row) const {
    return this->gradient(row, s.max, reciprocal(s.sum));
  }
};

template <class W>
struct CrossEntropyGrad : Labelled<W> {
  template <class Row>
  OK_INLINE auto map(Nothing, const Row& row) const {
    constexpr RowInput<3> kStats;
    return this->gradient(row, row.value(kStats, 0), row.value(kStats, 1));
  }
};

// The losses of all rows are a row themselves. With nothing counted, the mean is 0 / 0.
template <class W, bool kAverages>
struct TotalLoss : SumRule<Array<W, 2>> {
  template <class Part, class Row>
  OK_INLINE Array<W, 2> summarize(Part part, const Row&) const {
    return part.sum([](W loss, W counted) { return Array<W, 2>{loss, counted}; });
  }

  template <class Row>
  OK_INLINE void conclude(Array<W, 2> sums, const Row& row) const {
    row.store(RowOutput<0>{}, kAverages ? sums[0] / sums[1] : sums[0]);
    row.store(RowOutput<1>{}, sums[1]);
  }
};

}  // namespace ok
