// The small steps around the products, as rules for the row kernels; see row_rule.h.
#pragma once
#include "row_rule.h"

namespace ok {

// The factor is the loss's own gradient, which is usually 1. In place, that leaves nothing to do.
template <class W>
struct Scaled : RowRule {
  template <class Row>
  OK_INLINE bool is_done(const Row& row) const {
    return row.start(Place<0>{}) == row.start(Place<1>{}) && row.value(RowInput<0>{}) == 1;
  }

  template <class Row>
  OK_INLINE auto map(Nothing, const Row& row) const {
    return [factor = row.value(RowInput<0>{})](W& y, W x) { y = x * factor; };
  }
};

// An absent term reads as 0, so this rule also copies.
template <class W>
struct SumOfTerms : RowRule {
  template <class Row>
  OK_INLINE auto map(Nothing, const Row&) const {
    return [](W& y, W a, W b, W c) { y = a + (b + c); };
  }
};

// A sum that is rounded to 16 bits after each chunk loses every term below its last bit. As in
// Kahan's summation, a second number keeps what the rounding lost, and joins the next addition.
// The total lies in the result itself, so this takes half the scratch of a float32 sum.
template <class W>
struct CompensatedSum : RowRule {
  template <class Row>
  OK_INLINE auto map(Nothing, const Row&) const {
    return [](W& total, W& lost, W term, W old_total, W old_lost) {
      W exact = term + (old_total + old_lost);
      total = widen(narrow<typename Row::Stored>(exact));
      lost = -kLargest<W> <= total && total <= kLargest<W> ? exact - total : 0;
    };
  }
};

// A mean's gradient needs the number of targets before the first chunk. W is i64 here.
template <class W>
struct CountTargets : SumRule<W> {
  i64 ignore_index;

  template <class Part, class Row>
  OK_INLINE W summarize(Part part, const Row&) const {
    return part.sum([ignored = ignore_index](W target) { return W(target != ignored); });
  }

  template <class Row>
  OK_INLINE void conclude(W count, const Row& row) const {
    row.store(RowOutput<0>{}, count);
  }
};

}  // namespace ok
