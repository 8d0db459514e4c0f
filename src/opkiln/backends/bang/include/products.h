// The matrix unit, which multiplies rows in NRAM by rows in WRAM: c = a b^T.
//
// It takes rows of whole multiples of 64 bytes, and works on 64 rows of b at once. A copy to WRAM
// is shared out among those 64, so a smaller b must be filled up with zeros before it is copied.
#pragma once
#include "patch.h"

namespace ok {

constexpr int kLanes = 64;

// The length of a row of `count` floats, as the unit takes it.
__mlu_func__ int padded_depth(int count) { return ceil_div(count, 16) * 16; }

// Copy the dense values of a patch, and fill them up with zeros to `rows` rows of `depth`.
__mlu_func__ void pad(float* to, const float* values, const Patch& p, int rows, int depth) {
  if (p.rows < rows || p.columns < depth) __bang_write_value(to, rows * depth, 0.0f);
  __bang_move(to, values, 4 * p.columns, 4 * depth, 4 * p.columns, p.rows - 1);
}

__mlu_func__ void load_padded(float* to, const Patch& p, int rows, int depth, float* spare) {
  if (rows == p.rows && depth == p.columns) return load(to, p, spare);
  load(spare, p, to);
  pad(to, spare, p, rows, depth);
}

// The same for a load that has arrived in `raw`, which it spoils.
__mlu_func__ void unpack_padded(float* to, const Patch& p, int rows, int depth, float* raw,
                                float* spare) {
  pad(to, unpack(p, raw, spare), p, rows, depth);
}

// Store the first columns of rows that have `width`. It spoils `values`.
__mlu_func__ void store_unpadded(const Patch& p, float* values, int width, float* spare) {
  __bang_move(spare, values, 4 * p.columns, 4 * p.columns, 4 * width, p.rows - 1);
  store(p, spare, values);
}

}  // namespace ok
