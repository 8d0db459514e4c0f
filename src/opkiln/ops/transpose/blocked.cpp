// Transposes tile by tile, and inside a tile square by square in SIMD registers.
//
// A tile passes through a small dense buffer. Rows of a large matrix often lie a power of two
// apart and so compete for one cache set; this way each line is touched once and used whole.
#include "matrices.h"
#include "parallel.h"
#include "squares.h"

namespace ok {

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
