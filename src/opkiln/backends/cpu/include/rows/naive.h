// The rule as it is written: one element at a time, straight from the tensors.
#pragma once
#include "rows/loop.h"

namespace ok {

template <class Rule, class Rows, class Outputs, class Inputs> struct Naive;

template <class Rule, class Rows, class... Out, class... In>
struct Naive<Rule, Rows, TensorList<Out...>, TensorList<In...>> {
  using W = Wide<typename Rows::Stored>;

  void operator()(const Rule& rule, const RowValues<Rows>& row, W* sums) const {
    auto each = [&](auto g) {
      for (i64 i = 0; i < row.length; ++i)
        g(Column<i64>{i, 0}, (rule.skips(row) ? 0 : row.get(In{}, i))...);
    };
    typename Rule::Summary summary;
    if constexpr (kSummarizes<Rule>)
      summary = rule.summarize(part_of_row<i64>(TensorList<In...>{}, row.length, each), row);
    rule.conclude(summary, row);

    if constexpr (sizeof...(Out) > 0) {
      auto f = rule.map(summary, row);
      auto map = [&](auto... outputs) {
        each([&](Column<i64> at, auto... inputs) {
          map_element<Rule, W>(f, at, sums + at.first, row.length, outputs..., inputs...);
          (row.set(Out{}, at.first, outputs), ...);
        });
      };
      map(Wide<typename Out::Stored>{}...);
    }
  }
};

}  // namespace ok
