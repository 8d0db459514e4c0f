// The forms for a rule that also sums down the columns, as for a weight's gradient.
//
// A block stays for many rows. A thread keeps the same columns throughout, so its parameters and
// its sums stay in registers. Each block leaves one row of partial sums, and a later launch adds
// those up in a fixed order, so the bits repeat.
//
// Ragged rows start at the same place in a vector every kWidth rows. So the plan gives a thread
// rows that lie a multiple of kWidth apart, and it keeps its columns there too.
#pragma once
#include "all_gather.cuh"
#include "rows/split.cuh"

namespace ok {

template <class Rule, class W> using Partials = Array<W*, Rule::kColumnSums>;

// A thread's sums down its own columns, over the rows that it has met.
template <class Rule, class W, int kThreads, int kLanes, int kWidth, int kCount>
struct ColumnSums {
  Array<W, Rule::kColumnSums> at[kCount][kWidth] = {}, edge = {};

  // Fills in row `part` of each sum's partials. The whole block must call it.
  OK_INLINE void store(Partials<Rule, W> partials, i64 part, i64 length, i64 first_vector) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      i64 column = (first_vector + k * kLanes) * kWidth;
#pragma unroll
      for (int sum = 0; sum < Rule::kColumnSums; ++sum) {
        Array<W, kWidth> values;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) values[i] = at[k][i][sum];
        values = over_block(values);
        if (threadIdx.x < kLanes && column < length)
          Vector<W, kWidth>::pack(values).store(partials[sum] + part * length + column);
      }
    }
  }

  // Ragged rows of one block have different columns, so each fills in a row of partials of its own.
  template <class Fragment>
  OK_INLINE void store_ragged(Partials<Rule, W> partials, i64 part, const Fragment& own) const {
#pragma unroll
    for (int sum = 0; sum < Rule::kColumnSums; ++sum) {
      W* to = partials[sum] + part * own.row.length;
#pragma unroll
      for (int n = 0; n < kCount * kWidth; ++n) {
        int k = n / kWidth, i = n % kWidth;
        if (own.is_inside(k)) to[own.column(k, i).first + own.column(k, i).offset] = at[k][i][sum];
      }
      if (own.edge_column >= 0) to[own.edge_column] = edge[sum];
    }
  }

  // Where a block works on several rows at once, the first row's threads add the others' sums.
  static OK_INLINE Array<W, kWidth> over_block(Array<W, kWidth> values) {
    if constexpr (kLanes < kThreads) {
      __shared__ Vector<W, kWidth> of_thread[kThreads];
      of_thread[threadIdx.x] = Vector<W, kWidth>::pack(values);
      __syncthreads();
#pragma unroll 1
      for (int row = 1; threadIdx.x < kLanes && row < kThreads / kLanes; ++row)
        values = values + of_thread[row * kLanes + threadIdx.x].unpack();
      __syncthreads();
    }
    return values;
  }
};

// kLanes threads share a row. If they are more than a block, they are a cluster (sm_90 and later).
//
// So few blocks fit that they cannot hide each other's waits. So the next row is asked for before
// this one is worked on: into registers if kHoldsNext, and else only as far as the L2 cache.
template <int kThreads, int kBlocksOnSm, int kLanes, int kWidth, int kCount, bool kRagged,
          bool kHoldsNext, class Rule, class Rows, class W = Wide<typename Rows::Stored>>
__global__ void __launch_bounds__(kThreads, kBlocksOnSm)
    rows_summing(Rows rows, Rule rule, Partials<Rule, W> partials) {
  using Fragment = RowFragment<Rule, Rows, kLanes, kWidth, kCount, kRagged>;
  using Index = typename Rows::Index;
  constexpr int kBlocks = ceil_div(kLanes, kThreads), kRows = ceil_div(kThreads, kLanes);
  __shared__ ClusterAllGather<typename Rule::Summary, kBlocks, true> summaries;
  if constexpr (kBlocks > 1) summaries.prepare();

  u32 rank = blockIdx.x % kBlocks, part = blockIdx.x / kBlocks;
  Index top = part * kRows, stride = gridDim.x / kBlocks * kRows;
  Index down = threadIdx.x / kLanes, lane = rank * kThreads + threadIdx.x % kLanes;
  ColumnSums<Rule, W, kThreads, kLanes, kWidth, kCount> sums;
  Fragment own(rule, rows, top + down, lane);
  own.load();

  for (u32 round = 0; top < rows.space.count; top += stride, ++round) {
    Fragment next(rule, rows, top + stride + down, lane);
    kHoldsNext ? next.template load<Only::kStreamed>() : next.prefetch();
    auto summary = group_reduce<kLanes / kBlocks, Merging<Rule>>(own.summarize());
    if constexpr (kBlocks > 1) {
      summaries.exchange(summary, rank, round);
      summary = Merging<Rule>::template across<kBlocks>(summaries.from[threadIdx.x % kBlocks]);
    }
    if (kLanes > kWarp) __syncthreads();
    if constexpr (kBlocks > 1) {
      if (next.exists) summaries.release();
    }
    own.finish(summary, sums);
    own.move_to(next);
    kHoldsNext ? own.take_streamed(next) : own.template load<Only::kStreamed>();
  }
  launch_dependents();
  Index first = part * kRows + down;
  if constexpr (kRagged) {
    sums.store_ragged(partials, first, Fragment(rule, rows, first, lane));
  } else {
    sums.store(partials, part, rows.length, lane);
  }
}

// This follows rows_split_summarize. Block x keeps one piece, and gridDim.y blocks share the rows.
template <int kThreads, int kWidth, int kCount, bool kRagged, class Rule, class Rows,
          class W = Wide<typename Rows::Stored>>
__global__ void __launch_bounds__(kThreads)
    rows_summing_split(Rows rows, Rule rule, const typename Rule::Summary* summaries, u32 parts,
                       Partials<Rule, W> partials) {
  using Fragment = RowFragment<Rule, Rows, kThreads, kWidth, kCount, kRagged>;
  using Index = typename Rows::Index;
  Index first = Index(blockIdx.x) * (kThreads * kCount) + threadIdx.x;
  ColumnSums<Rule, W, kThreads, kThreads, kWidth, kCount> sums;
  Fragment own(rule, rows, blockIdx.y, first);
  own.load();
  wait_for_previous_grid();
  for (Index position = blockIdx.y; position < rows.space.count;) {
    own.finish(merge_parts<kThreads, Rule>(summaries, position, parts), sums);
    own.move_to(Fragment(rule, rows, position += gridDim.y, first));
    own.template load<Only::kStreamed>();
    __syncthreads();
  }
  if constexpr (kRagged) {
    sums.store_ragged(partials, blockIdx.y, Fragment(rule, rows, blockIdx.y, first));
  } else {
    sums.store(partials, blockIdx.y, rows.length, first);
  }
}

}  // namespace ok
