// The textbook vector add, as a PyTorch extension. bind.cpp binds it.
#include <torch/extension.h>

__global__ void add_kernel(const float* a, const float* b, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i];
}

void add(torch::Tensor a, torch::Tensor b, torch::Tensor out, int n) {
  TORCH_CHECK(a.is_cuda() && b.is_cuda(), "a and b must be CUDA tensors");
  TORCH_CHECK(out.numel() == n, "out has ", out.numel(), " elements, and n is ", n);
  add_kernel<<<(n + 1023) / 1024, 1024>>>(a.data_ptr<float>(), b.data_ptr<float>(),
                                          out.data_ptr<float>(), n);
  cudaDeviceSynchronize();
}
