// A batch of matrices to transpose: y[column][row] = x[row][column]. matrices.py builds it.
//
// Rows and columns are named so that x runs fastest along a row, and y along a column of x.
#pragma once
#include "indexing.h"

namespace ok {

template <class T, class Batch>
struct Matrices {
  using Index = typename Batch::Index;

  T* y;
  const T* x;
  Batch batch;  // strides of y, then of x
  Index rows, columns;
  Index y_row_stride, y_column_stride, x_row_stride, x_column_stride;
  Divisor<Index> tiles_down, tiles_across;

  struct Tile {
    T* y;
    const T* x;
    Index rows, columns;  // how many are left from this corner on; may exceed the tile
  };

  // Tiles are numbered in one dimension, since a grid's y and z stop at 65535. They go down
  // first, so that tiles that run together write neighbouring memory.
  OK_INLINE Tile tile(Index number, int height, int width) const {
    Index strip = tiles_down.divide(number), matrix = tiles_across.divide(strip);
    Index row = (number - strip * tiles_down.value) * height;
    Index column = (strip - matrix * tiles_across.value) * width;
    auto offsets = batch.offsets(matrix);
    return {y + offsets[0] + in_y(row, column), x + offsets[1] + in_x(row, column), rows - row,
            columns - column};
  }

  OK_INLINE Index in_x(Index row, Index column) const {
    return row * x_row_stride + column * x_column_stride;
  }
  OK_INLINE Index in_y(Index row, Index column) const {
    return row * y_row_stride + column * y_column_stride;
  }
};

}  // namespace ok
