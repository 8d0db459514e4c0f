// Rules that use what softmax and rms_norm do not, for tests/ops/test_row_kernels.py.
#include "rows/rule.cuh"

namespace ok {

// total = x + residual, and y = (total - its mean) * weight + the row's offset.
template <class W>
struct Center : SumRule<W> {
  template <class Each, class Row>
  OK_INLINE W summarize(Each each, const Row&) const {
    W sum = 0;
    each([&](W x, W residual, W) { sum += x + residual; });
    return sum;
  }

  template <class Row>
  OK_INLINE auto map(W sum, const Row& row) const {
    constexpr Place<5> kOffset;
    constexpr Place<6> kMean;
    W mean = sum / row.length, offset = row.get(kOffset);
    row.set(kMean, mean);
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

  template <class Each, class Row>
  OK_INLINE W summarize(Each each, const Row&) const {
    W sum = 0;
    each([&](W x) { sum += x; });
    return sum;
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
