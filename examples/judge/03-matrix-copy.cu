// The runtime's own copy is as fast as any kernel.
#include <cuda_runtime.h>

extern "C" void solve(const float* A, float* B, int N) {
  cudaMemcpyAsync(B, A, sizeof(float) * N * N, cudaMemcpyDeviceToDevice);
}
