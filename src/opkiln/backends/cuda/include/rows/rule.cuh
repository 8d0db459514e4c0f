// A row operator has two steps: summarize the row, then map each element with that summary in
// hand. The summaries of a row's parts merge into the summary of the whole, so the kernels beside
// this file can cut a row up in any way. An operator supplies only its rule:
//
//   Summary, empty(), merge(each), across<kLanes>(own)   how summaries combine; see SumRule
//   summarize(each, row)   returns the summary of one thread's elements. each(f) calls f on every
//                          one of them, with a value from each input.
//   map(summary, row)      returns f(outputs&..., inputs...), which is called on every element
//   kColumnSums            how many sums down the columns it needs, as for a weight's gradient.
//                          f then takes one more argument: an Array of them, to add to.
//
// Values arrive widened. `row` is a RowValues. The rule's data members are the call's scalars.
#pragma once
#include "collective.cuh"
#include "rows.h"

namespace ok {

// Planners reserve this much scratch for each Summary.
constexpr int kMostSummaryBytes = 32;

// What a rule may know of its row: the length, and the tensors with one value for each row.
template <class Rows>
struct RowValues {
  typename Rows::Row row;
  typename Rows::Index length;
  bool is_leader;  // Exactly one of the row's threads is its leader.

  template <int t> OK_INLINE auto get(Place<t> tensor) const { return row.get(tensor, 0); }

  template <int t, class W> OK_INLINE void set(Place<t> tensor, W value) const {
    if (is_leader) row.set(tensor, 0, value);
  }
};

// The base of a rule whose summary is a sum: a number, or an Array of numbers.
template <class S>
struct SumRule : Combining<Plus> {
  using Summary = S;
  static constexpr int kColumnSums = 0;

  static OK_INLINE S empty() { return {}; }

  // each(f) calls f on the summary of every part.
  template <class Each>
  static OK_INLINE S merge(Each each) {
    S total = {};
    each([&](S part) { total = total + part; });
    return total;
  }
};

template <class Rule, class Summary>
OK_INLINE Summary merge_two(Summary a, Summary b) {
  static_assert(sizeof(Summary) <= kMostSummaryBytes, "the summaries must fit their scratch");
  return Rule::merge([&](auto f) {
    f(a);
    f(b);
  });
}

}  // namespace ok
