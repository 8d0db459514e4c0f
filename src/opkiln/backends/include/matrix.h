// A matrix in memory, with any strides.
#pragma once
#include "numeric.h"

namespace ok {

template <class T>
struct Matrix {
  T* data;
  i64 row_step, column_step;
  OK_INLINE T* row(i64 i) const { return data + i * row_step; }
  OK_INLINE T& operator()(i64 i, i64 j) const { return data[i * row_step + j * column_step]; }
};

}  // namespace ok
