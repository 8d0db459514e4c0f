// Small kernels, right and faulty. One file holds them all, so that it is compiled once.
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/kernel_registry.h"

namespace phi {

template <typename T, typename Context>
void Rows(const Context& dev_ctx, const DenseTensor& x, std::vector<DenseTensor*> rows) {
  for (size_t i = 0; i < rows.size(); ++i)
    std::copy_n(x.data<T>() + i * rows[i]->numel(), rows[i]->numel(),
                dev_ctx.template Alloc<T>(rows[i]));
}

template <typename T, typename Context>
void NeverAllocates(const Context&, const DenseTensor& x, DenseTensor* out) {
  out->data<T>()[0] = 0;
}

template <typename T, typename Context>
void DoesNothing(const Context&, const DenseTensor& x, DenseTensor* out) {}

template <typename T, typename Context>
void WritesPastTheEnd(const Context& dev_ctx, const DenseTensor& x, DenseTensor* out) {
  dev_ctx.template Alloc<T>(out)[out->numel()] = 0;
}

template <typename T, typename Context>
void TakesAnother(const Context&, const DenseTensor& x, int axis, float heat, DenseTensor* out) {}

}  // namespace phi

PD_REGISTER_KERNEL(rows, CPU, ALL_LAYOUT, phi::Rows, float) {}
PD_REGISTER_KERNEL(relu, CPU, ALL_LAYOUT, phi::NeverAllocates, float) {}
PD_REGISTER_KERNEL(silu, CPU, ALL_LAYOUT, phi::DoesNothing, float) {}
PD_REGISTER_KERNEL(sigmoid, CPU, ALL_LAYOUT, phi::WritesPastTheEnd, float) {}
PD_REGISTER_KERNEL(softmax, CPU, ALL_LAYOUT, phi::TakesAnother, float) {}
