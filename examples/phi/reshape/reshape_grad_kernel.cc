// It only calls what every device has, so one file serves them all.
#include "paddle/phi/kernels/reshape_grad_kernel.h"

#include "paddle/phi/backends/all_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/core/tensor_utils.h"

namespace phi {

template <typename T, typename Context>
void ReshapeGradKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& out_grad,
                      DenseTensor* x_grad) {
  const DDim dims = x_grad->dims();
  PADDLE_ENFORCE_EQ(
      out_grad.numel(), x_grad->numel(),
      common::errors::InvalidArgument("Shape [%s] cannot hold shape [%s].", dims, out_grad.dims()));
  dev_ctx.template Alloc<T>(x_grad);
  phi::Copy(dev_ctx, out_grad, dev_ctx.GetPlace(), false, x_grad);
  x_grad->Resize(dims);  // Copy gave it the source's
}

}  // namespace phi

PD_REGISTER_KERNEL(reshape_grad, CPU, ALL_LAYOUT, phi::ReshapeGradKernel, float, double) {}
#ifdef PADDLE_WITH_CUDA
PD_REGISTER_KERNEL(reshape_grad, GPU, ALL_LAYOUT, phi::ReshapeGradKernel, float, double) {}
#endif
