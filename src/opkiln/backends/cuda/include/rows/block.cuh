// One read for each row: it waits in registers while its summary is found.
//
// That is the least traffic there can be. kLanes threads share a row, from one for the shortest up
// to a whole block, and each issues all of its 16-byte loads before it uses any.
#pragma once
#include "rows/fragment.cuh"

namespace ok {

template <int kThreads, int kLanes, int kWidth, int kCount, bool kRagged, class Rule, class Rows>
__global__ void __launch_bounds__(kThreads) rows_block(Rows rows, Rule rule) {
  static_assert(kThreads % kLanes == 0, "a block holds whole rows");
  auto position = typename Rows::Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
  RowFragment<Rows, kLanes, kWidth, kCount, kRagged> own(rows, position, threadIdx.x % kLanes);
  own.finish(rule, group_reduce<kLanes, Rule>(own.summarize(rule)));
}

// For a rule with column sums, a block stays for many rows. A thread keeps the same columns
// throughout, so its parameters and its sums stay in registers too.
template <int kThreads, int kLanes, int kWidth, int kCount, class Rule, class Rows,
          class W = Wide<typename Rows::Stored>>
__global__ void __launch_bounds__(kThreads)
    rows_block_with_column_sums(Rows rows, Rule rule, Partials<Rule, W> partials) {
  static_assert(kThreads % kLanes == 0, "a block holds whole rows");
  using Index = typename Rows::Index;
  Index block_row = blockIdx.x * (kThreads / kLanes), parts = gridDim.x * (kThreads / kLanes);
  Index part = block_row + threadIdx.x / kLanes, position = part;
  RowFragment<Rows, kLanes, kWidth, kCount, false> next(rows, position, threadIdx.x % kLanes);
  ColumnSums<Rule, W, kLanes, kWidth, kCount> sums;

  for (; block_row < rows.space.count; block_row += parts) {
    // The next row's loads are in flight while this row is worked on.
    auto own = next;
    next.advance_to(rows, position += parts);
    auto summary = group_reduce<kLanes, Rule>(own.summarize(rule));
    if (kLanes > kWarp) __syncthreads();
    own.finish(rule, summary, sums);
  }
  sums.store(partials, part, rows.length, threadIdx.x % kLanes);
}

}  // namespace ok
