// One read for each row: it waits in registers while its summary is found.
//
// That is the least traffic there can be. kLanes threads share a row, from one for the shortest up
// to a whole block, and each issues all of its 16-byte loads before it uses any.
#pragma once
#include "rows/fragment.cuh"

namespace ok {

// With kLateParameters, the map reads each vector of the parameters from the cache as it needs it.
// Their registers then serve more rows at once.
template <int kThreads, int kLanes, int kWidth, int kCount, bool kRagged, bool kLateParameters,
          class Rule, class Rows>
__global__ void __launch_bounds__(kThreads) rows_block(Rows rows, Rule rule) {
  static_assert(kThreads % kLanes == 0, "a block holds whole rows");
  auto position = typename Rows::Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  RowFragment<Rule, Rows, kLanes, kWidth, kCount, kRagged> own(rule, rows, position,
                                                               threadIdx.x % kLanes);
  own.load();
  own.template finish<kLateParameters>(group_reduce<kLanes, Merging<Rule>>(own.summarize()));
}

}  // namespace ok
