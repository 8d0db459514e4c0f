// What the CPU and the GPU share. ForRange calls a functor once for each element of the output.
#pragma once

#include <algorithm>

#include "paddle/phi/common/amp_type_traits.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"

namespace phi {
namespace funcs {

// x as (before, first axis, between, second axis, after), with the two axes in memory order.
struct TraceLayout {
  int64_t rows, between = 1, columns, after = 1, offset;

  TraceLayout(const DDim& dims, int shift, int axis1, int axis2) {
    const int rank = dims.size();
    for (int axis : {axis1, axis2}) {
      PADDLE_ENFORCE_EQ(axis >= -rank && axis < rank, true,
                        common::errors::OutOfRange("Axis %d is not one of %d.", axis, rank));
    }
    axis1 = (axis1 + rank) % rank, axis2 = (axis2 + rank) % rank;
    PADDLE_ENFORCE_NE(axis1, axis2, common::errors::InvalidArgument("Both axes are %d.", axis1));
    const int first = std::min(axis1, axis2), second = std::max(axis1, axis2);
    rows = dims[first], columns = dims[second], offset = axis1 < axis2 ? shift : -int64_t(shift);
    for (int dim = first + 1; dim < second; ++dim) between *= dims[dim];
    for (int dim = second + 1; dim < rank; ++dim) after *= dims[dim];
  }
};

template <typename T>
struct TraceFunctor {
  TraceLayout at;
  const T* x;
  T* out;

  HOSTDEVICE void operator()(size_t index) const {
    using Wide = typename dtype::MPTypeTrait<T>::Type;  // float for the 16-bit types
    const int64_t last = index % at.after, middle = index / at.after % at.between;
    const int64_t before = index / at.after / at.between;
    Wide sum = 0;
    for (int64_t row = at.offset < 0 ? -at.offset : 0;
         row < at.rows && row + at.offset < at.columns; ++row) {
      const int64_t line = (before * at.rows + row) * at.between + middle;
      sum += static_cast<Wide>(x[(line * at.columns + row + at.offset) * at.after + last]);
    }
    out[index] = static_cast<T>(sum);
  }
};

template <typename T>
struct TraceGradFunctor {
  TraceLayout at;
  const T* out_grad;
  T* x_grad;

  HOSTDEVICE void operator()(size_t index) const {
    const int64_t last = index % at.after, column = index / at.after % at.columns;
    const int64_t line = index / at.after / at.columns, middle = line % at.between;
    const int64_t row = line / at.between % at.rows, before = line / at.between / at.rows;
    const int64_t sum = (before * at.between + middle) * at.after + last;
    x_grad[index] = column == row + at.offset ? out_grad[sum] : static_cast<T>(0);
  }
};

}  // namespace funcs
}  // namespace phi
