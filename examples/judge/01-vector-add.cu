// Four elements for each thread, in 16-byte accesses, and no wait for the device: the stream orders
// whatever comes next.
#include <cuda_runtime.h>

__global__ void add(const float* A, const float* B, float* C, int N) {
  int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (first + 4 <= N) {
    float4 a = *reinterpret_cast<const float4*>(A + first);
    float4 b = *reinterpret_cast<const float4*>(B + first);
    *reinterpret_cast<float4*>(C + first) = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
  } else {
    for (int i = first; i < N; ++i) C[i] = A[i] + B[i];
  }
}

extern "C" void solve(const float* A, const float* B, float* C, int N) {
  add<<<(N + 1023) / 1024, 256>>>(A, B, C, N);
}
