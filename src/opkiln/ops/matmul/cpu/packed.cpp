// The product on the CPU, blocked for each level of memory.
//
// Registers hold kRows x kColumns sums. A panel of b stays in L1 while panels of a pass by from L2.
// Both are first packed in the order of use, which also widens 16-bit values and hides the strides.
#include "packing.h"
#include "parallel.h"

namespace ok {

// Writes a row of sums through the epilogue.
template <class P>
OK_INLINE void finish_run(const P& p, const typename P::One& one, i64 row, i64 column, i64 n,
                          typename P::W* sums, const typename P::W* biases) {
  write_run(one.c + row * p.c_row + column * p.c_column, p.c_column, n, sums,
            [&](i64 j) { return P::activate(sums[j] + biases[j]); });
}

constexpr i64 kHeight = 516, kTileBytes = 2048;  // the largest tile of c: rows, and bytes of a row

// A thread takes whole tiles of c. Their size never changes the order of a sum.
template <class P>
void matmul_packed(P p) {
  using W = typename P::W;
  using Own = Panels<W>;
  static constexpr int kColumns = Own::kColumns, kWidth = kTileBytes / sizeof(W),
                       kPitch = kWidth + 16;
  i64 down = ceil_div(p.m, kHeight), across = ceil_div<i64>(p.n, kWidth);
  while (p.batch.count * down * across % max_threads &&
         p.batch.count * down * across < 8 * max_threads) {
    bool is_narrow = p.n / across < 2 * kColumns;
    if (is_narrow && p.m / down < 4 * kRows) break;
    ++(is_narrow || p.m / down > p.n / across ? down : across);
  }
  i64 height = ceil_div<i64>(p.m, down * kRows) * kRows;
  i64 width = ceil_div<i64>(p.n, across * kColumns) * kColumns;
  down = ceil_div(p.m, height);
  across = ceil_div(p.n, width);

  parallel_for(p.batch.count * down * across, height * width * (1 + p.k / 16),
               [&](i64 begin, i64 end) {
    alignas(64) W sums[kHeight * kPitch], a[kBlock * Own::kLine], b[kWidth * kDepth],
        biases[kWidth];
    for (i64 item = begin; item < end; ++item) {
      auto one = p[item / (down * across)];
      i64 top = item % down * height, left = item / down % across * width;
      i64 rows = smaller(height, p.m - top), columns = smaller(width, p.n - left);
      for (i64 j = 0; j < columns; ++j) biases[j] = p.bias_of(left + j);

      for (i64 k = 0; k == 0 || k < p.k; k += kDepth) {
        i64 depth = smaller<i64>(kDepth, p.k - k);
        if (one.b.line_step == 1) {
          Own::template pack<kColumns>(b, one.b, left, columns, k, depth);
        } else {
          Own::pack_turned(b, one.b, left, columns, k, depth);
        }
        for (i64 block = 0; block < rows; block += kBlock) {
          i64 count = smaller<i64>(kBlock, rows - block);
          W* to = sums + block * kPitch;
          if (one.a.line_step == 1) {
            Own::template pack<kRows>(a, one.a, top + block, count, k, depth);
            Own::template multiply_block<1, kRows>(to, kPitch, a, count, b, columns, depth, k > 0);
          } else {
            Own::copy_lines(a, one.a, top + block, count, k, depth);
            Own::template multiply_block<Own::kLine, 1>(to, kPitch, a, count, b, columns, depth,
                                                        k > 0);
          }
          for (i64 i = block; k + depth == p.k && i < block + count; ++i)
            finish_run(p, one, top + i, left, columns, sums + i * kPitch, biases);
        }
      }
    }
  });
}

// A few rows of a use each value of b only a few times, so packing it would cost more than it
// saves.
template <int kMostRows, bool kBKMajor, class P>
void matmul_skinny(P p) {
  using W = typename P::W;
  constexpr i64 kWidth = kBKMajor ? 32 : 512, kStretch = kBKMajor ? 4096 : 64;
  i64 across = ceil_div(p.n, kWidth);
  parallel_for(p.batch.count * across, smaller(kWidth, p.n) * (1 + p.k), [&](i64 begin, i64 end) {
    alignas(64) W sums[kMostRows][kWidth], own[kMostRows][kWidth], biases[kWidth],
        a[kMostRows][kStretch], buffer[larger(kWidth, kStretch)];
    for (i64 item = begin; item < end; ++item) {
      auto one = p[item / across];
      i64 left = item % across * kWidth, columns = smaller(kWidth, p.n - left);
      for (i64 j = 0; j < columns; ++j) biases[j] = p.bias_of(left + j);
      for (i64 i = 0; i < p.m; ++i) {
        for (i64 j = 0; j < columns; ++j) sums[i][j] = own[i][j] = 0;
      }
      for (i64 k = 0; k < p.k; k += kStretch) {
        i64 depth = smaller(kStretch, p.k - k);
        for (i64 i = 0; i < p.m; ++i) gather(a[i], one.a.at(i, k), p.a_inner, depth);
        for (i64 step = 0; step < (kBKMajor ? columns : depth); ++step) {
          const W* b = kBKMajor ? read_run(one.b.at(left + step, k), p.b_inner, depth, buffer)
                                : read_run(one.b.at(left, k + step), p.b_column, columns, buffer);
          for (i64 i = 0; i < p.m; ++i) {
            if constexpr (kBKMajor) {
              auto product = [&](i64 d, auto like) {
                return load_like(like, a[i] + d) * load_like(like, b + d);
              };
              own[i][step] = fold(depth, W(0), product, [](auto x, auto y) { return x + y; });
            } else {
              OK_SIMD for (i64 j = 0; j < columns; ++j) own[i][j] += a[i][step] * b[j];
            }
          }
        }
        for (i64 i = 0; i < p.m; ++i) {
          for (i64 j = 0; j < columns; ++j) sums[i][j] += own[i][j], own[i][j] = 0;
        }
      }
      for (i64 i = 0; i < p.m; ++i) finish_run(p, one, i, left, columns, sums[i], biases);
    }
  });
}

// The textbook loops, on one thread.
template <class P>
void matmul_naive(P p) {
  for (i64 line = 0; line < p.batch.count * p.m; ++line) {
    auto one = p[line / p.m];
    for (i64 row = line % p.m, column = 0; column < p.n; ++column) {
      typename P::W sum = 0;
      for (i64 k = 0; k < p.k; ++k) sum += widen(*one.a.at(row, k)) * widen(*one.b.at(column, k));
      p.finish(one, row, column, sum);
    }
  }
}

}  // namespace ok
