// Copies blocks of a and b into the order in which the CPU multiplies them, and multiplies those.
#pragma once
#include "../product.h"
#include "panels.h"
#include "squares.h"

namespace ok {

constexpr int kRows = kPanelRows, kDepth = 256, kBlock = 16 * kRows;

template <class W>
struct Panels {
  static constexpr int kLanes = kSimdBytes / sizeof(W), kColumns = kPanelColumns<W>;
  static constexpr int kLine = kDepth + 64 / sizeof(W);  // spreads the rows of a over cache sets

  // A last panel of b with this few columns is multiplied as one vector.
  static OK_INLINE bool is_thin(i64 columns) { return columns <= kLanes; }

  // sums = a b, or sums += a b with `add`, for kVectors registers' worth of columns.
  template <int kALine, int kAInner, int kVectors>
  static __attribute__((noinline)) void multiply(W* sums, i64 pitch, const W* a, const W* b,
                                                 i64 depth, bool add) {
#pragma GCC unroll 24
    for (int e = 0; e < kRows * kVectors; ++e)
      __builtin_prefetch(sums + e / kVectors * pitch + e % kVectors * kLanes, 1);
    multiply_panels<kRows, kALine, kAInner, kColumns, kVectors>(a, b, depth,
                                                                [&](int i, int j, Simd<W> own) {
      W* at = sums + i * pitch + j;
      store_simd(at, add ? load_simd<Simd<W>>(at) + own : own);
    });
  }

  // Every panel of a block of a with every panel of b. kAInner is 1 for an a from `copy_lines`.
  template <int kALine, int kAInner>
  static OK_INLINE void multiply_block(W* sums, i64 pitch, const W* a, i64 rows, const W* b,
                                       i64 columns, i64 depth, bool add) {
    for (i64 j = 0; j < columns; j += kColumns) {
      auto* run = is_thin(columns - j) ? multiply<kALine, kAInner, 1>
                                       : multiply<kALine, kAInner, kPanelVectors>;
      for (i64 i = 0; i < rows; i += kRows)
        run(sums + i * pitch + j, pitch, a + i * (kAInner == 1 ? kLine : depth), b + j * depth,
            depth, add);
    }
  }

  // `count` lines from `first` on, as [line][kLine]. Zeros fill the last panel.
  template <class T>
  static OK_INLINE void copy_lines(W* to, Lines<T, i64> from, i64 first, i64 count, i64 k,
                                   i64 depth) {
    for (i64 i = 0; i < count; ++i)
      gather(to + i * kLine, from.at(first + i, k), from.inner_step, depth);
    for (i64 e = count * kLine; e < ceil_div<i64>(count, kRows) * kRows * kLine; ++e) to[e] = 0;
  }

  // The same lines as panels of [k][kLines], where the lines lie side by side in memory.
  template <int kLines, class T>
  static __attribute__((noinline)) void pack(W* to, Lines<T, i64> from, i64 first, i64 count, i64 k,
                                             i64 depth) {
    i64 whole = count / kLines * kLines;
    for (i64 d = 0; d < depth; ++d) {
      for (i64 line = 0; line < whole; line += kLines)
        widen_run(to + line * depth + d * kLines, from.at(first + line, k + d), kLines);
    }
    for (i64 d = 0; whole < count && d < depth; ++d) {
      W* last = to + whole * depth + d * kLines;
      for (int i = 0; i < kLines; ++i) last[i] = 0;
      widen_run(last, from.at(first + whole, k + d), count - whole);
    }
  }

  // Panels of [k][kColumns] from lines that do not, a square of registers at a time.
  template <class T>
  static __attribute__((noinline)) void pack_turned(W* to, Lines<T, i64> from, i64 first, i64 count,
                                                    i64 k, i64 depth) {
    using Bits = If<sizeof(W) == 4, u32, u64>;
    alignas(64) W lines[kLanes][kLine];
    i64 last = (count - 1) / kColumns * kColumns, used = is_thin(count - last) ? kLanes : kColumns;
    for (i64 line = 0; line < last + used; line += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        if (line + i < count) {
          gather(lines[i], from.at(first + line + i, k), from.inner_step, depth);
        } else {
          for (W& value : lines[i]) value = 0;
        }
      }
      W* panel = to + line / kColumns * kColumns * depth + line % kColumns;
      i64 d = 0;
      for (; d + kLanes <= depth; d += kLanes)
        transpose_square<Bits, kLanes>((Bits*)(panel + d * kColumns), kColumns,
                                       (const Bits*)(lines[0] + d), kLine);
      for (; d < depth; ++d) {
        for (int i = 0; i < kLanes; ++i) panel[d * kColumns + i] = lines[i][d];
      }
    }
  }
};

}  // namespace ok
