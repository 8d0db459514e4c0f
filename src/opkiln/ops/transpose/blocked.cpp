// Transposes tile by tile, and inside a tile square by square in SIMD registers.
//
// A tile passes through a small dense buffer. Rows of a large matrix often lie a power of two
// apart and so compete for one cache set; this way each line is touched once and used whole.
#include "matrices.h"
#include "parallel.h"
#include "simd.h"

namespace ok {

template <int... I> struct Lanes {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> : Lanes<I...> {};

// a0 b0 a1 b1 ..., from the low (kHalf = 0) or high (1) halves of a and b.
template <int kHalf, class V, int... I>
OK_INLINE V zip(V a, V b, Lanes<I...>) {
  constexpr int N = sizeof...(I);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kHalf * N / 2 + I / 2 + I % 2 * N)...);
#else
  return __builtin_shuffle(a, b, V{(kHalf * N / 2 + I / 2 + I % 2 * N)...});
#endif
}

// Zipping row i with row i + N/2, log2(N) times over, transposes a square of N vectors.
template <class T, int N = 16 / sizeof(T)>
OK_INLINE void transpose_square(T* to, i64 to_stride, const T* from, i64 from_stride) {
  if constexpr (N == 1) {
    *to = *from;
  } else {
    Array<Simd<T, N>, N> rows, zipped;
    for (int i = 0; i < N; ++i) rows[i] = load_simd<Simd<T, N>>(from + i * from_stride);
#pragma GCC unroll 4
    for (int pass = 1; pass < N; pass *= 2) {
      for (int i = 0; i < N / 2; ++i) {
        zipped[2 * i] = zip<0>(rows[i], rows[i + N / 2], CountTo<N>());
        zipped[2 * i + 1] = zip<1>(rows[i], rows[i + N / 2], CountTo<N>());
      }
      rows = zipped;
    }
    for (int i = 0; i < N; ++i) store_simd(to + i * to_stride, rows[i]);
  }
}

template <int kHeight, int kBreadth, class T, class Batch>
void transpose_blocked(Matrices<T, Batch> m) {
  constexpr int N = 16 / sizeof(T), kPitch = kHeight + 64 / sizeof(T), kRowsAhead = 16;
  i64 tiles = m.batch.count * m.tiles_down.value * m.tiles_across.value;
  i64 area = smaller<i64>(m.rows, kHeight) * smaller<i64>(m.columns, kBreadth);
  parallel_for(tiles, area, [&](i64 begin, i64 end) {
    alignas(64) T staged[kBreadth][kPitch];
    for (i64 number = begin; number < end; ++number) {
      auto tile = m.tile(number, kHeight, kBreadth);
      int rows = smaller<i64>(tile.rows, kHeight), columns = smaller<i64>(tile.columns, kBreadth);
      int square_rows = rows / N * N, square_columns = m.x_column_stride == 1 ? columns / N * N : 0;

      for (int row = 0; row < square_rows; row += N) {
        // The hardware's prefetcher does not follow jumps from row to row.
        for (int ahead = row + kRowsAhead; ahead < row + kRowsAhead + N; ++ahead) {
          for (int column = 0; column < square_columns; column += 64 / sizeof(T)) {
            __builtin_prefetch(tile.x + m.in_x(ahead, 0) + column, 0, 2);
          }
        }
        for (int column = 0; column < square_columns; column += N) {
          transpose_square(&staged[column][row], kPitch, tile.x + m.in_x(row, 0) + column,
                           m.x_row_stride);
        }
      }
      for (int row = 0; row < rows; ++row) {
        for (int column = row < square_rows ? square_columns : 0; column < columns; ++column) {
          staged[column][row] = tile.x[m.in_x(row, column)];
        }
      }
      for (int column = 0; column < columns; ++column) {
        copy_run(tile.y + m.in_y(0, column), m.y_row_stride, staged[column], 1, rows);
      }
    }
  });
}

}  // namespace ok
