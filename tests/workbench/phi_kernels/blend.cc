// Its attributes are not in the contract's order, and it uses Eigen and glog.
#include "glog/logging.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/kernels/funcs/eigen/common.h"

namespace phi {

inline bool has(const IntArray& list, int64_t value) {
  return std::count(list.GetData().begin(), list.GetData().end(), value);
}

template <typename T, typename Context>
void Blend(const Context& dev_ctx, const DenseTensor& x, const paddle::optional<DenseTensor>& bias,
           const std::vector<const DenseTensor*>& more, const std::string& sign,
           const IntArray& skipped, bool is_test, const Scalar& factor, DenseTensor* total,
           DenseTensor* is_positive) {
  VLOG(3) << "blending " << x.dims();
  CHECK(!is_test && !total->initialized()) << "the output must have no memory yet";
  dev_ctx.template Alloc<T>(total), dev_ctx.template Alloc<int64_t>(is_positive);
  auto sum = EigenVector<T>::Flatten(*total);
  sum = EigenVector<T>::Flatten(x);
  EigenVector<int64_t>::Flatten(*is_positive) = (sum > T(0)).template cast<int64_t>();
  for (size_t i = 0; i < more.size(); ++i)
    if (!has(skipped, i)) sum += EigenVector<T>::Flatten(*more[i]);
  sum = sum + T(0);  // The reference turns -0 into 0.
  if (bias) sum += EigenVector<T>::Flatten(*bias);
  sum = sum * (sign == "plus" ? factor.to<T>() : -factor.to<T>());
}

template <typename T, typename Context>
void BlendGrad(const Context& dev_ctx, const DenseTensor& dtotal, const IntArray& skipped,
               const std::string& sign, float factor, std::vector<DenseTensor*> more_grad,
               DenseTensor* x_grad, DenseTensor* bias_grad) {
  auto fill = [&](DenseTensor* grad, T scale) {
    T* values = dev_ctx.template Alloc<T>(grad);
    for (int64_t i = 0; i < grad->numel(); ++i) values[i] = dtotal.data<T>()[i] * scale;
  };
  const T scale = sign == "plus" ? factor : -factor;
  for (DenseTensor* grad : {x_grad, bias_grad})
    if (grad) fill(grad, scale);
  for (size_t i = 0; i < more_grad.size(); ++i) fill(more_grad[i], has(skipped, i) ? 0 : scale);
}

}  // namespace phi

PD_REGISTER_KERNEL(blend, CPU, ALL_LAYOUT, phi::Blend, float) {
  kernel->OutputAt(1).SetDataType(phi::DataType::INT64);
}
PD_REGISTER_KERNEL(blend_grad, CPU, ALL_LAYOUT, phi::BlendGrad, float) {}
