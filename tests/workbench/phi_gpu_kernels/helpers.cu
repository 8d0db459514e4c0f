// A kernel for each of the ways in which Paddle's GPU kernels are written.
#include "paddle/phi/backends/gpu/gpu_context.h"
#include "paddle/phi/backends/gpu/gpu_launch_config.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/kernels/full_kernel.h"
#include "paddle/phi/kernels/funcs/broadcast_function.h"
#include "paddle/phi/kernels/funcs/elementwise_base.h"
#include "paddle/phi/kernels/funcs/reduce_function.h"

namespace phi {

template <typename T>
__global__ void AddPositive(const T* x, T* out, int64_t n) {
  CUDA_KERNEL_LOOP(i, n) out[i] += x[i] < 0 ? 0 : x[i];
}

// It launches its own kernel, after one of Paddle's compiled ones.
template <typename T, typename Context>
void Relu(const Context& dev_ctx, const DenseTensor& x, DenseTensor* out) {
  Full<T, Context>(dev_ctx, IntArray(common::vectorize(x.dims())), 0, out);
  auto config = backends::gpu::GetGpuLaunchConfig1D(dev_ctx, x.numel());
  AddPositive<<<config.block_per_grid, config.thread_per_block, 0, dev_ctx.stream()>>>(
      x.data<T>(), out->data<T>(), x.numel());
}

template <typename T>
struct Leak {
  T slope;
  __device__ T operator()(const T x) const { return x > 0 ? x : x * slope; }
};

template <typename T, typename Context>
void LeakyRelu(const Context& dev_ctx, const DenseTensor& x, float slope, DenseTensor* out) {
  dev_ctx.template Alloc<T>(out);
  std::vector<DenseTensor*> outs = {out};
  funcs::ElementwiseKernel<T>(dev_ctx, {&x}, &outs, Leak<T>{slope});
}

template <typename T>
struct Plus {
  __device__ T operator()(const T a, const T b) const { return a + b; }
};

template <typename T, typename Context>
void Add(const Context& dev_ctx, const DenseTensor& a, const DenseTensor& b, DenseTensor* out) {
  dev_ctx.template Alloc<T>(out);
  std::vector<DenseTensor*> outs = {out};
  funcs::BroadcastKernel<T>(dev_ctx, {&a, &b}, &outs, Plus<T>());
}

template <typename T, typename Context>
void Total(const Context& dev_ctx, const DenseTensor& x, const std::vector<int>& dims, bool keepdim,
           DenseTensor* out) {
  const int rank = x.dims().size();
  std::vector<int> axes;
  for (int axis = 0; axis < rank; ++axis)
    if (dims.empty() || std::count(dims.begin(), dims.end(), axis) ||
        std::count(dims.begin(), dims.end(), axis - rank))
      axes.push_back(axis);
  funcs::ReduceKernel<T, T, kps::AddFunctor, kps::IdentityFunctor<T>>(
      dev_ctx, x, out, kps::IdentityFunctor<T>(), axes);
}

}  // namespace phi

PD_REGISTER_KERNEL(relu, GPU, ALL_LAYOUT, phi::Relu, float) {}
PD_REGISTER_KERNEL(leaky_relu, GPU, ALL_LAYOUT, phi::LeakyRelu, float) {}
PD_REGISTER_KERNEL(add, KPS, ALL_LAYOUT, phi::Add, float) {}
PD_REGISTER_KERNEL(sum, GPU, ALL_LAYOUT, phi::Total, float) {}
