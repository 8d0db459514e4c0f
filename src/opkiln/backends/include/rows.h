// The rows of some tensors of one shape and dtype, along any dimension. ops/rows.py builds this.
#pragma once
#include "indexing.h"

namespace ok {

// Tensor 0 is the output, and the inputs follow in the order of the schema.
template <class T, int kTensors, class Space>
struct Rows {
  using Stored = T;
  using Index = typename Space::Index;
  static constexpr int kInputs = kTensors - 1;

  T* data[kTensors];
  Space space;  // one position for each row
  Index length;
  Index steps[kTensors];  // between the elements of a row

  struct Row {
    T* data[kTensors];
    Index steps[kTensors];
    OK_INLINE T* at(int tensor, Index i) const { return data[tensor] + i * steps[tensor]; }
    OK_INLINE Wide<T> get(int tensor, Index i) const { return widen(*at(tensor, i)); }
    OK_INLINE void set(Index i, Wide<T> value) const { *at(0, i) = narrow<T>(value); }
  };

  OK_INLINE Row operator[](Index position) const {
    Row row;
    auto offsets = space.offsets(position);
#pragma unroll
    for (int t = 0; t < kTensors; ++t) row.data[t] = data[t] + offsets[t], row.steps[t] = steps[t];
    return row;
  }
};

}  // namespace ok
