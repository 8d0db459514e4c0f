// A block's outputs share nearly all of their inputs, so those and the taps go to shared memory.
#include <cuda_runtime.h>

constexpr int kThreads = 256, kMostTaps = 2047;

__global__ void correlate(const float* input, const float* kernel, float* output, int size,
                          int taps) {
  __shared__ float window[kThreads + kMostTaps], weights[kMostTaps];
  int first = blockIdx.x * kThreads;
  for (int i = threadIdx.x; i < kThreads + taps - 1 && first + i < size; i += kThreads)
    window[i] = input[first + i];
  for (int j = threadIdx.x; j < taps; j += kThreads) weights[j] = kernel[j];
  __syncthreads();
  if (first + threadIdx.x > size - taps) return;
  float sum = 0.0f;
  for (int j = 0; j < taps; ++j) sum += window[threadIdx.x + j] * weights[j];
  output[first + threadIdx.x] = sum;
}

extern "C" void solve(const float* input, const float* kernel, float* output, int input_size,
                      int kernel_size) {
  int blocks = (input_size - kernel_size) / kThreads + 1;
  correlate<<<blocks, kThreads>>>(input, kernel, output, input_size, kernel_size);
}
