// Any row length on any card, in two launches: blocks summarize parts of a row, and then each
// merges those summaries and maps its own part.
//
// The row is read twice, but by the whole device. So this is also the fastest way through a few
// rows that would otherwise leave most SMs idle: their second read hits the L2 cache.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "rows/fragment.cuh"

namespace ok {

// A row's gridDim.y blocks take turns over its pieces of kThreads * kCount vectors.
template <int kThreads, int kWidth, int kCount, bool kRagged, class Rule, class Rows>
__global__ void __launch_bounds__(kThreads)
    rows_split_summarize(Rows rows, Rule rule, typename Rule::Summary* summaries) {
  using Index = typename Rows::Index;
  constexpr Index kPiece = kThreads * kCount;

  launch_dependents();
  auto summary = Rule::empty();
  for (Index first = blockIdx.y * kPiece; first * i64(kWidth) < rows.length;
       first += gridDim.y * kPiece) {
    RowFragment<Rows, kThreads, kWidth, kCount, kRagged> own(rows, blockIdx.x, first + threadIdx.x);
    summary = merge_two<Rule>(summary, own.summarize(rule));
  }
  summary = group_reduce<kThreads, Rule>(summary);
  if (threadIdx.x == 0) summaries[i64(blockIdx.x) * gridDim.y + blockIdx.y] = summary;
}

// Gives every thread of the block the summary of a whole row.
template <int kThreads, class Rule>
OK_INLINE auto merge_parts(const typename Rule::Summary* summaries, i64 position, u32 parts) {
  auto summary = Rule::empty();
  for (u32 part = threadIdx.x; part < parts; part += kThreads)
    summary = merge_two<Rule>(summary, summaries[position * parts + part]);
  return group_reduce<kThreads, Rule>(summary);
}

template <int kThreads, int kWidth, int kCount, bool kRagged, class Rule, class Rows>
__global__ void __launch_bounds__(kThreads)
    rows_split_finish(Rows rows, Rule rule, const typename Rule::Summary* summaries) {
  using Fragment = RowFragment<Rows, kThreads, kWidth, kCount, kRagged>;
  using Index = typename Rows::Index;
  constexpr Index kPiece = kThreads * kCount;

  // The first piece loads while the summaries are finished and merged.
  Index first = blockIdx.y * kPiece;
  Fragment own(rows, blockIdx.x, first + threadIdx.x);
  wait_for_previous_grid();
  auto summary = merge_parts<kThreads, Rule>(summaries, blockIdx.x, gridDim.y);
  own.finish(rule, summary);
  while ((first += gridDim.y * kPiece) * i64(kWidth) < rows.length)
    Fragment(rows, blockIdx.x, first + threadIdx.x).finish(rule, summary);
}

// For a rule with column sums, block x keeps one piece, and gridDim.y blocks share out the rows.
template <int kThreads, int kWidth, int kCount, class Rule, class Rows,
          class W = Wide<typename Rows::Stored>>
__global__ void __launch_bounds__(kThreads)
    rows_split_finish_with_column_sums(Rows rows, Rule rule,
                                       const typename Rule::Summary* summaries, u32 parts,
                                       Partials<Rule, W> partials) {
  using Index = typename Rows::Index;
  Index first = Index(blockIdx.x) * (kThreads * kCount) + threadIdx.x;
  RowFragment<Rows, kThreads, kWidth, kCount, false> own(rows, blockIdx.y, first);
  ColumnSums<Rule, W, kThreads, kWidth, kCount> sums;
  wait_for_previous_grid();
  for (Index position = blockIdx.y; position < rows.space.count;) {
    own.finish(rule, merge_parts<kThreads, Rule>(summaries, position, parts), sums);
    own.advance_to(rows, position += gridDim.y);
    __syncthreads();
  }
  sums.store(partials, blockIdx.y, rows.length, first);
}

}  // namespace ok
