#pragma once

#include "paddle/phi/core/dense_tensor.h"

namespace phi {

// The sum of x[i, i + offset] over two axes. The framework has already given `out` its shape.
template <typename T, typename Context>
void TraceKernel(const Context& dev_ctx, const DenseTensor& x, int offset, int axis1, int axis2,
                  DenseTensor* out);

}  // namespace phi
