#pragma once

#include "paddle/phi/common/int_array.h"
#include "paddle/phi/core/dense_tensor.h"

namespace phi {

// The elements of x in another shape, which the framework has already given to `out`.
template <typename T, typename Context>
void ReshapeKernel(const Context& dev_ctx, const DenseTensor& x, const IntArray& shape,
                  DenseTensor* out);

}  // namespace phi
