// The formula as it is written, one element at a time on one thread.
#include "elementary.h"
#include "places.h"

namespace ok {

template <class Rows>
void softmax_naive(Rows rows) {
  using W = Wide<typename Rows::Stored>;
  for (i64 position = 0; position < rows.space.count; ++position) {
    auto row = rows[position];
    double sum = 0;
    if constexpr (Rows::kInputs == 1) {
      W max = -infinity<W>();
      for (i64 i = 0; i < rows.length; ++i) max = quick_max(max, row.get(kX, i));
      for (i64 i = 0; i < rows.length; ++i) sum += exp(row.get(kX, i) - max);
      for (i64 i = 0; i < rows.length; ++i) row.set(kOut, i, exp(row.get(kX, i) - max) / sum);
    } else {  // the gradient: dx = y (dy - sum(dy y))
      for (i64 i = 0; i < rows.length; ++i) sum += row.get(kDy, i) * row.get(kY, i);
      for (i64 i = 0; i < rows.length; ++i)
        row.set(kOut, i, row.get(kY, i) * (row.get(kDy, i) - sum));
    }
  }
}

}  // namespace ok
