// A row operator has two steps: summarize the row, then map each element with that summary in
// hand. The summaries of a row's parts merge into the summary of the whole, so the shared kernels
// of CUDA and the CPU can cut a row up in any way. An operator supplies only its rule:
//
//   summarize(part, row)    returns the Summary of some of the row's elements; see Part
//   merge(parts), empty()   returns one Summary for several, or for none
//   conclude(summary, row)  stores the row outputs. One thread calls it.
//   map(summary, row)       returns f(outputs&..., inputs...), which is called on every element
//   skips(row)              says whether the row need not be read. Then its elements may read as
//                           zeros, or it may be summarized as if it had none.
//   is_done(row)            for a rule that only maps, says whether the row's outputs are already
//                           right. Then a kernel may leave them alone.
//   kColumnSums             how many sums down the columns it needs, as for a weight's gradient.
//                           f then takes one more argument: an Array of them, to add to.
//   kUpdates, update(row)   on CUDA only. If kUpdates is set, `update` returns f(inputs...), which
//                           replaces the first input once it is loaded, rounded to its dtype.
//
// Values arrive widened, and `row` is a RowValues. A function over elements may take a Column as
// its last argument. The rule's data members are filled in by the plan.
#pragma once
#include "elementary.h"
#include "rows.h"

namespace ok {

// Planners reserve this much scratch for each Summary.
constexpr int kMostSummaryBytes = 48;

struct Nothing {};

// The base of every rule. As it stands, it suits one that only maps.
struct RowRule {
  using Summary = Nothing;
  static constexpr int kColumnSums = 0;
  static constexpr bool kUpdates = false;

  template <class Row> OK_INLINE bool skips(const Row&) const { return false; }
  template <class Row> OK_INLINE bool is_done(const Row&) const { return false; }
  template <class S, class Row> OK_INLINE void conclude(S, const Row&) const {}
};

template <class Rule> constexpr bool kSummarizes = !kSame<typename Rule::Summary, Nothing>;

// The base of a rule whose summary is a sum: a number, or an Array of numbers.
template <class S>
struct SumRule : RowRule {
  using Summary = S;
  static OK_INLINE S empty() { return {}; }

  template <class Parts>
  static OK_INLINE S merge(Parts parts) {
    return parts.sum([](S part) { return part; });
  }
};

// An element's column. Neighbours share `first`, so a comparison costs each one instruction.
template <class Index>
struct Column {
  Index first;
  int offset;

  OK_INLINE bool operator==(Index column) const {
    Index distance = column - first;
    return offset == (int(distance) == distance ? int(distance) : -1);
  }
};

// Calls f(values..., column), or f(values...) if f takes no column. The first argument is 0.
template <class F, class C, class... Values>
OK_INLINE auto call_at(int, const F& f, C column, Values&&... values)
    -> decltype(f(values..., column)) {
  return f(values..., column);
}
template <class F, class C, class... Values>
OK_INLINE auto call_at(long, const F& f, C, Values&&... values) {
  return f(values...);
}

// Some elements of a row, or some summaries. A rule sees any kind of part through `count`, `sum`
// and `max`. In this kind, each(g) calls g(column, values...) on one item after another.
template <class Each, class C, class... Values>
struct Part {
  Each each;
  i64 count;

  // f(values...) is a number, or an Array of numbers.
  template <class F>
  OK_INLINE auto sum(F f) const {
    decltype(call_at(0, f, C{}, Values{}...)) total = {};
    each([&](C column, Values... values) { total = total + call_at(0, f, column, values...); });
    return total;
  }

  // The result is never below the lowest finite number, and may pass over a NaN.
  template <class F>
  OK_INLINE auto max(F f) const {
    auto top = -kLargest<decltype(f(Values{}...))>;
    each([&](C, Values... values) { top = quick_max(top, f(values...)); });
    return top;
  }
};

template <class Index, class Each, class... In>
OK_INLINE auto part_of_row(TensorList<In...>, i64 count, Each each) {
  return Part<Each, Column<Index>, Wide<typename In::Stored>...>{each, count};
}

// Merges the summaries at(0) to at(kCount - 1).
template <class Rule, int kCount, class At>
OK_INLINE auto merge_each(At at) {
  using Summary = typename Rule::Summary;
  static_assert(sizeof(Summary) <= kMostSummaryBytes, "the summaries must fit their scratch");
  auto each = [&](auto g) {
#pragma unroll 8
    for (int i = 0; i < kCount; ++i) g(Nothing{}, at(i));
  };
  return Rule::merge(Part<decltype(each), Nothing, Summary>{each, kCount});
}

template <class Rule, class Summary>
OK_INLINE Summary merge_two(Summary a, Summary b) {
  return merge_each<Rule, 2>([&](int i) { return i ? b : a; });
}

// These name a row input and a row output by counting only their own kind.
template <int kNumber> struct RowInput {};
template <int kNumber> struct RowOutput {};

// The values that one row input has for one row. They are read before they are needed.
template <class Tensor>
struct HeldValues {
  Array<typename Tensor::Stored, Tensor::kValues> values = {};

  template <class Row>
  OK_INLINE explicit HeldValues(const Row& row) {
#pragma unroll
    for (int i = 0; i < Tensor::kValues; ++i) {
      if (!Tensor::kIsAbsent) values[i] = *row.at(Tensor{}, i);
    }
  }
};

// What a rule may know of its row: the length, the row inputs, and where the row outputs go.
template <class Rows, class = typename Rows::RowInputs> struct RowValues;

template <class Rows, class... In>
struct RowValues<Rows, TensorList<In...>> : Rows::Row, HeldValues<In>... {
  static constexpr int kFirstInput = Rows::Outputs::kCount + Rows::kInputs;
  using Row = typename Rows::Row;
  using Index = typename Rows::Index;
  using Stored = typename Rows::Stored;
  Index length;

  OK_INLINE RowValues(const Rows& rows, const Row& row)
      : Row(row), HeldValues<In>(row)..., length(rows.length) {}

  template <int n>
  OK_INLINE auto value(RowInput<n>, int i = 0) const {
    using Tensor = typename Rows::template TensorAt<kFirstInput + n>;
    return Tensor::kIsAbsent ? Tensor::kDefault : widen(this->HeldValues<Tensor>::values[i]);
  }

  template <int n, class... Values>
  OK_INLINE void store(RowOutput<n>, Values... values) const {
    int i = 0;
    (this->set(Place<kFirstInput + sizeof...(In) + n>{}, i++, values), ...);
  }

  // Reads one element of the first input from memory.
  OK_INLINE auto element(Index column) const {
    return this->get(Place<Rows::Outputs::kCount>{}, column);
  }
};

}  // namespace ok
