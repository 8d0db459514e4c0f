#pragma once

#include "paddle/phi/core/dense_tensor.h"

namespace phi {

// out_grad on each diagonal, and zeros elsewhere. Only the shape of x is read.
template <typename T, typename Context>
void TraceGradKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& out_grad,
                      int offset, int axis1, int axis2, DenseTensor* x_grad);

}  // namespace phi
