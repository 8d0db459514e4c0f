// Rules that use what the library's own do not, for tests/ops/test_row_kernels.py.
#include "row_rule.h"

namespace ok {

// total = x + residual, and y = (total - its mean) * weight + the row's offset.
template <class W>
struct Center : SumRule<W> {
  template <class Part, class Row>
  OK_INLINE W summarize(Part part, const Row&) const {
    return part.sum([](W x, W residual, W) { return x + residual; });
  }

  template <class Row>
  OK_INLINE void conclude(W sum, const Row& row) const {
    row.store(RowOutput<0>{}, sum / row.length);
  }

  template <class Row>
  OK_INLINE auto map(W sum, const Row& row) const {
    W mean = sum / row.length, offset = row.value(RowInput<0>{});
    return [=](W& y, W& total, W x, W residual, W weight) {
      total = x + residual;
      y = (total - mean) * weight + offset;
    };
  }
};

// y = x - its mean, with the sums of x and of y down the columns.
template <class W>
struct CenterAndSum : SumRule<W> {
  static constexpr int kColumnSums = 2;

  template <class Part, class Row>
  OK_INLINE W summarize(Part part, const Row&) const {
    return part.sum([](W x) { return x; });
  }

  template <class Row>
  OK_INLINE auto map(W sum, const Row& row) const {
    return [mean = sum / row.length](W& y, W x, Array<W, 2>& sums) {
      y = x - mean;
      sums = sums + Array<W, 2>{x, y};
    };
  }
};

}  // namespace ok
