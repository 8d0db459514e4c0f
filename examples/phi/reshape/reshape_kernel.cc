// It only calls what every device has, so one file serves them all.
#include "paddle/phi/kernels/reshape_kernel.h"

#include "paddle/phi/backends/all_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/core/tensor_utils.h"

namespace phi {

template <typename T, typename Context>
void ReshapeKernel(const Context& dev_ctx, const DenseTensor& x, const IntArray& shape,
                  DenseTensor* out) {
  const DDim dims = out->dims();
  PADDLE_ENFORCE_EQ(
      x.numel(), out->numel(),
      common::errors::InvalidArgument("Shape [%s] cannot hold shape [%s].", dims, x.dims()));
  dev_ctx.template Alloc<T>(out);
  phi::Copy(dev_ctx, x, dev_ctx.GetPlace(), false, out);
  out->Resize(dims);  // Copy gave it the source's
}

}  // namespace phi

PD_REGISTER_KERNEL(reshape, CPU, ALL_LAYOUT, phi::ReshapeKernel, float, double, int, int64_t) {}
#ifdef PADDLE_WITH_CUDA
PD_REGISTER_KERNEL(reshape, GPU, ALL_LAYOUT, phi::ReshapeKernel, float, double, int, int64_t) {}
#endif
