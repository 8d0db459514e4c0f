// The product on the CPU, blocked for each level of memory.
//
// Registers hold kRows x kColumns sums. A panel of b stays in L1 while panels of a pass by from L2.
// Both are first packed in the order of use, which also widens 16-bit values and hides the strides.
#include "panels.h"
#include "parallel.h"
#include "product.h"

namespace ok {

constexpr int kRows = kPanelRows, kDepth = 256, kBlock = 16 * kRows;

template <class W>
struct Panels {
  static constexpr int kColumns = kPanelColumns<W>;

  // sums = a b, or sums += a b with `add`. The three are dense.
  static __attribute__((noinline)) void multiply(W* sums, i64 pitch, const W* a, const W* b,
                                                 i64 depth, bool add) {
#pragma GCC unroll 24
    for (int e = 0; e < kRows * kPanelVectors; ++e)
      __builtin_prefetch(sums + e / kPanelVectors * pitch + e % kPanelVectors * kColumns / kPanelVectors, 1);
    multiply_panels<kRows, 1, kRows, kColumns>(a, b, depth, [&](int i, int j, Simd<W> own) {
      W* at = sums + i * pitch + j;
      store_simd(at, add ? load_simd<Simd<W>>(at) + own : own);
    });
  }

  // `count` lines from `first` on, as panels of [k][kLines]. The last panel is filled with zeros.
  template <int kLines, class T>
  static __attribute__((noinline)) void pack(W* to, Lines<T, i64> from, i64 first, i64 count, i64 k,
                                             i64 depth) {
    i64 whole = count / kLines * kLines;
    if (from.line_step == 1) {
      for (i64 d = 0; d < depth; ++d) {
        for (i64 line = 0; line < whole; line += kLines)
          widen_run(to + line * depth + d * kLines, from.at(first + line, k + d), kLines);
      }
    } else {
      alignas(64) W buffers[kLines][kDepth];
      for (i64 line = 0; line < whole; line += kLines) {
        const W* lines[kLines];
        for (int i = 0; i < kLines; ++i)
          lines[i] = read_run(from.at(first + line + i, k), from.inner_step, depth, buffers[i]);
        OK_SIMD for (i64 d = 0; d < depth; ++d) {
#pragma GCC unroll 64
          for (int i = 0; i < kLines; ++i) to[line * depth + d * kLines + i] = lines[i][d];
        }
      }
    }
    for (i64 d = 0; whole < count && d < depth; ++d) {
      for (int i = 0; i < kLines; ++i)
        to[whole * depth + d * kLines + i] =
            whole + i < count ? widen(*from.at(first + whole + i, k + d)) : 0;
    }
  }
};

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
  static constexpr int kColumns = Panels<W>::kColumns, kWidth = kTileBytes / sizeof(W),
                       kPitch = kWidth + 16;
  i64 down = ceil_div(p.m, kHeight), across = ceil_div<i64>(p.n, kWidth);
  while (p.batch.count * down * across % max_threads &&
         p.batch.count * down * across < 8 * max_threads) {
    if (larger(p.m / down, p.n / across) < 2 * kColumns) break;
    ++(p.m / down > p.n / across ? down : across);
  }
  i64 height = ceil_div<i64>(p.m, down * kRows) * kRows;
  i64 width = ceil_div<i64>(p.n, across * kColumns) * kColumns;
  down = ceil_div(p.m, height), across = ceil_div(p.n, width);

  parallel_for(p.batch.count * down * across, height * width * (1 + p.k / 16),
               [&](i64 begin, i64 end) {
    alignas(64) W sums[kHeight * kPitch], a[kBlock * kDepth], b[kWidth * kDepth], biases[kWidth];
    for (i64 item = begin; item < end; ++item) {
      auto one = p[item / (down * across)];
      i64 top = item % down * height, left = item / down % across * width;
      i64 rows = smaller(height, p.m - top), columns = smaller(width, p.n - left);
      for (i64 j = 0; j < columns; ++j) biases[j] = p.bias_of(left + j);

      for (i64 k = 0; k == 0 || k < p.k; k += kDepth) {
        i64 depth = smaller<i64>(kDepth, p.k - k);
        Panels<W>::template pack<kColumns>(b, one.b, left, columns, k, depth);
        for (i64 block = 0; block < rows; block += kBlock) {
          i64 count = smaller<i64>(kBlock, rows - block);
          Panels<W>::template pack<kRows>(a, one.a, top + block, count, k, depth);
          for (i64 j = 0; j < columns; j += kColumns) {
            for (i64 i = 0; i < count; i += kRows) {
              Panels<W>::multiply(sums + (block + i) * kPitch + j, kPitch, a + i * depth,
                                  b + j * depth, depth, k > 0);
            }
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
template <int kMostRows, bool kBAlongInner, class P>
void matmul_skinny(P p) {
  using W = typename P::W;
  constexpr i64 kWidth = kBAlongInner ? 32 : 512, kStretch = kBAlongInner ? 4096 : 64;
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
        for (i64 step = 0; step < (kBAlongInner ? columns : depth); ++step) {
          const W* b = kBAlongInner
                           ? read_run(one.b.at(left + step, k), p.b_inner, depth, buffer)
                           : read_run(one.b.at(left, k + step), p.b_column, columns, buffer);
          for (i64 i = 0; i < p.m; ++i) {
            if constexpr (kBAlongInner) {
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
