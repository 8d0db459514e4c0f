// For a very negative x, exp(-x) is infinite and the quotient is the right zero.
#include <cuda_runtime.h>

__device__ float silu(float x) { return x / (1.0f + expf(-x)); }

__global__ void apply(const float* input, float* output, int N) {
  int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (first + 4 <= N) {
    float4 x = *reinterpret_cast<const float4*>(input + first);
    *reinterpret_cast<float4*>(output + first) = {silu(x.x), silu(x.y), silu(x.z), silu(x.w)};
  } else {
    for (int i = first; i < N; ++i) output[i] = silu(input[i]);
  }
}

extern "C" void solve(const float* input, float* output, int N) {
  apply<<<(N + 1023) / 1024, 256>>>(input, output, N);
}
