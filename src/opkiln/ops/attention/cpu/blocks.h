// What the CPU's forward and backward passes share: blocks of a head, widened and in the cache.
//
// Scores are kept transposed, a query to each SIMD lane. The softmax of a query then runs down a
// column, so it never has to combine the lanes of a register.
#pragma once
#include "../problem.h"
#include "panels.h"
#include "parallel.h"

namespace ok {

struct Range {
  int first, count;
};

template <class Params>
struct Blocks {
  using W = typename Params::W;
  using V = Simd<W>;
  static constexpr int kLanes = kSimdBytes / sizeof(W), kPanel = kPanelColumns<W>;
  static constexpr int kQueries = 128, kKeys = 16 * kPanelRows;
  // One more cache line in each row keeps a column from falling into a few sets of the cache.
  static constexpr int kAcross = kQueries + 64 / sizeof(W);
  static constexpr int kAlong = ceil_div(Params::kHead, kPanel) * kPanel + 64 / sizeof(W);
  using Column = W[kAcross];  // a value for each query
  using Row = W[kAlong];      // a query, a key or a value

  static OK_INLINE V& at(W* values) { return *reinterpret_cast<V*>(values); }
  static OK_INLINE V exp(V x) { return exp_without_overflow<W>(x); }

  static OK_INLINE Range queries_of(const Params& params, int tile) {
    return {tile * kQueries, smaller(kQueries, params.queries - tile * kQueries)};
  }

  template <class T>
  static void load_rows(Row* to, Matrix<T> from, Range rows, int width) {
    for (int i = 0; i < rows.count; ++i) {
      gather(to[i], from.row(rows.first + i), from.column_step, width);
      for (int d = width; d < kAlong; ++d) to[i][d] = 0;
    }
    for (int i = rows.count; i < kKeys && i % kPanelRows; ++i)
      __builtin_memset(to + i, 0, sizeof(Row));
  }

  template <class T>
  static void load_columns(Column* to, Matrix<T> from, Range rows, int width, W factor) {
    for (int i = 0; i < rows.count; ++i) {
      for (int d = 0; d < width; ++d) to[d][i] = widen(from(rows.first + i, d)) * factor;
    }
    // As part of the loop above, GCC 13 makes this an aligned store to an unaligned address.
    for (int d = 0; d < width; ++d)
      __builtin_memset(to[d] + rows.count, 0, (-rows.count & (kPanel - 1)) * sizeof(W));
  }

  // to = rows columns, for the panel of queries from `column` on.
  static __attribute__((noinline)) void multiply(Column* to, const Row* rows, int count,
                                                 const Column* columns, int column, int depth) {
    for (int j = 0; j < count; j += kPanelRows) {
      multiply_panels<kPanelRows, kAlong, 1, kAcross>(
          rows[j], columns[0] + column, depth,
          [&](int row, int i, V sums) { at(to[j + row] + column + i) = sums; });
    }
  }

  // to = to factor + transposed(rows) p, for the same panel.
  static __attribute__((noinline)) void add_weighted(Column* to, const W* factor, const Row* rows,
                                                     int count, const Column* p, int column,
                                                     int width) {
    for (int d = 0; d < width; d += kPanelRows) {
      auto add = [&](int row, int i, V sums) {
        V& total = at(to[d + row] + column + i);
        total = total * load_simd<V>(factor + i) + sums;
      };
      if (width - d > 4) {
        multiply_panels<kPanelRows, 1, kAlong, kAcross>(rows[0] + d, p[0] + column, count, add);
      } else {
        multiply_panels<4, 1, kAlong, kAcross>(rows[0] + d, p[0] + column, count, add);
      }
    }
  }

  // Applies the mask and the band to a panel of scores.
  static void mask(const Params& params, const typename Params::Head& h, Column* scores, Range keys,
                   Range queries, int column) {
    int first = queries.first + column, count = smaller(kPanel, queries.count - column);
    if constexpr (Params::kMasking == Masking::kKeys) {
      for (int j = 0; j < keys.count; ++j) {
        W bias = params.bias(h.mask.data, keys.first + j);
        for (int i = 0; i < kPanel; i += kLanes) at(scores[j] + column + i) += bias;
      }
    } else if constexpr (Params::kMasking == Masking::kFull) {
      for (int i = 0; i < count; ++i) {
        for (int j = 0; j < keys.count; ++j)
          scores[j][column + i] += params.bias(h.mask.row(first + i), keys.first + j);
      }
    }
    auto band = params.band(h);
    if (band.holds(first, kPanel, keys.first, keys.count)) return;
    for (int j = 0; j < keys.count; ++j) {
      W* row = scores[j] + column;
      int begin = band.first_query(keys.first + j) - first;
      int end = band.end_of_queries(keys.first + j) - first;
      for (int i = 0; i < smaller(kPanel, begin); ++i) row[i] = -infinity<W>();
      for (int i = larger(0, end); Params::kBounded && i < kPanel; ++i) row[i] = -infinity<W>();
    }
  }

  // Calls f(j, i, whether it is kept) for the key j and the query i of each weight in a panel.
  template <class F>
  static OK_INLINE void draw_dropout(const Dropout& dropout, Range keys, Range queries, int column,
                                     F f) {
    for (int j = 0; j < keys.count; ++j) {
      OK_SIMD for (int i = column; i < column + kPanel; ++i)
          f(j, i, dropout.keeps(queries.first + i, keys.first + j));
    }
  }
};

// Tiles from both ends by turns, so that even shares of causal work take even times.
OK_INLINE int from_both_ends(int turn, int count) {
  return turn % 2 ? count - 1 - turn / 2 : turn / 2;
}

}  // namespace ok
