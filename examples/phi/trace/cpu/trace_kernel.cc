#include "paddle/phi/kernels/trace_kernel.h"

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/kernels/funcs/for_range.h"
#include "paddle/phi/kernels/funcs/trace_functor.h"

namespace phi {

template <typename T, typename Context>
void TraceKernel(const Context& dev_ctx, const DenseTensor& x, int offset, int axis1, int axis2,
                  DenseTensor* out) {
  const funcs::TraceLayout layout(x.dims(), offset, axis1, axis2);
  T* sums = dev_ctx.template Alloc<T>(out);
  if (out->numel() == 0) return;
  funcs::ForRange<Context> for_range(dev_ctx, out->numel());
  for_range(funcs::TraceFunctor<T>{layout, x.numel() ? x.data<T>() : nullptr, sums});
}

}  // namespace phi

PD_REGISTER_KERNEL(trace, CPU, ALL_LAYOUT, phi::TraceKernel, float, double, int, int64_t,
                   phi::dtype::float16, phi::dtype::complex<float>, phi::dtype::complex<double>) {}
