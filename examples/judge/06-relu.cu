// Four elements for each thread, in one 16-byte load. The last thread takes the tail singly.
#include <cuda_runtime.h>

__device__ float relu(float x) { return fmaxf(x, 0.0f); }

__global__ void apply(const float* input, float* output, int N) {
  int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (first + 4 <= N) {
    float4 x = *reinterpret_cast<const float4*>(input + first);
    *reinterpret_cast<float4*>(output + first) = {relu(x.x), relu(x.y), relu(x.z), relu(x.w)};
  } else {
    for (int i = first; i < N; ++i) output[i] = relu(input[i]);
  }
}

extern "C" void solve(const float* input, float* output, int N) {
  apply<<<(N + 1023) / 1024, 256>>>(input, output, N);
}
