// With few queries, the keys are split among gridDim.y blocks (split-KV, or "flash decoding"). Each
// leaves a Partial for every query, and a second launch merges those.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "softmax.cuh"

namespace ok {

template <int kHead>
struct alignas(8) Partial {
  float max, sum, o[kHead];
};

// A block takes each query, with a thread for each column of O. There may be a hundred splits, and
// one thread would wait for each in turn, so kSlices threads share them.
template <int kSlices, class Params>
__global__ void attention_merge(Params params, const Partial<Params::kHead>* partials, int splits) {
  constexpr int kAtOnce = 4;
  __shared__ float maxima[kSlices], sums[kSlices], outputs[kSlices][Params::kHead];
  int query = blockIdx.x % params.queries, column = threadIdx.x, slice = threadIdx.y;
  partials += i64(blockIdx.x / params.queries) * splits * params.queries + query;
  auto h = params.head(blockIdx.x / params.queries);
  launch_dependents();
  wait_for_previous_grid();

  // Each slice merges its own splits, as the online softmax merges tiles.
  float max = -infinity<float>(), sum = 0, o = 0;
  auto merge = [&](float other_max, float other_sum, float other_o) {
    float shift = or_zero<float>(quick_max(max, other_max));
    float own = quick_exp2((max - shift) * kLog2E),
          other = quick_exp2((other_max - shift) * kLog2E);
    max = quick_max(max, other_max);
    sum = sum * own + other_sum * other;
    o = o * own + other_o * other;
  };
#pragma unroll 1
  for (int first = slice; first < splits; first += kAtOnce * kSlices) {
    float parts[kAtOnce][3];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto& part = partials[smaller(first + i * kSlices, splits - 1) * params.queries];
      parts[i][0] = part.max;
      parts[i][1] = part.sum;
      parts[i][2] = part.o[column];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kSlices < splits) merge(parts[i][0], parts[i][1], parts[i][2]);
    }
  }

  if constexpr (kSlices > 1) {
    if (column == 0) maxima[slice] = max, sums[slice] = sum;
    outputs[slice][column] = o;
    __syncthreads();
    if (slice > 0) return;
#pragma unroll 1
    for (int i = 1; i < kSlices; ++i) merge(maxima[i], sums[i], outputs[i][column]);
  }
  o *= params.finish_row(h, query, max, sum, column == 0);
  if (column < params.v_size) h.out(query, column) = narrow<typename Params::Stored>(o);
}

}  // namespace ok
