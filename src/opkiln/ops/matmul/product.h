// c = activation(a b + bias) for each matrix of a batch, with any strides. product.py builds it.
#pragma once
#include "elementary.h"
#include "indexing.h"

namespace ok {

enum class Activation { kNone, kRelu, kSilu, kGelu };

// One side of a product: a's rows or b's columns, each a line along the inner dimension.
template <class T, class Index>
struct Lines {
  const T* data;
  Index count, line_step, inner_step;
  OK_INLINE const T* at(Index line, Index k) const {
    return data + (line * line_step + k * inner_step);
  }
};

// A GPU numbers the tiles of c down a band of a few rows, and then across. Those that run together
// so form a square, which needs the fewest lines of a and b in the L2 cache. All count tiles.
struct TileOrder {
  Divisor<i32> of_matrix, of_band, band_rows, last_band_rows;
  i32 whole_bands;
};

// With too few tiles to fill the device, the inner dimension is split (split-K). Each split then
// leaves its sums in `partial`, and cuda/split_k.cu adds them up in a fixed order.
//
// With kIsTransposed this describes c^T = b^T a^T: a and b have changed places, and the bias runs
// along the rows. That lets a kernel put whichever side suits it in either role.
template <class T, class Batch, Activation kActivation, bool kIsTransposed = false>
struct Product {
  static constexpr bool kTransposed = kIsTransposed;
  using Stored = T;
  using W = Wide<T>;
  using Index = typename Batch::Index;

  T* c;
  const T *a, *b, *bias;  // bias may be null
  W* partial;             // [split][matrix][m][n] as c lies, or null
  Batch batch;            // strides of c, a and b
  Index m, n, k, per_split;
  Index c_row, c_column, a_row, a_inner, b_column, b_inner, bias_step;
  TileOrder order;

  struct One {
    T* c;
    Lines<T, Index> a, b;
    Index matrix;
  };

  OK_INLINE One operator[](Index matrix) const {
    auto at = batch.offsets(matrix);
    return {c + at[0], {a + at[1], m, a_row, a_inner}, {b + at[2], n, b_column, b_inner}, matrix};
  }

  static OK_INLINE W activate(W x) {
    if (kActivation == Activation::kRelu) return x < 0 ? 0 : x;
    if (kActivation == Activation::kSilu) return x * sigmoid<T>(x);
    if (kActivation == Activation::kGelu) return x * normal_probability<T>(x);
    return x;
  }

  // Takes a column, or a row if the product is transposed.
  OK_INLINE W bias_of(Index line) const { return widen(stored_bias(line)); }

  // A thread waits for a load where it first uses the value, and widening is a use.
  OK_INLINE T stored_bias(Index line) const {
    T value = {};
    if (bias && line < (kTransposed ? m : n)) value = bias[line * bias_step];
    return value;
  }

  OK_INLINE W* partial_of(const One& one, Index split, Index row, Index column) const {
    Index within = kTransposed ? column * m + row : row * n + column;
    return partial + (i64(split) * batch.count + one.matrix) * m * n + within;
  }

  OK_INLINE void finish(const One& one, Index row, Index column, W sum, T own_bias) const {
    one.c[row * c_row + column * c_column] = narrow<T>(activate(sum + widen(own_bias)));
  }
  OK_INLINE void finish(const One& one, Index row, Index column, W sum) const {
    finish(one, row, column, sum, stored_bias(kTransposed ? row : column));
  }

  // Takes one split's sum for any element of a tile, inside the matrix or not. A kernel may pass
  // the bias too, if it has loaded that early so as not to wait for memory at its very end.
  template <class... Bias>
  OK_INLINE void put(const One& one, Index split, Index row, Index column, W sum,
                     Bias... own_bias) const {
    if (row >= m || column >= n) return;
    if (partial) {
      *partial_of(one, split, row, column) = sum;
    } else {
      finish(one, row, column, sum, own_bias...);
    }
  }

  struct Tile {
    Index matrix, row, column;
  };

  OK_INLINE Tile tile(u32 number, int height, int width) const {
    int matrix = order.of_matrix.divide(number), within = number - matrix * order.of_matrix.value;
    int band = order.of_band.divide(within);
    within -= band * order.of_band.value;
    Divisor<i32> rows = band < order.whole_bands ? order.band_rows : order.last_band_rows;
    int column = rows.divide(within),
        row = band * order.band_rows.value + within - column * rows.value;
    return {Index(matrix), Index(row) * height, Index(column) * width};
  }
};

}  // namespace ok
