// Ways to copy a short vector, for plans that are right and wrong.
#pragma once

namespace ok {

__global__ void add_to_scratch(float*, const float* x, float* scratch, int n) {
  if (threadIdx.x >= n) return;
  scratch[threadIdx.x] += x[threadIdx.x];
}

__global__ void from_scratch(float* y, const float*, float* scratch, int n) {
  if (threadIdx.x < n) y[threadIdx.x] = scratch[threadIdx.x];
}

// The result is right, so only the checker can tell.
__global__ void read_past_end(float* y, const float* x, float*, int n) {
  float value = __shfl_sync(0xffffffff, x[threadIdx.x], threadIdx.x);
  if (threadIdx.x < n) y[threadIdx.x] = value;
}

}  // namespace ok
