// A warp's tile of float32 sums, spread over its registers as mma.sync and wgmma both have it.
#pragma once
#include "collective.cuh"
#include "matrix.h"
#include "vector.cuh"

namespace ok {

// Four neighbouring lanes share a row. Each thread holds two columns in every eight, of one row in
// every eight. It numbers its own rows r and its own columns c from 0.
template <int kRows, int kColumns>
struct Accumulator {
  static_assert(kRows % 16 == 0 && kColumns % 8 == 0, "tensor cores work in tiles of 16 x 8");
  static constexpr int kOwnRows = kRows / 8, kOwnColumns = kColumns / 4;
  float at[kRows / 16][kColumns / 8][4] = {};

  static OK_INLINE int row(int r) { return 8 * r + threadIdx.x % kWarp / 4; }
  static OK_INLINE int column(int c) { return c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }
  OK_INLINE float& operator()(int r, int c) { return at[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Calls f(value, r, c) on each of this thread's values.
  template <class F>
  OK_INLINE void each(F f) {
#pragma unroll
    for (int c = 0; c < kOwnColumns; ++c) {
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) f((*this)(r, c), r, c);
    }
  }

  // Returns this thread's part of the 16 x 16 tile that starts at `first_column`. Rounded to 16
  // bits, it is laid out just as the A operand of another product.
  OK_INLINE Array<float, 8> tile(int first_column) const {
    Array<float, 8> values;
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = at[0][first_column / 8 + e / 4][e % 4];
    return values;
  }

  // Stores what lies inside `rows` x `columns`. With kAligned, neighbours leave in pairs.
  template <bool kAligned, class T>
  OK_INLINE void store(Matrix<T> to, int first_row, int rows, int columns) {
    each([&](float value, int r, int c) {
      if (first_row + row(r) >= rows || column(c) >= columns) return;
      if constexpr (!kAligned) {
        to(first_row + row(r), column(c)) = narrow<T>(value);
      } else if (c % 2 == 0) {
        T* address = to.row(first_row + row(r)) + column(c);
        Vector<T, 2>::pack({value, (*this)(r, c + 1)}).store(address);
      }
    });
  }
};

}  // namespace ok
