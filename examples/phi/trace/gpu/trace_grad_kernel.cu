#include "paddle/phi/kernels/trace_grad_kernel.h"

#include "paddle/phi/backends/gpu/gpu_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/kernels/funcs/for_range.h"
#include "paddle/phi/kernels/funcs/trace_functor.h"

namespace phi {

template <typename T, typename Context>
void TraceGradKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& out_grad,
                      int offset, int axis1, int axis2, DenseTensor* x_grad) {
  const funcs::TraceLayout layout(x.dims(), offset, axis1, axis2);
  T* spread = dev_ctx.template Alloc<T>(x_grad);
  if (x_grad->numel() == 0) return;
  funcs::ForRange<Context> for_range(dev_ctx, x_grad->numel());
  for_range(funcs::TraceGradFunctor<T>{layout, out_grad.data<T>(), spread});
}

}  // namespace phi

PD_REGISTER_KERNEL(trace_grad, GPU, ALL_LAYOUT, phi::TraceGradKernel, float, double,
                   phi::dtype::float16, phi::dtype::complex<float>, phi::dtype::complex<double>) {}
