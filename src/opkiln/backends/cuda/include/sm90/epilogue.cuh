// The ways out for a 16-bit result. A thread's values are scattered over its rows, so they are
// first staged in a Box in shared memory, and then leave in whole cache lines.
#pragma once
#include "sm90/product.cuh"

namespace ok {

// Writes a warp's 16 x kColumns results to a Box, from `first_row` on. tile(i) returns this
// thread's part of the ith 16 columns.
template <int kColumns, class T, int kRows, class Tile>
OK_INLINE void stage_rows(Box<T, kRows>& box, int first_row, Tile tile) {
  static_assert(kColumns % 16 == 0 && kColumns <= kBoxColumns<T>, "the columns must fit one box");
  int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kColumns / 16; ++i)
    stmatrix(box.at(first_row + lane % 16, 16 * i + lane / 16 * 8), tile(i).words.at);
}

// Does the same for the transpose: the warp's rows become columns, from `first_column` on.
template <int kColumns, class T, int kRows, class Tile>
OK_INLINE void stage_columns(Box<T, kRows>& box, int first_column, Tile tile) {
  static_assert(kColumns % 16 == 0 && kColumns <= kRows, "the columns must fit one box");
  int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kColumns / 16; ++i) {
    T* row = box.at(16 * i + lane / 16 * 8 + lane % 8, first_column + lane / 8 % 2 * 8);
    stmatrix<true>(row, tile(i).words.at);
  }
}

// Stages the jth 64 columns of a RegisterTile, or what there is of them. Warp w of the block takes
// rows 16 w and on.
template <class T, int kRows, int kColumns>
OK_INLINE void stage_rows(Box<T, kRows>& box, const RegisterTile<T, kColumns>& results, int j) {
  auto tile = [&](int i) { return results.at[4 * j + i]; };
  if (kColumns % 64 == 0 || j < kColumns / 64) {
    stage_rows<smaller(kColumns, 64)>(box, threadIdx.x / kWarp * 16, tile);
  } else {
    stage_rows<kColumns % 64>(box, threadIdx.x / kWarp * 16, tile);
  }
}

// Each warp stores its own rows in 16-byte vectors, with no barrier across warps. The block's rows
// start at `first_row` of `to`, whose rows must start and end on 16 bytes.
template <class T, int kRows, int kColumns>
OK_INLINE void store_by_vectors(const RegisterTile<T, kColumns>& results, Box<T, kRows>& staging,
                                Matrix<T> to, int first_row, int rows, int columns) {
  int own = threadIdx.x / kWarp * 16, lane = threadIdx.x % kWarp, left = lane % 8 * 8;
#pragma unroll
  for (int j = 0; j < ceil_div(kColumns, 64); ++j) {
    __syncwarp();
    stage_rows(staging, results, j);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int row = own + 4 * i + lane / 8;
      if (first_row + row < rows && 64 * j + left < columns)
        Vector<T, 8>::load(staging.at(row, left)).store(to.row(first_row + row) + 64 * j + left);
    }
  }
}

// For an output with any strides, a warp stores its 16 staged rows one element at a time. `corner`
// is where the Box's first element goes, and `rows` x `columns` of the output lie beyond it.
// Rows before `first_row`, a multiple of 16, and columns before `first_column` are left alone.
template <int kColumns, class T, class Index>
OK_INLINE void store_by_elements(Box<T, 64>& box, T* corner, Index row_step, Index column_step,
                                 Index rows, Index columns, int first_row, int first_column) {
  int first = threadIdx.x / kWarp % 4 * 16;
  if (first < first_row || first >= rows) return;
#pragma unroll
  for (int half = 0; half < kColumns; half += kWarp) {
    int column = half + threadIdx.x % kWarp;
    T elements[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) elements[i] = *box.at(first + i, smaller(column, kColumns - 1));
    bool is_wanted = column >= first_column && column < kColumns && column < columns;
    Index own_rows = is_wanted ? rows - first : 0;
    T* to = corner + (i64(first) * row_step + i64(column) * column_step);
#pragma unroll
    for (int i = 0; i < 16; ++i, to += row_step) {
      if (i < own_rows) *to = elements[i];
    }
  }
}

}  // namespace ok
