// The first launch of every backward pass. It fills in BackwardStats, above all D = rowsum(dO * O).
#include "ptx/dependent_launch.cuh"
#include "softmax.cuh"

namespace ok {

// Eight lanes take each query, the padding's included. The blocks also clear any sums of dQ.
template <bool kAligned, class Params>
__global__ void attention_preprocess(Params params, Vector<float, 4>* dq_sums, i64 dq_vectors,
                                     u32 blocks_of_head) {
  using T = typename Params::Stored;
  constexpr int kWidth = kAligned ? 16 / sizeof(T) : 1;
  auto h = params.head(blockIdx.x / blocks_of_head);
  int query = blockIdx.x % blocks_of_head * (blockDim.x / 8) + threadIdx.x / 8;
  wait_for_previous_grid();
  launch_dependents();  // Only now, since the next kernel reads K and V without waiting.
  i64 threads = i64(gridDim.x) * blockDim.x;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < dq_vectors; i += threads)
    dq_sums[i] = {};

  float delta = 0;
  for (int d = threadIdx.x % 8 * kWidth; d < params.v_size && query < params.queries;
       d += 8 * kWidth) {
    auto dout = Vector<T, kWidth>::load(&h.dout(query, d)).unpack();
    auto out = Vector<T, kWidth>::load(&h.out(query, d)).unpack();
#pragma unroll
    for (int e = 0; e < kWidth; ++e) delta += dout[e] * out[e];
  }
  delta = warp_reduce<8>(delta, Plus::combine<float>);
  if (threadIdx.x % 8) return;

  float max = 0, inverse_sum = 0;
  if (query < params.queries) {
    max = h.stats(query, 0);
    inverse_sum = h.stats(query, 1);
  }
  BackwardStats<float>& stats = *h.backward_stats_of(query);
  if constexpr (kFolds<Params>) {
    bool is_large = fabsf(max) > kLargeScore;
    stats.max[query % 64] = is_large ? max : 0;
    stats.log_sum[query % 64] = (is_large ? 0 : max * kLog2E) - log2f(inverse_sum);
  } else {
    stats.max[query % 64] = max;
    stats.inverse_sum[query % 64] = inverse_sum;
  }
  stats.delta[query % 64] = delta;
}

}  // namespace ok
