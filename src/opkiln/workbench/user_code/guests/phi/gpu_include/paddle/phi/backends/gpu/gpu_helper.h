// Paddle's grid-stride loops. The position has 64 bits, so that a step cannot overflow.
#pragma once
#include <cstdint>

#define CUDA_KERNEL_LOOP_TYPE(i, count, Index)                              \
  int64_t position_of_##i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; \
  for (Index i = position_of_##i; position_of_##i < (count);                \
       i = position_of_##i += int64_t(blockDim.x) * gridDim.x)
#define CUDA_KERNEL_LOOP(i, count) CUDA_KERNEL_LOOP_TYPE(i, count, int)
