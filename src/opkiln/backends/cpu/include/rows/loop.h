// The CPU's loop over rows, for any rule of row_rule.h. A Worker does one row at a time.
//
// For column sums, the rows are cut into a number of parts that the plan fixes. Each part has its
// own partial sums, so the bits do not depend on the number of threads. Those are doubles, to keep
// a long sum accurate, and the quicker sums of the latest few rows join them from time to time.
#pragma once
#include "parallel.h"
#include "row_rule.h"
#include "simd.h"

namespace ok {

constexpr int kRecentRows = 32;

// Calls a rule's map on one element. `sums` points to its column in the first row of partial sums.
template <class Rule, class W, class F, class... Elements>
OK_INLINE void map_element(const F& f, Column<i64> column, W* sums, i64 length,
                           Elements&&... elements) {
  if constexpr (Rule::kColumnSums == 0) {
    call_at(0, f, column, elements...);
  } else {
    Array<W, Rule::kColumnSums> terms = {};
    call_at(0, f, column, elements..., terms);
    for (int sum = 0; sum < Rule::kColumnSums; ++sum) sums[sum * length] += terms[sum];
  }
}

template <class T>
OK_INLINE void store_sums(T* to, const double* sums, i64 length) {
  for (i64 i = 0; i < length; ++i) to[i] = narrow<T>(sums[i]);
}

template <template <class, class, class, class> class Worker, class Rule, class Rows, class W,
          class... Totals>
void for_each_row(Rows rows, Rule rule, i64 parts, double* partials, W* all_recent,
                  Totals*... totals) {
  static_assert(sizeof...(Totals) == Rule::kColumnSums, "each column sum needs an output");
  i64 count = rows.space.count, length = rows.length, of_part = Rule::kColumnSums * length;
  i64 rows_of_part = ceil_div(count, parts);
  parallel_for(parts, rows_of_part * length, [&](i64 first, i64 end) {
    Worker<Rule, Rows, typename Rows::Outputs, typename Rows::Inputs> worker;
    for (i64 part = first; part < end; ++part) {
      double* sums = partials + part * of_part;
      W* recent = all_recent + part * of_part;
      for (i64 i = 0; i < of_part; ++i) sums[i] = recent[i] = 0;
      for (i64 at = part * rows_of_part, last = smaller(count, at + rows_of_part); at < last;) {
        worker(rule, RowValues<Rows>(rows, rows[at]), recent);
        if (++at % kRecentRows && at < last) continue;
        OK_SIMD for (i64 i = 0; i < of_part; ++i) sums[i] += recent[i], recent[i] = 0;
      }
    }
  });

  for (i64 part = 1; of_part && part < parts; ++part) {
    OK_SIMD for (i64 i = 0; i < of_part; ++i) partials[i] += partials[part * of_part + i];
  }
  [[maybe_unused]] int sum = 0;
  (store_sums(totals, partials + length * sum++, length), ...);
}

}  // namespace ok
