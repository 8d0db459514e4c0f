// One read for each row, where a row is too long for one block's registers (sm_90 and later).
//
// A cluster of up to 16 blocks holds the row, and the blocks swap their summaries through each
// other's shared memory. The blocks stay small, so that several share an SM and some load while
// others store. A second read would cap the rate at two thirds of the limit.
#pragma once
#include "all_gather.cuh"
#include "rows/fragment.cuh"

namespace ok {

// kLateParameters is as in block.cuh.
template <int kThreads, int kBlocks, int kWidth, int kCount, bool kRagged, bool kLateParameters,
          class Rule, class Rows>
__global__ void __launch_bounds__(kThreads) rows_cluster(Rows rows, Rule rule) {
  static_assert(kBlocks <= kWarp, "one warp merges the summaries of all blocks");
  __shared__ ClusterAllGather<typename Rule::Summary, kBlocks> summaries;
  summaries.prepare();

  u32 rank = blockIdx.x % kBlocks;
  RowFragment<Rule, Rows, kBlocks * kThreads, kWidth, kCount, kRagged> own(
      rule, rows, blockIdx.x / kBlocks, rank * kThreads + threadIdx.x);
  own.load();
  summaries.exchange(group_reduce<kThreads, Merging<Rule>>(own.summarize()), rank);
  own.template finish<kLateParameters>(
      Merging<Rule>::template across<kBlocks>(summaries.from[threadIdx.x % kBlocks]));
}

}  // namespace ok
