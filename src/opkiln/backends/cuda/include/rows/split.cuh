// Any row length on any card, in two launches: blocks summarize parts of a row, and then each
// merges those summaries and maps its own part.
//
// The row is read twice, but by the whole device. So this is also the fastest way through a few
// rows that would otherwise leave most SMs idle: their second read hits the L2 cache.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "rows/streamed.cuh"

namespace ok {

template <int kThreads, int kWidth, int kCount, bool kRagged, class Rule, class Rows>
__global__ void __launch_bounds__(kThreads)
    rows_split_summarize(Rows rows, Rule rule, typename Rule::Summary* summaries) {
  launch_dependents();
  auto summary = summarize_pieces<kThreads, kWidth, kCount, kRagged>(rows, rule);
  if (threadIdx.x == 0) summaries[i64(blockIdx.x) * gridDim.y + blockIdx.y] = summary;
}

// Gives every thread of the block the summary of a whole row.
template <int kThreads, class Rule>
OK_INLINE auto merge_parts(const typename Rule::Summary* summaries, i64 position, u32 parts) {
  auto summary = Rule::empty();
  for (u32 part = threadIdx.x; part < parts; part += kThreads)
    summary = merge_two<Rule>(summary, summaries[position * parts + part]);
  return group_reduce<kThreads, Merging<Rule>>(summary);
}

// A rule that only summarizes needs just one block for each row.
template <int kThreads, int kWidth, int kCount, bool kRagged, class Rule, class Rows>
__global__ void __launch_bounds__(kThreads)
    rows_split_finish(Rows rows, Rule rule, const typename Rule::Summary* summaries, u32 parts) {
  using Fragment = RowFragment<Rule, Rows, kThreads, kWidth, kCount, kRagged>;
  using Index = typename Rows::Index;
  constexpr Index kPiece = kThreads * kCount;

  // The first piece loads while the summaries are finished and merged.
  Index first = blockIdx.y * kPiece;
  Fragment own(rule, rows, blockIdx.x, first + threadIdx.x);
  own.load();
  wait_for_previous_grid();
  auto summary = merge_parts<kThreads, Rule>(summaries, blockIdx.x, parts);
  own.finish(summary);
  while (Rows::Outputs::kCount > 0 && (first += parts * kPiece) * i64(kWidth) < rows.length) {
    Fragment next(rule, rows, blockIdx.x, first + threadIdx.x);
    next.load();
    next.finish(summary);
  }
}

}  // namespace ok
